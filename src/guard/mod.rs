//! Guards: cures that a team can try without touching its code. One file for each, and each is handed what comes next.
//!
//! They sit on the caller's side of the faults, so they react to them. The first listed is outermost.

mod breaker;
mod bulkhead;
mod replay;
mod retry;
#[cfg(test)]
mod tests;
mod timeout;

use std::collections::HashMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use breaker::Breaker;
use bulkhead::Bulkhead;
use http::request::Parts;
use http::{Response, StatusCode};
use retry::Retry;
use timeout::Timeout;

use crate::fault::{Blame, Body, Break, Ending, Protocol, Reply};
use crate::metrics::{GuardMeter, Metrics};
use crate::rule::{MatchContext, Matcher, Traffic, read_name};
use crate::syntax::{Mistake, Node};

const KINDS: [&str; 4] = ["timeout", "bulkhead", "retry", "breaker"];
pub const MAX_GUARDS: usize = 100;

pub type Outcome = Result<Response<Body>, Break>;

/// What lies behind a guard: further guards, the faults and the upstream.
pub trait Next {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = Outcome>;

    /// The exchange counts as queued until the result is dropped.
    fn queued(&self) -> impl Sized;

    /// A timer has given up on the call.
    fn note_timeout(&self);
}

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
}

impl Guard {
    /// A guard without a name is named after its kind.
    pub fn read_all(nodes: &[Node], context: MatchContext) -> Result<Vec<Guard>, Mistake> {
        if let Some(extra) = nodes.get(MAX_GUARDS) {
            return Err(extra.mistake(format!("a proxy takes at most {MAX_GUARDS} guards")));
        }
        let mut uses = HashMap::new();
        let read = |node: &Node| {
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
                _ => Kind::Breaker(Breaker::read(settings)?),
            };
            let given_name = fields.read("name", read_name)?;
            let name = given_name.clone().unwrap_or(key.to_owned());
            let name = match *uses.entry(name.clone()).and_modify(|uses| *uses += 1).or_insert(1) {
                1 => name,
                _ if given_name.is_some() => {
                    return Err(node.mistake(format!("two guards are named `{name}`: rename one")));
                }
                copy => format!("{name}-{copy}"),
            };
            let matcher = fields.with("match", |node| Matcher::read(node, context))?.unwrap_or_default();
            Ok(Guard { name: name.into(), matcher, kind })
        };
        nodes.iter().map(read).collect()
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
                };
                Arc::new(Posted { meter: metrics.guard(proxy, &guard.name, actions), guard })
            })
        };
        guards.into_iter().map(post).collect()
    }

    pub fn covers(&self, traffic: &Traffic) -> bool {
        self.guard.matcher.matches(traffic)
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

    /// Counts a timeout, and returns what the caller gets.
    pub fn time_out(&self) -> Break {
        self.meter.count(timeout::TIMED_OUT);
        let ending = if let Kind::Timeout(timeout) = &self.guard.kind { timeout.ending() } else { Ending::Garbage };
        Break { ending, blame: Blame::Timeout(self.guard.name.clone()) }
    }

    fn refuse(&self, grpc_status: u8, why: &str) -> Break {
        self.meter.count("rejected");
        let reply = Reply::plain(StatusCode::SERVICE_UNAVAILABLE, Some(grpc_status), why);
        Break { ending: Ending::Respond(reply), blame: Blame::Guard(self.guard.name.clone()) }
    }
}

/// Some guards, outermost first, around `inner`. Bit n of `active` says whether guard n covers this exchange.
pub struct Chain<'a, N> {
    guards: &'a [Arc<Posted>],
    active: u128,
    inner: &'a N,
}

impl<'a, N: Next> Chain<'a, N> {
    pub fn new(guards: &'a [Arc<Posted>], traffic: &Traffic, inner: &'a N) -> Self {
        let active = guards.iter().enumerate().map(|(n, guard)| u128::from(guard.covers(traffic)) << n).sum();
        Chain { guards, active, inner }
    }
}

impl<N: Next> Next for Chain<'_, N> {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = Outcome> {
        let call: Pin<Box<dyn Future<Output = Outcome>>> = match self.guards.get(self.active.trailing_zeros() as usize)
        {
            None => Box::pin(self.inner.call(head, body)),
            Some(posted) => {
                let next = Chain { active: self.active & (self.active - 1), ..*self };
                match &posted.guard.kind {
                    Kind::Timeout(timeout) => Box::pin(timeout.call(posted, next, head, body)),
                    Kind::Bulkhead(bulkhead) => Box::pin(bulkhead.call(posted, next, head, body)),
                    Kind::Retry(retry) => Box::pin(retry.call(posted, next, head, body)),
                    Kind::Breaker(breaker) => Box::pin(breaker.call(posted, next, head, body)),
                }
            }
        };
        call
    }

    fn queued(&self) -> impl Sized {
        self.inner.queued()
    }

    fn note_timeout(&self) {
        self.inner.note_timeout();
    }
}

/// The status that the caller would see, whoever made the answer.
fn status_of(outcome: &Outcome) -> Option<StatusCode> {
    match outcome {
        Ok(response) => Some(response.status()),
        Err(Break { ending: Ending::Respond(reply), .. }) => reply.status,
        Err(_) => None,
    }
}

/// A gRPC status that comes in place of an answer.
fn grpc_status_of(outcome: &Outcome) -> Option<u8> {
    match outcome {
        Ok(response) => response.headers().get("grpc-status")?.to_str().ok()?.parse().ok(),
        Err(Break { ending: Ending::Respond(reply), .. }) => reply.grpc_status,
        Err(_) => None,
    }
}

/// The alternate form adds what may be secret.
impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Timeout(timeout) => timeout.fmt(f)?,
            Kind::Bulkhead(bulkhead) => bulkhead.fmt(f)?,
            Kind::Retry(retry) => retry.fmt(f)?,
            Kind::Breaker(breaker) => breaker.fmt(f)?,
        }
        if self.matcher.is_empty() { Ok(()) } else { f.write_str(" if ").and_then(|()| self.matcher.fmt(f)) }
    }
}
