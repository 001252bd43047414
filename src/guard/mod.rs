//! Guards: cures that a team can try without touching its code. One file for each, and each is handed what comes next.
//!
//! They sit on the caller's side of the faults, so they react to them. The first listed is outermost.

mod breaker;
mod bulkhead;
mod chain;
mod replay;
mod retry;
mod spool;
#[cfg(test)]
mod tests;
mod timeout;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use breaker::{Breaker, Circuit};
use bulkhead::Bulkhead;
pub use chain::{Answered, Chain, Next, Waiter};
use chain::{grpc_status_of, status_of};
use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, StatusCode};
use parking_lot::Mutex;
pub use replay::Recording;
use retry::Retry;
pub use spool::{MESSAGE_ID, ReplyTo, Spool, Unread, fetch_reply, read_body, spool_asked};
use timeout::Timeout;

use crate::fault::{Blame, Break, Ending, Protocol, Reply};
use crate::grpc::is_grpc;
use crate::metrics::{GuardMeter, Metrics};
use crate::pool::Pool;
use crate::rule::{MatchContext, Matcher, Traffic, read_name, read_named};
use crate::syntax::{Mistake, Node};

const KINDS: [&str; 5] = ["timeout", "bulkhead", "retry", "breaker", "spool"];
pub const MAX_GUARDS: usize = 100;

#[derive(Clone, PartialEq)]
pub struct Guard {
    pub name: Arc<str>,
    matcher: Matcher,
    kind: Kind,
    /// Whether a spool takes GETs and other reads too.
    pub spools_reads: bool,
}

#[derive(Clone, PartialEq)]
enum Kind {
    Timeout(Timeout),
    Bulkhead(Bulkhead),
    Retry(Retry),
    Breaker(Breaker),
    Spool(Arc<Spool>),
}

impl Guard {
    /// `is_local` says that they come from this machine's files or flags, and so may name a folder.
    pub fn read_all(nodes: &[Node], context: MatchContext, is_local: bool) -> Result<Vec<Guard>, Mistake> {
        read_named(nodes, ("guards", MAX_GUARDS), |node| Guard::read(node, context, is_local), |guard| &mut guard.name)
    }

    /// Also returns whether it was given a name. Without one, it is named after its kind.
    fn read(node: &Node, context: MatchContext, is_local: bool) -> Result<(Guard, bool), Mistake> {
        let fields = node.fields(&[&KINDS[..], &["name", "match"]].concat())?;
        let mut given = KINDS.iter().filter_map(|kind| Some((*kind, fields.get(kind)?)));
        let (Some((key, settings)), None) = (given.next(), given.next()) else {
            return Err(node.mistake(format!("a guard is exactly one of {}", KINDS.join(", "))));
        };
        let kind = match key {
            "timeout" => Kind::Timeout(Timeout::read(settings, context.protocol)?),
            _ if context.protocol == Protocol::Tcp => {
                return Err(
                    fields.mistake(key, format!("`{key}` needs an HTTP upstream: raw TCP takes only `timeout`"))
                );
            }
            "bulkhead" => Kind::Bulkhead(Bulkhead::read(settings)?),
            "retry" => Kind::Retry(Retry::read(settings)?),
            "breaker" => Kind::Breaker(Breaker::read(settings)?),
            _ if is_local => Kind::Spool(Arc::new(Spool::read(settings)?)),
            _ => {
                return Err(fields.mistake(
                    key,
                    "input through the API cannot name a folder: put this spool in the proxy's own rule file",
                ));
            }
        };
        let name = fields.read("name", read_name)?;
        let matcher = fields.with("match", |node| Matcher::read(node, context))?.unwrap_or_default();
        Ok((
            Guard { name: name.as_deref().unwrap_or(key).into(), spools_reads: matcher.selects(), matcher, kind },
            name.is_some(),
        ))
    }

    pub fn spool(&self) -> Option<&Arc<Spool>> {
        if let Kind::Spool(spool) = &self.kind { Some(spool) } else { None }
    }
}

/// A guard in force. Its state is shared by all workers.
pub struct Posted {
    pub guard: Guard,
    pub meter: GuardMeter,
    /// The places of a bulkhead.
    pool: OnceLock<Arc<Pool>>,
    circuit: Mutex<Circuit>,
}

impl Posted {
    /// Puts `guards` in force. One that is among `previous` unchanged keeps its state.
    pub fn all(guards: Vec<Guard>, previous: &[Arc<Posted>], proxy: &str, metrics: &Metrics) -> Arc<[Arc<Posted>]> {
        let post = |guard: Guard| {
            previous.iter().find(|old| old.guard == guard).cloned().unwrap_or_else(|| {
                let actions = match guard.kind {
                    Kind::Timeout(_) => timeout::ACTIONS,
                    Kind::Bulkhead(_) => bulkhead::ACTIONS,
                    Kind::Retry(_) => retry::ACTIONS,
                    Kind::Breaker(_) => breaker::ACTIONS,
                    Kind::Spool(_) => spool::ACTIONS,
                };
                let meter = metrics.guard(proxy, &guard.name, actions);
                Arc::new(Posted { meter, guard, pool: OnceLock::new(), circuit: Mutex::default() })
            })
        };
        guards.into_iter().map(post).collect()
    }

    pub fn covers(&self, traffic: &Traffic) -> bool {
        // Neither a gRPC call nor a tunnel can make anything of a 202, and a read needs its answer now.
        let needs_upstream = |head: &Parts| {
            is_grpc(&head.headers)
                || head.method == Method::CONNECT
                || head.headers.contains_key(UPGRADE)
                || (head.method.is_safe() && !self.guard.spools_reads)
        };
        self.guard.matcher.matches(traffic)
            && !(self.guard.spool().is_some() && traffic.request.is_some_and(needs_upstream))
    }

    /// For a breaker: each state, and whether it is the present one.
    pub fn breaker_states(&self) -> Option<[(&'static str, bool); 3]> {
        matches!(self.guard.kind, Kind::Breaker(_)).then(|| self.circuit.lock().states())
    }

    /// How long a TCP turn may take.
    pub fn turn_limit(&self) -> Option<Duration> {
        if let Kind::Timeout(timeout) = &self.guard.kind { timeout.for_head() } else { None }
    }

    /// How long it lets any call wait for an answer.
    pub fn general_limit(&self) -> Option<Duration> {
        self.turn_limit().filter(|_| self.guard.matcher.is_empty())
    }

    pub fn count_timeout(&self) {
        self.meter.count(timeout::TIMED_OUT);
    }

    /// How an exchange ends that took too long and can no longer be answered.
    pub fn cut_short(&self) -> Break {
        timeout::ending(self, true)
    }

    fn refuse(&self, grpc_status: u8, why: &str) -> Break {
        self.refuse_with(Reply::plain(StatusCode::SERVICE_UNAVAILABLE, Some(grpc_status), why))
    }

    fn refuse_with(&self, reply: Arc<Reply>) -> Break {
        self.meter.count("rejected");
        self.answer(reply)
    }

    fn answer(&self, reply: Arc<Reply>) -> Break {
        Break { ending: Ending::Respond(reply), blame: Blame::Guard(self.guard.name.clone()) }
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
