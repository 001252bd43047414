//! The size of a pool of workers: for `starve`, `bulkhead` and stand-ins.

use std::fmt;

use crate::units;

pub const MAX_WORKERS: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
pub struct PoolSize {
    pub workers: u64,
    pub queue: u64,
}

impl fmt::Display for PoolSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} workers and a queue of {}", self.workers, self.queue)
    }
}

impl PoolSize {
    /// Long enough that callers time out before it fills, as they do at a real server's listen queue.
    pub const DEFAULT_QUEUE: u64 = 10_000;

    pub fn read_size(text: &str) -> Result<u64, String> {
        match units::count(text)? {
            size @ ..=MAX_WORKERS => Ok(size),
            _ => Err(format!("`{text}` is over the limit of {MAX_WORKERS}")),
        }
    }
}
