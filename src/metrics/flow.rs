//! Calls coming and going at one proxy, watched for the sign of a full pool: many wait, and no new one comes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::Totals;
use super::level::Level;
use crate::net::Instant;

/// A lull is a time without new calls. Shorter ones are ignored, so that busy traffic never takes the lock.
const LULL: Duration = Duration::from_millis(200);
/// A longer gap is a break in the traffic, and says nothing about its pace.
const BREAK: Duration = Duration::from_secs(2);
/// A thread that has been freed makes its next call within this time.
const PROMPT: Duration = Duration::from_millis(100);

pub struct Flow {
    /// All calls in flight, including streaming ones.
    pub in_flight: Level,
    /// The totals of expired routes, kept so that a proxy's totals never go down.
    pub of_expired_routes: Mutex<Totals>,
    born: Instant,
    waiting: Level,
    arrivals: AtomicU64,
    /// This and `without_traffic` are in nanoseconds. This one counts from `born`.
    last_arrival: AtomicU64,
    without_traffic: AtomicU64,
    plateau: Mutex<Option<Plateau>>,
}

/// The most calls that have waited through a lull.
#[derive(Clone, Copy)]
pub struct Plateau {
    pub level: u64,
    /// When that level was first reached.
    pub since: Instant,
    /// The longest lull at that level.
    pub length: Duration,
    /// A fault held those calls, or they were given up on.
    pub is_affected: bool,
    /// A new call came as soon as one had ended.
    pub has_refilled: bool,
    until: Instant,
}

#[derive(Clone, Copy, Default)]
pub struct Concurrency {
    pub arrivals: u64,
    /// The mean time between arrivals.
    pub gap: Duration,
    /// `None` if more calls have been in flight than at any lull.
    pub plateau: Option<Plateau>,
}

impl Default for Flow {
    fn default() -> Flow {
        let (waiting, arrivals, last_arrival, without_traffic, plateau) = Default::default();
        Flow {
            in_flight: Default::default(),
            of_expired_routes: Mutex::default(),
            born: Instant::now(),
            waiting,
            arrivals,
            last_arrival,
            without_traffic,
            plateau,
        }
    }
}

impl Flow {
    /// Returns the call's number.
    pub fn arrive(&self, now: Instant) -> u64 {
        self.waiting.raise();
        let number = self.arrivals.fetch_add(1, Relaxed);
        let gap = now - self.last_arrival();
        self.last_arrival.store((now - self.born).as_nanos() as u64, Relaxed);
        if gap > LULL || number == 0 {
            let unused = if number == 0 { gap } else { gap.saturating_sub(BREAK) };
            self.without_traffic.fetch_add(unused.as_nanos() as u64, Relaxed);
            self.plateau.lock().iter_mut().for_each(|plateau| plateau.has_refilled |= now - plateau.until < PROMPT);
        }
        number
    }

    pub fn latest_call(&self) -> u64 {
        self.arrivals.load(Relaxed).saturating_sub(1)
    }

    pub fn leave(&self, now: Instant, is_affected: bool) {
        if let Some(lull) = self.lull(self.waiting.lower(), now, is_affected) {
            let mut plateau = self.plateau.lock();
            *plateau = Some(lull.beside(*plateau));
        }
    }

    /// `is_affected` says whether the calls that are waiting now are held by a fault or stuck.
    pub fn read(&self, now: Instant, is_affected: bool) -> Concurrency {
        let (past, arrivals) = (*self.plateau.lock(), self.arrivals.load(Relaxed));
        let present = self.lull(self.waiting.get(), now, is_affected);
        let plateau = present.map(|lull| lull.beside(past)).or(past);
        let with_traffic = self.last_arrival.load(Relaxed).saturating_sub(self.without_traffic.load(Relaxed));
        Concurrency {
            arrivals,
            gap: Duration::from_nanos(with_traffic / arrivals.max(1)),
            plateau: plateau.filter(|plateau| plateau.level >= self.waiting.peak()),
        }
    }

    pub fn forget_plateau(&self) {
        self.waiting.take();
        *self.plateau.lock() = None;
    }

    pub fn forget_pace(&self) {
        [&self.arrivals, &self.last_arrival, &self.without_traffic].iter().for_each(|count| count.store(0, Relaxed));
    }

    fn last_arrival(&self) -> Instant {
        self.born + Duration::from_nanos(self.last_arrival.load(Relaxed))
    }

    fn lull(&self, level: u64, until: Instant, is_affected: bool) -> Option<Plateau> {
        let since = self.last_arrival();
        let length = until - since;
        (length > LULL).then_some(Plateau { level, since, length, is_affected, has_refilled: false, until })
    }
}

impl Plateau {
    fn beside(self, earlier: Option<Plateau>) -> Plateau {
        match earlier {
            Some(earlier) if earlier.level > self.level => earlier,
            Some(earlier) if earlier.level == self.level => Plateau {
                length: self.length.max(earlier.length),
                is_affected: self.is_affected || earlier.is_affected,
                until: self.until,
                ..earlier
            },
            _ => self,
        }
    }
}
