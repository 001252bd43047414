//! When a rule is armed.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use crate::spec::yaml::{ConfigError, Fields};
use crate::units;
use crate::units::Time;

#[derive(Clone, Default, PartialEq)]
pub struct Schedule {
    pub start: Option<Duration>,
    pub length: Option<Duration>,
    /// The time from the start of one window to the start of the next.
    pub repeat: Option<Duration>,
    pub ramp: Option<Duration>,
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Schedule {
    pub const KEYS: [&str; 6] = ["start", "for", "repeat", "ramp", "from", "until"];

    pub fn read(fields: &Fields) -> Result<Schedule, ConfigError> {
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
            return Err(fields.error("repeat", mend));
        }
        if schedule.from.zip(schedule.until).is_some_and(|(from, until)| from >= until) {
            return Err(fields.error("until", "`until` must be later than `from`"));
        }
        Ok(schedule)
    }

    pub fn has_expired(&self) -> bool {
        self.until.is_some_and(|until| until <= Timestamp::now())
    }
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
