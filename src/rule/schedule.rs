//! When a rule is armed.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use crate::fault::Ramp;
use crate::net::Instant;
use crate::syntax::{Fields, Mistake};
use crate::units::{self, Time};

#[derive(Clone, Default, PartialEq)]
pub struct Schedule {
    start: Option<Duration>,
    length: Option<Duration>,
    /// From one opening to the next.
    repeat: Option<Duration>,
    ramp: Option<Duration>,
    from: Option<Timestamp>,
    until: Option<Timestamp>,
}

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
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Window {
    pub number: u64,
    pub closes: Option<Instant>,
    pub ramp: Option<Ramp>,
}

impl Schedule {
    pub const KEYS: [&str; 6] = ["start", "for", "repeat", "ramp", "from", "until"];

    pub fn read(fields: &Fields) -> Result<Schedule, Mistake> {
        let schedule = Schedule {
            start: fields.read("start", units::duration)?,
            length: fields.read("for", units::period_or_forever)?.flatten(),
            repeat: fields.read("repeat", units::period)?,
            ramp: fields.read("ramp", units::period)?,
            from: fields.read("from", timestamp)?,
            until: fields.read("until", timestamp)?,
        };
        if schedule.repeat.is_some_and(|repeat| schedule.length.is_none_or(|length| length >= repeat)) {
            let mend = "`repeat` is the whole cycle, so it needs a shorter `for`: `for: 10s, repeat: 30s` is on for 10s and off for 20s";
            return Err(fields.mistake("repeat", mend));
        }
        if schedule.from.zip(schedule.until).is_some_and(|(from, until)| from >= until) {
            return Err(fields.mistake("until", "`until` must be later than `from`"));
        }
        Ok(schedule)
    }

    pub fn has_expired(&self) -> bool {
        self.until.is_some_and(|until| until <= Timestamp::now())
    }

    pub fn planned_time(&self) -> Duration {
        let Timetable { first_opening, length, repeat, until, .. } = self.arm(Instant::now(), Timestamp::now());
        let last_closing =
            length.filter(|_| repeat.is_none()).map(|length| first_opening + length).into_iter().chain(until).min();
        Duration::from_nanos(last_closing.unwrap_or(first_opening).clamp(0, nanos(units::MAX_DURATION)) as u64)
    }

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

impl Timetable {
    pub fn window(&self, now: Instant) -> Option<Window> {
        let elapsed = nanos(now - self.armed);
        let (number, opens, closes) = self.current_or_next(elapsed)?;
        let ramp = self.ramp.map(|length| Ramp { full_at: self.instant(opens + nanos(length)), length });
        (opens <= elapsed).then(|| Window { number, closes: closes.map(|closes| self.instant(closes)), ramp })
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

fn timestamp(text: &str) -> Result<Timestamp, String> {
    text.trim().parse().map_err(|_| format!("`{text}` is not a time with a zone, such as `2030-01-31T14:00:00Z`"))
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (key, time) in [("start", self.start), ("for", self.length), ("repeat", self.repeat), ("ramp", self.ramp)] {
            time.iter().try_for_each(|time| write!(f, ", {key} {}", Time(*time)))?;
        }
        for (key, time) in [("from", self.from), ("until", self.until)] {
            time.iter().try_for_each(|time| write!(f, ", {key} {time}"))?;
        }
        Ok(())
    }
}
