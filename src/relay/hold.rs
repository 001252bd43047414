//! Who is keeping an exchange waiting, which decides what its wait is counted as and how its caller is watched.

use std::cell::Cell;

use crate::fault::Hold;
use crate::spec::Scope;

const HOLDS: [Hold; 4] = [Hold::Stopped(Scope::Connection), Hold::Stopped(Scope::Stream), Hold::Slowed, Hold::Queued];

/// How many holders there are of each kind.
#[derive(Default)]
pub struct Holds([Cell<u32>; HOLDS.len()]);

impl Holds {
    pub fn worst(&self) -> Hold {
        self.0.iter().position(|count| count.get() > 0).map_or(Hold::Free, |kind| HOLDS[kind])
    }

    pub fn change(&self, from: Hold, to: Hold) {
        for (kind, count) in HOLDS.into_iter().zip(&self.0) {
            count.update(|count| count + u32::from(kind == to) - u32::from(kind == from));
        }
    }
}
