//! How much a stream may receive before it has been passed on.
//!
//! The connection's window is as large as can be, so a held stream never blocks another. A stream's starts small, which
//! bounds memory, and widens for a large transfer that is moving, which needs it to cover a round trip.

use std::time::Duration;

use crate::net::buffer::Reservation;
use crate::net::{Instant, buffer};

pub const CONNECTION: u32 = i32::MAX as u32;
/// HTTP/2's default.
pub const NARROW: usize = 65_535;
/// Enough for 3 Gbit/s at a round trip of 40 ms.
const WIDEST: usize = 16 << 20;
/// What h2 takes each stream's window to be. It tops that up only now and then, and must never find it overdrawn.
pub const AS_H2_SEES_IT: u32 = 2 * WIDEST as u32;
const MAX_UNGRANTED: usize = 1 << 20;
/// A stream that takes longer than this to use half of a narrow window is not held back by it.
const BRISK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Window {
    /// Beyond [`NARROW`].
    reserved: Reservation,
    /// Passed on since the sender was last granted more, and since when.
    ungranted: usize,
    since: Option<Instant>,
    was_held: bool,
}

impl Window {
    /// Notes bytes that were passed on. Returns how many more the sender is to be granted now, if any.
    pub fn pass(&mut self, bytes: usize, was_held: bool, still_to_come: Option<u64>) -> Option<u32> {
        (self.ungranted, self.was_held) = (self.ungranted + bytes, self.was_held || was_held);
        let since = *self.since.get_or_insert_with(Instant::now);
        if self.ungranted < ((NARROW + self.reserved.bytes()) / 2).min(MAX_UNGRANTED) {
            return None;
        }
        let wider = if self.was_held || since.elapsed() > BRISK { 0 } else { self.widen(still_to_come) };
        (self.since, self.was_held) = (None, false);
        Some(std::mem::take(&mut self.ungranted) as u32 + wider)
    }

    /// Widens for a download that may never come, and so only while most of the room is free.
    pub fn widen_in_advance(&mut self) -> u32 {
        if buffer::unreserved() > buffer::limit() * 3 / 8 { self.widen(None) } else { 0 }
    }

    /// Returns by how much. Each window takes only a part of what is free, which leaves room for others.
    fn widen(&mut self, still_to_come: Option<u64>) -> u32 {
        let (reserved, useful) =
            (self.reserved.bytes(), still_to_come.map_or(WIDEST, |bytes| bytes.min(WIDEST as u64) as usize));
        let more = useful.saturating_sub(NARROW).min((buffer::unreserved() + reserved) / 4).saturating_sub(reserved);
        self.reserved.set(reserved + more);
        more as u32
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_brisk_transfer_that_nothing_holds_gets_a_wide_window() {
    let half = NARROW / 2;
    assert_eq!(Window::default().pass(half, false, None), Some((half + WIDEST - NARROW) as u32));
    assert_eq!(Window::default().pass(half, false, Some(100_000)), Some((half + 100_000 - NARROW) as u32));
    assert_eq!(Window::default().pass(half, true, None), Some(half as u32));
    let mut slow = Window::default();
    assert_eq!(slow.pass(1, false, None), None);
    tokio::time::advance(BRISK * 2).await;
    assert_eq!(slow.pass(half, false, None), Some(half as u32 + 1));
}
