//! A count, and its maximum over the last minute. Reading resets nothing, so any number of scrapers agree.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::net::Instant;

const SLOT_SECONDS: u64 = 5;
/// A minute of whole slots, and the one being filled.
const SLOTS: u64 = 13;

pub struct Peak {
    born: Instant,
    current: AtomicU32,
    /// The high half is the slot's number and the low half its maximum, so one `fetch_max` renews or raises it.
    slots: [AtomicU64; SLOTS as usize],
}

impl Peak {
    pub fn new() -> Peak {
        Peak { born: Instant::now(), current: AtomicU32::new(0), slots: Default::default() }
    }

    pub fn raise(&self) {
        self.current.fetch_add(1, Relaxed);
    }

    /// A peak needs noting only as it ends: until then it is the current value.
    pub fn lower(&self, now: Instant) {
        let before = self.current.fetch_sub(1, Relaxed);
        let number = self.slot_number(now);
        let (slot, value) = (&self.slots[(number % SLOTS) as usize], number << 32 | u64::from(before));
        if slot.load(Relaxed) < value {
            slot.fetch_max(value, Relaxed);
        }
    }

    /// The current value and the peak.
    pub fn read(&self, now: Instant) -> (u32, u32) {
        let current = self.current.load(Relaxed);
        let slots = self.slots.iter().map(|slot| slot.load(Relaxed));
        let recent = slots.filter(|slot| (slot >> 32) + SLOTS > self.slot_number(now));
        (current, recent.fold(current, |peak, slot| peak.max(slot as u32)))
    }

    fn slot_number(&self, now: Instant) -> u64 {
        (now - self.born).as_secs() / SLOT_SECONDS
    }
}
