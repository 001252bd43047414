//! The process-wide bound on bytes that faults and slow peers make tarpit keep (`--max-buffer`).
//!
//! Nobody queues for room. A stream that holds nothing may always take one read, so it cannot be starved by
//! others; a stream that holds something reads on only while there is room, and otherwise leaves its sender waiting.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIMIT: AtomicUsize = AtomicUsize::new(256 << 20);
static USED: AtomicUsize = AtomicUsize::new(0);

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

pub fn used() -> usize {
    USED.load(Relaxed)
}

pub fn has_room() -> bool {
    used() < LIMIT.load(Relaxed)
}

pub fn has_room_beside(own: &Charge) -> bool {
    used().saturating_sub(own.0) < LIMIT.load(Relaxed)
}

/// Bytes counted against the bound until dropped.
#[derive(Default)]
pub struct Charge(usize);

impl Charge {
    pub fn bytes(&self) -> usize {
        self.0
    }

    pub fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            USED.fetch_add(bytes.wrapping_sub(self.0), Relaxed);
            self.0 = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
