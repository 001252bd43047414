//! `throttle`: bytes pass at a fixed rate, for each exchange or for all of them together.

use super::{Pace, Point, Protocol, Step, fields};
use crate::syntax::{Mistake, Node};
use crate::units;

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), Mistake> {
    let fields = fields(node, "rate", &[&["rate", "shared"], Point::KEYS])?;
    let rate = fields.require("rate", "64KiB/s")?.read(units::byte_rate)?;
    let shared = fields.with("shared", Node::flag)?.unwrap_or(false);
    Ok((Point::read_in_body(&fields, protocol)?, Step::Pace(Pace::Rate { rate, shared })))
}
