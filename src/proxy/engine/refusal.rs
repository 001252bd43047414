//! Why a change was not made.

use std::fmt;

use crate::syntax::unknown;

/// Nothing has changed.
#[derive(Debug)]
pub enum Refusal {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    CannotListen(String),
    /// A spool's disk did.
    Failed(String),
    Stopping,
}

impl Refusal {
    pub(super) fn no_proxy<'a>(name: &str, known: impl Iterator<Item = &'a str> + Clone) -> Refusal {
        Refusal::NotFound(unknown("proxy", name, known))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Refusal::Invalid(why)
            | Refusal::NotFound(why)
            | Refusal::Conflict(why)
            | Refusal::CannotListen(why)
            | Refusal::Failed(why) => why,
            Refusal::Stopping => "tarpit is shutting down",
        })
    }
}

impl std::error::Error for Refusal {}
