//! `outage`: the whole listener goes away.

use std::fmt;

use super::{Point, Protocol, Stage, Step};
use crate::net;
use crate::spec::yaml::{ConfigError, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    /// Connects are refused, and open connections reset.
    Refuse,
    /// Connects time out, and open connections fall silent.
    Blackhole,
}

pub(super) fn read(node: &Node, _: Protocol) -> Result<(Point, Step), ConfigError> {
    match node.choice(&[("refuse", Outage::Refuse), ("blackhole", Outage::Blackhole)])? {
        Outage::Blackhole if !net::CAN_BLACKHOLE => {
            Err(node.error("only Linux can make connects time out: here, use `outage: refuse` or `hang: accept`"))
        }
        outage => Ok((Point::before(Stage::Accept), Step::Outage(outage))),
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Outage::Refuse => "refuse",
            Outage::Blackhole => "blackhole",
        })
    }
}
