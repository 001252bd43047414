//! `starve`: the upstream acts as if it had only so many threads.

use super::{Point, Protocol, Stage, Step, fields};
use crate::pool::{Pool, PoolSize};
use crate::syntax::{Mistake, Node};
use crate::units;

pub(super) fn read(node: &Node, _: Protocol) -> Result<(Point, Step), Mistake> {
    let fields = fields(node, "workers", &[&["workers", "queue", "hold"]])?;
    let workers = fields.require("workers", "8")?.read(Pool::read_size)?;
    let queue = fields.read("queue", units::whole)?.unwrap_or(Pool::DEFAULT_QUEUE);
    let hold = fields.read("hold", units::duration)?.unwrap_or_default();
    Ok((Point::before(Stage::Request), Step::Occupy { pool: PoolSize { workers, queue }, hold }))
}
