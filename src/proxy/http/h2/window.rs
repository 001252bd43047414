//! How much each stream of a connection may receive before it has been passed on.
//!
//! The connection's own window is as large as can be, so a held stream never blocks another. Memory is bounded by the
//! streams' window: wide while a large transfer moves, since it must cover a round trip, and narrow otherwise.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Context;
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use crate::net::{Instant, buffer};

pub const CONNECTION: u32 = i32::MAX as u32;
/// HTTP/2's default, which a peer may use before it has seen any setting.
pub const USUAL: usize = 65_535;
/// Once `--max-buffer` is used up.
const SPARING: usize = 8 << 10;
/// Enough for 3 Gbit/s at a round trip of 40 ms.
const WIDEST: usize = 16 << 20;
/// How long a window stays wide without use, and how long one that has shrunk waits before it grows.
const PERIOD: Duration = Duration::from_secs(1);

/// What wide windows may come to hold, over all connections.
static RESERVED: AtomicUsize = AtomicUsize::new(0);

pub struct Window {
    size: usize,
    shrunk: Option<Instant>,
    wide: Option<Reservation>,
    /// A large transfer has moved since the last period began.
    pub has_flowed: bool,
    /// The streams that are receiving a body.
    pub streams: usize,
    /// Those large ones whose reader has stopped short of what has arrived. Their bytes still need the reservation.
    pub unread: usize,
}

struct Reservation {
    bytes: usize,
    is_in_use: bool,
    period: Pin<Box<Sleep>>,
}

impl Window {
    pub fn new() -> Window {
        // While there is plenty of room it starts wide, which saves a large transfer one round trip.
        let has_flowed = RESERVED.load(Relaxed) < buffer::limit() / 8;
        Window { size: USUAL, shrunk: None, wide: None, has_flowed, streams: 0, unread: 0 }
    }

    pub fn is_wide(&self) -> bool {
        self.wide.is_some()
    }

    /// Gives `announce` the new size, if it has to change. Returns whether that was accepted.
    pub fn adjust(&mut self, cx: &mut Context<'_>, announce: impl FnOnce(u32) -> bool) -> bool {
        self.reserve(cx);
        let wanted = match &self.wide {
            _ if !buffer::has_room() => SPARING,
            // In steps of four, so that it does not change with every stream.
            Some(wide) if wide.is_in_use => (wide.bytes >> (self.streams.max(1).ilog(4) * 2)).max(USUAL),
            _ => USUAL,
        };
        let is_due = wanted < self.size || (wanted > self.size && self.shrunk.is_none_or(|at| at.elapsed() > PERIOD));
        let is_changed = is_due && announce(wanted as u32);
        if is_changed {
            // One that has only fallen out of use may widen again at once.
            let is_crowded =
                wanted < self.size && (wanted == SPARING || self.wide.as_ref().is_some_and(|wide| wide.is_in_use));
            (self.size, self.shrunk) = (wanted, is_crowded.then(Instant::now));
        }
        is_changed
    }

    fn reserve(&mut self, cx: &mut Context<'_>) {
        if self.wide.is_none() && std::mem::take(&mut self.has_flowed) {
            // Each takes half of what is left of half the buffer, so that later transfers get some too.
            let bytes = ((buffer::limit() / 2).saturating_sub(RESERVED.load(Relaxed)) / 2).min(WIDEST);
            RESERVED.fetch_add(bytes, Relaxed);
            self.wide = Some(Reservation { bytes, is_in_use: true, period: Box::pin(sleep(PERIOD)) });
        }
        let Some(wide) = &mut self.wide else { return };
        wide.is_in_use |= self.has_flowed;
        while wide.period.as_mut().poll(cx).is_ready() {
            wide.is_in_use = std::mem::take(&mut self.has_flowed);
            wide.period.as_mut().reset(Instant::now() + PERIOD);
        }

        self.wide.take_if(|wide| !wide.is_in_use && self.unread == 0);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.bytes, Relaxed);
    }
}
