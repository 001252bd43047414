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
use std::sync::Arc;
use std::time::Duration;

use breaker::Breaker;
use bulkhead::Bulkhead;
pub use chain::{Answered, Chain, Next, Waiter};
use chain::{grpc_status_of, status_of};
use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, StatusCode};
use retry::Retry;
pub use spool::{MESSAGE_ID, ReplyTo, Spool, Unread, fetch_reply, read_body, spool_asked};
use timeout::Timeout;

use crate::fault::{Blame, Break, Ending, Protocol, Reply};
use crate::grpc::is_grpc;
use crate::metrics::{GuardMeter, Metrics};
use crate::rule::{MatchContext, Matcher, Traffic, read_name, read_named};
use crate::syntax::{Mistake, Node};

const KINDS: [&str; 5] = ["timeout", "bulkhead", "retry", "breaker", "spool"];
pub const MAX_GUARDS: usize = 100;

pub struct Guard {
    pub name: Arc<str>,
    matcher: Matcher,
    kind: Kind,
}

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
        Ok((Guard { name: name.as_deref().unwrap_or(key).into(), matcher, kind }, name.is_some()))
    }

    pub fn spool(&self) -> Option<&Arc<Spool>> {
        if let Kind::Spool(spool) = &self.kind { Some(spool) } else { None }
    }
}

/// A guard in force. Its state is shared by all workers.
pub struct Posted {
    pub guard: Guard,
    pub meter: GuardMeter,
}

impl Posted {
    /// Puts `guards` in force. One that is among `previous` unchanged keeps its state.
    pub fn all(guards: Vec<Guard>, previous: &[Arc<Posted>], proxy: &str, metrics: &Metrics) -> Arc<[Arc<Posted>]> {
        let post = |guard: Guard| {
            let is_same =
                |old: &&Arc<Posted>| old.guard.name == guard.name && format!("{:#}", old.guard) == format!("{guard:#}");
            previous.iter().find(is_same).cloned().unwrap_or_else(|| {
                let actions = match guard.kind {
                    Kind::Timeout(_) => timeout::ACTIONS,
                    Kind::Bulkhead(_) => bulkhead::ACTIONS,
                    Kind::Retry(_) => retry::ACTIONS,
                    Kind::Breaker(_) => breaker::ACTIONS,
                    Kind::Spool(_) => spool::ACTIONS,
                };
                Arc::new(Posted { meter: metrics.guard(proxy, &guard.name, actions), guard })
            })
        };
        guards.into_iter().map(post).collect()
    }

    pub fn covers(&self, traffic: &Traffic) -> bool {
        // Neither a gRPC call nor a tunnel can make anything of a 202.
        let needs_upstream =
            |head: &Parts| is_grpc(&head.headers) || head.method == Method::CONNECT || is_upgrade(head);
        self.guard.matcher.matches(traffic)
            && !(self.guard.spool().is_some() && traffic.request.is_some_and(needs_upstream))
    }

    /// For a breaker: each state, and whether it is the present one.
    pub fn breaker_states(&self) -> Option<[(&'static str, bool); 3]> {
        if let Kind::Breaker(breaker) = &self.guard.kind { Some(breaker.states()) } else { None }
    }

    /// How long a TCP turn may take.
    pub fn turn_limit(&self) -> Option<Duration> {
        if let Kind::Timeout(timeout) = &self.guard.kind { timeout.for_head() } else { None }
    }

    /// How long it lets any call wait for an answer.
    pub fn general_limit(&self) -> Option<Duration> {
        self.turn_limit().filter(|_| self.guard.matcher.is_empty())
    }

    /// Counts a TCP turn that took too long, and returns what the caller gets.
    pub fn time_out_turn(&self) -> Break {
        timeout::time_out(self, true)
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

/// Not counting the offer of HTTP/2 that some clients make with every request.
fn is_upgrade(head: &Parts) -> bool {
    head.headers.get(UPGRADE).is_some_and(|protocol| !protocol.as_bytes().eq_ignore_ascii_case(b"h2c"))
}

/// The alternate form adds what may be secret.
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
