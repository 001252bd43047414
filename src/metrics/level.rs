//! A count, and the highest that it has been since its one reader last looked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Level {
    current: AtomicU64,
    peak: AtomicU64,
}

impl Level {
    /// Adds one, unless that would exceed `limit`.
    pub fn raise_within(&self, limit: u64) -> bool {
        let raised = self.current.fetch_update(Relaxed, Relaxed, |level| (level < limit).then_some(level + 1));
        if let Some(before) = raised.ok().filter(|before| *before >= self.peak.load(Relaxed)) {
            self.peak.fetch_max(before + 1, Relaxed);
        }
        raised.is_ok()
    }

    pub fn raise(&self) {
        self.raise_within(u64::MAX);
    }

    pub fn lower(&self) {
        self.current.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.current.load(Relaxed)
    }

    /// The current value, and the peak since the last call.
    pub fn take(&self) -> (u64, u64) {
        let current = self.current.load(Relaxed);
        (current, self.peak.swap(current, Relaxed).max(current))
    }
}
