//! `starve`: the upstream acts as if it had only so many threads.

use super::{Point, Protocol, Stage, Step, fields};
use crate::spec::pool::PoolSize;
use crate::spec::yaml::{ConfigError, Node};
use crate::units;

pub(super) fn read(node: &Node, _: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "workers", &[&["workers", "queue", "hold"]])?;
    let workers = fields.require("workers", "8")?.read(PoolSize::read_size)?;
    let queue = fields.read("queue", units::whole)?.unwrap_or(PoolSize::DEFAULT_QUEUE);
    let hold = fields.read("hold", units::duration)?.unwrap_or_default();
    Ok((Point::before(Stage::Request), Step::Starve { pool: PoolSize { workers, queue }, hold }))
}
