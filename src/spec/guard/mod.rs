//! Guards as they are written: one file for the keys of each.

mod breaker;
mod bulkhead;
mod retry;
mod spool;
mod timeout;

use crate::spec::protocol::{Protocol, Protocols};
use std::fmt;
use std::sync::Arc;

pub use breaker::Breaker;
pub use bulkhead::Bulkhead;
pub use retry::{Retry, RetryOn};
pub use spool::{ReplyTo, SpoolConfig};
pub use timeout::Timeout;

use super::rule::{MatchContext, Matcher, read_name, read_named};
use super::yaml::{ConfigError, Node};

const KINDS: [&str; 5] = ["timeout", "bulkhead", "retry", "breaker", "spool"];

pub const MAX_GUARDS: usize = 100;

#[derive(Clone, PartialEq)]
pub struct Guard {
    pub name: Arc<str>,
    pub matcher: Matcher,
    pub kind: Kind,
    /// The protocols that it makes sense for. Connections in any other skip it.
    pub protocols: Protocols,
    /// Whether a spool also stores GETs and other safe methods.
    pub spools_reads: bool,
}

#[derive(Clone, PartialEq)]
pub enum Kind {
    Timeout(Timeout),
    Bulkhead(Bulkhead),
    Retry(Retry),
    Breaker(Breaker),
    Spool(Arc<SpoolConfig>),
}

impl Guard {
    /// `is_local` means that the guards come from files or flags, not the API, and so may name a folder.
    pub fn read_all(nodes: &[Node], context: MatchContext, is_local: bool) -> Result<Vec<Guard>, ConfigError> {
        let read = |node: &Node| {
            let read = |protocol| Guard::read(node, MatchContext { protocol, ..context }, is_local);
            let ((guard, is_named), protocols) = context.protocol.read_for_each(read)?;
            Ok((Guard { protocols, ..guard }, is_named))
        };
        read_named(nodes, ("guards", MAX_GUARDS), read, |guard| &mut guard.name)
    }

    /// Also returns whether it was given a name. Without one, it is named after its kind.
    fn read(node: &Node, context: MatchContext, is_local: bool) -> Result<(Guard, bool), ConfigError> {
        let fields = node.fields(&[&KINDS[..], &["name", "match"]].concat())?;
        let mut given = KINDS.iter().filter_map(|kind| Some((*kind, fields.get(kind)?)));
        let (Some((key, settings)), None) = (given.next(), given.next()) else {
            return Err(node.error(format!("a guard is exactly one of {}", KINDS.join(", "))));
        };
        let kind = match key {
            _ if context.protocol.is_datagram() => {
                return Err(fields.error(key, format!("`{key}` {}", context.protocol.is_not("a connection to the"))));
            }
            "timeout" => Kind::Timeout(Timeout::read(settings, context.protocol)?),
            _ if context.protocol != Protocol::Http => {
                return Err(fields
                    .error(key, format!("`{key}` needs an HTTP upstream: {} takes only `timeout`", context.protocol)));
            }
            "bulkhead" => Kind::Bulkhead(Bulkhead::read(settings)?),
            "retry" => Kind::Retry(Retry::read(settings)?),
            "breaker" => Kind::Breaker(Breaker::read(settings)?),
            _ if is_local => Kind::Spool(Arc::new(SpoolConfig::read(settings)?)),
            _ => {
                return Err(fields.error(
                    key,
                    "input through the API cannot name a folder: put this spool in the proxy's own rule file",
                ));
            }
        };
        let name = fields.read("name", read_name)?;
        let matcher = fields.with("match", |node| Matcher::read(node, context))?.unwrap_or_default();
        Ok((
            Guard {
                name: name.as_deref().unwrap_or(key).into(),
                spools_reads: matcher.selects(),
                matcher,
                kind,
                protocols: Protocols::default(),
            },
            name.is_some(),
        ))
    }

    pub fn spool(&self) -> Option<&Arc<SpoolConfig>> {
        if let Kind::Spool(spool) = &self.kind { Some(spool) } else { None }
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Timeout(timeout) => timeout.fmt(f)?,
            Kind::Bulkhead(bulkhead) => bulkhead.fmt(f)?,
            Kind::Retry(retry) => retry.fmt(f)?,
            Kind::Breaker(breaker) => breaker.fmt(f)?,
            Kind::Spool(spool) => spool.fmt(f)?,
        }
        if self.matcher.is_empty() { Ok(()) } else { f.write_str(" if ").and_then(|()| self.matcher.fmt(f)) }
    }
}
