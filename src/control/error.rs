//! Why a change was not made.

use std::fmt;

use crate::net::BindError;
use crate::spec::yaml::unknown;
use crate::spool::api::SpoolError;

/// After any of these errors, nothing has changed.
#[derive(Debug)]
pub enum ControlError {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    CannotListen(BindError),
    /// A spool's disk has failed.
    Failed(String),
    Stopping,
}

impl ControlError {
    pub(super) fn no_proxy<'a>(name: &str, known: impl Iterator<Item = &'a str> + Clone) -> ControlError {
        ControlError::NotFound(unknown("proxy", name, known))
    }
}

impl fmt::Display for ControlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ControlError::Invalid(why)
            | ControlError::NotFound(why)
            | ControlError::Conflict(why)
            | ControlError::Failed(why) => why,
            ControlError::CannotListen(error) => return error.fmt(f),
            ControlError::Stopping => "tarpit is shutting down",
        })
    }
}

impl std::error::Error for ControlError {}

impl From<SpoolError> for ControlError {
    fn from(error: SpoolError) -> ControlError {
        match error {
            SpoolError::Invalid(why) => ControlError::Invalid(why),
            SpoolError::NotFound(why) => ControlError::NotFound(why),
            SpoolError::Conflict(why) => ControlError::Conflict(why),
            SpoolError::Failed(why) => ControlError::Failed(why),
        }
    }
}
