//! `close`: an orderly FIN, which leaves the reply empty or truncated.

use super::ending::Scope;
use super::{Ending, Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "at", &[Point::KEYS, &["after"]])?;
    let after = fields.read("after", units::duration)?.unwrap_or_default();
    Ok((Point::read(&fields, Stage::Request, protocol)?, Step::End { after, ending: Ending::Close(Scope::Connection) }))
}
