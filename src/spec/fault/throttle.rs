//! `throttle`: bytes pass at a fixed rate, for each exchange or for all of them together.

use std::fmt;
use std::time::Duration;

use super::{Point, Protocol, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::{Size, Time};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "rate", &[&["rate", "shared"], Point::KEYS])?;
    let rate = fields.require("rate", "64KiB/s")?.read(units::byte_rate)?;
    let shared = fields.with("shared", Node::flag)?.unwrap_or(false);
    Ok((Point::read_in_body(&fields, protocol)?, Step::Pace(Pace::Rate { rate, shared })))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Bytes per second.
    Rate {
        rate: u64,
        shared: bool,
    },
    Pieces {
        size: u64,
        gap: Duration,
    },
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Pace::Rate { rate, shared } => {
                write!(f, "{}/s{}", Size(*rate), if *shared { " shared" } else { "" })
            }
            Pace::Pieces { size, gap } => write!(f, "{} every {}", Size(*size), Time(*gap)),
        }
    }
}
