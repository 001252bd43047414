//! A count, and the highest that it has been since its one reader last looked.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub struct Level {
    current: AtomicU64,
    peak: AtomicU64,
}

impl Level {
    /// Adds one, unless that would exceed `limit`.
    pub fn raise_within(&self, limit: u64) -> bool {
        let raised = self.current.fetch_update(Relaxed, Relaxed, |level| (level < limit).then_some(level + 1));
        raised.inspect(|before| self.note_peak(before + 1)).is_ok()
    }

    fn note_peak(&self, level: u64) {
        if level > self.peak() {
            self.peak.fetch_max(level, Relaxed);
        }
    }

    pub fn raise(&self) {
        self.note_peak(self.current.fetch_add(1, Relaxed) + 1);
    }

    /// Subtracts one, and returns the previous level.
    pub fn lower(&self) -> u64 {
        self.current.fetch_sub(1, Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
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
