//! Chooses connections by when they were opened.

use std::fmt;
use std::time::Duration;

use crate::net::Instant;
use crate::spec::yaml::{ConfigError, Fields};
use crate::units::{self, Time};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tenure {
    /// Whether the connection must have been open when the rule came on, or must not.
    is_old: Option<bool>,
    pub age: Option<Duration>,
}

impl Tenure {
    pub(super) fn read(fields: &Fields) -> Result<Tenure, ConfigError> {
        Ok(Tenure {
            is_old: fields.with("connection", |which| which.choice(&[("old", true), ("new", false)]))?,
            age: fields.read("age", units::period)?,
        })
    }

    pub fn is_any(self) -> bool {
        self == Tenure::default()
    }

    /// Whether it can begin to hold for a connection that is open already.
    pub fn is_for_open_connections(self) -> bool {
        self.is_old == Some(true) || self.age.is_some()
    }

    /// `since` is when the rule came on.
    pub fn holds(self, opened: Option<Instant>, since: Instant, now: Instant) -> bool {
        self.is_any()
            || opened.is_some_and(|opened| {
                self.is_old.is_none_or(|is_old| is_old == (opened < since))
                    && self.age.is_none_or(|age| now - opened >= age)
            })
    }
}

impl fmt::Display for Tenure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let which = self.is_old.map(|is_old| format!("connection {}", if is_old { "old" } else { "new" }));
        let age = self.age.map(|age| format!("age {}", Time(age)));
        f.write_str(&which.into_iter().chain(age).collect::<Vec<_>>().join(" and "))
    }
}
