//! Who is keeping an exchange waiting, which decides what its wait is counted as and how its caller is watched.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Waker;

use super::exchange::Exchange;
use crate::fault::{Hold, Scope};

const HOLDS: [Hold; 4] = [Hold::Stopped(Scope::Connection), Hold::Stopped(Scope::Stream), Hold::Slowed, Hold::Queued];

/// How many holders there are of each kind.
#[derive(Default)]
pub struct Holds([Cell<u32>; HOLDS.len()]);

impl Holds {
    pub fn worst(&self) -> Hold {
        self.0.iter().position(|count| count.get() > 0).map_or(Hold::Free, |kind| HOLDS[kind])
    }

    fn change(&self, from: Hold, to: Hold) {
        for (kind, count) in HOLDS.into_iter().zip(&self.0) {
            count.update(|count| count + u32::from(kind == to) - u32::from(kind == from));
        }
    }
}

/// One party's hold on an exchange, let go on drop.
pub struct Holder {
    pub exchange: Rc<Exchange>,
    hold: Hold,
}

impl Holder {
    pub fn new(exchange: &Rc<Exchange>) -> Holder {
        Holder { exchange: exchange.clone(), hold: Hold::Free }
    }

    /// `running` is the task that says so.
    pub fn set(&mut self, hold: Hold, running: &Waker) {
        let before = std::mem::replace(&mut self.hold, hold);
        if before != hold {
            self.exchange.holds.change(before, hold);
            self.exchange.caller.holds.change(before, hold);
            self.exchange.note_cause();
            if matches!(hold, Hold::Stopped(_)) {
                self.exchange.note_stopped();
            }
            // Its task must start to watch for the caller leaving, or end a silence.
            if before == Hold::Free || [before, hold].contains(&Hold::Stopped(Scope::Connection)) {
                self.exchange.caller.wake(running);
            }
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.set(Hold::Free, Waker::noop());
    }
}
