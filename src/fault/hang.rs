//! `hang`: nothing passes until the caller leaves or the rule is lifted.

use super::{Point, Protocol, Scope, Stage, Step, fields};
use crate::syntax::{Mistake, Node};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), Mistake> {
    let fields = fields(node, "at", &[Point::KEYS, &["scope"]])?;
    let point = Point::read(&fields, Stage::Request, protocol)?;
    Ok((point, Step::Hang(Scope::read(&fields, point, protocol)?)))
}
