//! The keys of `bulkhead`.

use std::fmt;

use crate::spec::pool::PoolSize;
use crate::spec::yaml::{ConfigError, Node};
use crate::units;

#[derive(Clone, PartialEq)]
pub struct Bulkhead(pub PoolSize);

impl Bulkhead {
    pub fn read(node: &Node) -> Result<Bulkhead, ConfigError> {
        let fields = node.fields_or_short("max", &["max", "queue"])?;
        let max = fields.require("max", "10")?.read(PoolSize::read_size)?;
        Ok(Bulkhead(PoolSize { workers: max, queue: fields.read("queue", units::whole)?.unwrap_or(0) }))
    }
}

impl fmt::Display for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bulkhead with {}", self.0)
    }
}
