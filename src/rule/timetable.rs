//! When an armed rule is on, by its time keys.

use std::time::Duration;

use jiff::Timestamp;

use crate::fault::Ramp;
use crate::net::Instant;
use crate::spec::{Rule, Schedule};
use crate::units;

/// A schedule tied to the moment of arming. Times are nanoseconds from then, and may be negative.
#[derive(Clone)]
pub struct Timetable {
    pub armed: Instant,
    first_opening: i128,
    length: Option<i128>,
    repeat: Option<i128>,
    ramp: Option<Duration>,
    until: Option<i128>,
}

/// A stretch of time during which a rule is armed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub number: u64,
    /// Never before the rule was armed.
    pub opened: Instant,
    pub closes: Option<Instant>,
    pub ramp: Option<Ramp>,
}

impl Timetable {
    pub fn window(&self, now: Instant) -> Option<Window> {
        let elapsed = nanos(now - self.armed);
        let (number, opens, closes) = self.current_or_next(elapsed)?;
        let ramp = self.ramp.map(|length| Ramp { full_at: self.instant(opens + nanos(length)), length });
        (opens <= elapsed).then(|| Window {
            number,
            opened: self.instant(opens),
            closes: closes.map(|closes| self.instant(closes)),
            ramp,
        })
    }

    /// When a window next opens or closes.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let elapsed = nanos(now - self.armed);
        let (_, opens, closes) = self.current_or_next(elapsed)?;
        if opens > elapsed { Some(opens) } else { closes }.map(|change| self.instant(change))
    }

    fn current_or_next(&self, elapsed: i128) -> Option<(u64, i128, Option<i128>)> {
        let number = match self.length.zip(self.repeat) {
            Some((length, repeat)) => ((elapsed - self.first_opening - length).div_euclid(repeat) + 1).max(0),
            None => 0,
        };
        let opens = self.first_opening + number * self.repeat.unwrap_or(0);
        let closes = self.length.map(|length| opens + length).into_iter().chain(self.until).min();
        closes.is_none_or(|closes| closes > elapsed.max(opens)).then_some((number as u64, opens, closes))
    }

    fn instant(&self, offset: i128) -> Instant {
        // Some 290 years stand for any later time.
        self.armed + Duration::from_nanos(offset.clamp(0, i64::MAX.into()) as u64)
    }
}

fn nanos(duration: Duration) -> i128 {
    duration.as_nanos() as i128
}

impl Schedule {
    /// With `from`, the other keys count from there, which keeps replicas and restarts in step.
    pub fn arm(&self, now: Instant, wall_clock: Timestamp) -> Timetable {
        let offset = |time: Timestamp| time.as_nanosecond() - wall_clock.as_nanosecond();
        Timetable {
            armed: now,
            first_opening: self.from.map_or(0, offset) + self.start.map_or(0, nanos),
            length: self.length.map(nanos),
            repeat: self.repeat.map(nanos),
            ramp: self.ramp,
            until: self.until.map(offset),
        }
    }
}

impl Schedule {
    pub fn planned_time(&self) -> Duration {
        let Timetable { first_opening, length, repeat, until, .. } = self.arm(Instant::now(), Timestamp::now());
        let last_closing =
            length.filter(|_| repeat.is_none()).map(|length| first_opening + length).into_iter().chain(until).min();
        Duration::from_nanos(last_closing.unwrap_or(first_opening).clamp(0, nanos(units::MAX_DURATION)) as u64)
    }
}

impl Rule {
    /// How long after being armed now it will be over for good or, if it never is, will first be on.
    pub fn planned_time(&self) -> std::time::Duration {
        self.schedule.planned_time()
    }
}
