//! `discard`: bytes are taken from the sender and never delivered.

use std::fmt;
use std::time::Duration;

use super::{Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::{Percent, Time};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "at", &[&["share", "burst", "close_after"], Point::KEYS])?;
    if protocol.is_datagram() {
        fields.forbid(&["burst", "close_after"], &protocol.is_not("a raw TCP"))?;
    }
    let loss = match fields.read("share", units::share)? {
        Some(share) => {
            fields.forbid(&["close_after"], "is for discarding everything: remove it, or `share`")?;
            Loss::Reads { share, burst: fields.read("burst", units::share)?.unwrap_or(0.0) }
        }
        None => {
            fields.forbid(&["burst"], "needs a `share`")?;
            Loss::Everything { close_after: fields.read("close_after", units::period)? }
        }
    };
    let point = if protocol.is_datagram() {
        Point::read(&fields, Stage::Request, protocol)
    } else {
        Point::read_in_body(&fields, protocol)
    };
    Ok((point?, Step::Discard(loss)))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// The stream cannot recover, so it is closed when the rule is lifted, or after `close_after` without bytes.
    Everything { close_after: Option<Duration> },
    /// Each read is lost by this chance, which is higher by `burst` just after a loss.
    Reads { share: f64, burst: f64 },
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Loss::Everything { close_after: None } => f.write_str("everything"),
            Loss::Everything { close_after: Some(time) } => {
                write!(f, "everything and close after {} of silence", Time(time))
            }
            Loss::Reads { share, burst: 0.0 } => write!(f, "{} of reads", Percent(share)),
            Loss::Reads { share, burst } => {
                write!(f, "{} of reads ({} more after a loss)", Percent(share), Percent(burst))
            }
        }
    }
}
