//! `hang`: nothing passes until the caller leaves or the rule is lifted.

use super::ending::Scope;
use super::{Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "at", &[Point::KEYS, &["scope"]])?;
    let point = Point::read(&fields, Stage::Request, protocol)?;
    Ok((point, Step::Hang(Scope::read(&fields, point, protocol)?)))
}
