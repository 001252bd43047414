//! `discard`: bytes are taken from the sender and never delivered.

use super::{Loss, Point, Protocol, Step, fields};
use crate::syntax::{Mistake, Node};
use crate::units;

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), Mistake> {
    if protocol == Protocol::Http {
        return Err(node.mistake("`discard` needs raw TCP: on HTTP, use `hang`, or `close` with `bytes`"));
    }
    let fields = fields(node, "at", &[&["share", "burst", "close_after"], Point::KEYS])?;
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
    Ok((Point::read_in_body(&fields, protocol)?, Step::Lose(loss)))
}
