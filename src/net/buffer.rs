//! The process-wide bounds on memory that follow from `--max-buffer`.
//!
//! Nobody queues for room. A stream that holds nothing may always take one read, so it cannot be starved by
//! others; a stream that holds something reads on only while there is room, and otherwise leaves its sender waiting.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static LIMIT: AtomicUsize = AtomicUsize::new(256 << 20);
static TOTALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Bytes that faults and slow peers make tarpit keep. Together they stay within the limit.
pub type Charge = Share<0>;
/// Bytes that a wide window or socket buffer may come to hold. Together they stay within half the limit.
pub type Reservation = Share<1>;

pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

pub fn limit() -> usize {
    LIMIT.load(Relaxed)
}

pub fn has_room() -> bool {
    Charge::total() < limit()
}

pub fn has_room_beside(own: &Charge) -> bool {
    Charge::total().saturating_sub(own.0) < limit()
}

pub fn unreserved() -> usize {
    (limit() / 2).saturating_sub(Reservation::total())
}

/// Part of a total, until it is dropped.
#[derive(Default)]
pub struct Share<const TOTAL: usize>(usize);

impl<const TOTAL: usize> Share<TOTAL> {
    pub fn total() -> usize {
        TOTALS[TOTAL].load(Relaxed)
    }

    pub fn bytes(&self) -> usize {
        self.0
    }

    pub fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            TOTALS[TOTAL].fetch_add(bytes.wrapping_sub(self.0), Relaxed);
            self.0 = bytes;
        }
    }
}

impl<const TOTAL: usize> Drop for Share<TOTAL> {
    fn drop(&mut self) {
        self.set(0);
    }
}
