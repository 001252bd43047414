//! Guards: cures that a team can try without touching its code. One file for each, and each is handed what comes next.
//!
//! They sit on the caller's side of the faults, so they react to them. The first listed is outermost.

mod breaker;
mod bulkhead;
mod chain;
mod replay;
mod retry;
#[cfg(test)]
mod tests;
mod timeout;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use breaker::Circuit;
pub use chain::{CallResult, Chain, Next, Waiter};
use chain::{grpc_status_of, status_of};
use http::header::UPGRADE;
use http::request::Parts;
use http::{Method, StatusCode};
use parking_lot::Mutex;
pub use replay::Recording;

use crate::fault::{Abort, Blame};
use crate::grpc::is_grpc;
use crate::metrics::{GuardMeter, Metrics};
use crate::pool::Pool;
use crate::spec::{Ending, Guard, Kind, LocalReply, Traffic};

/// A guard in force. Its state is shared by all workers.
pub struct ActiveGuard {
    pub spec: Guard,
    pub meter: GuardMeter,
    /// A bulkhead's slots.
    pool: OnceLock<Arc<Pool>>,
    circuit: Mutex<Circuit>,
}

impl ActiveGuard {
    /// Activates `guards`. A guard that is unchanged from `previous` keeps its state.
    pub fn all(
        guards: Vec<Guard>,
        previous: &[Arc<ActiveGuard>],
        proxy: &str,
        metrics: &Metrics,
    ) -> Arc<[Arc<ActiveGuard>]> {
        let activate = |guard: Guard| {
            previous.iter().find(|old| old.spec == guard).cloned().unwrap_or_else(|| {
                let actions = match guard.kind {
                    Kind::Timeout(_) => timeout::ACTIONS,
                    Kind::Bulkhead(_) => bulkhead::ACTIONS,
                    Kind::Retry(_) => retry::ACTIONS,
                    Kind::Breaker(_) => breaker::ACTIONS,
                    Kind::Spool(_) => &["stored", "rejected"],
                };
                let meter = metrics.guard(proxy, &guard.name, actions);
                Arc::new(ActiveGuard { meter, spec: guard, pool: OnceLock::new(), circuit: Mutex::default() })
            })
        };
        guards.into_iter().map(activate).collect()
    }

    pub fn covers(&self, traffic: &Traffic) -> bool {
        // Neither a gRPC call nor a tunnel can make anything of a 202, and a read needs its answer now.
        let needs_upstream = |head: &Parts| {
            is_grpc(&head.headers)
                || head.method == Method::CONNECT
                || head.headers.contains_key(UPGRADE)
                || (head.method.is_safe() && !self.spec.spools_reads)
        };
        self.spec.protocols.contains(traffic.protocol)
            && self.spec.matcher.matches(traffic)
            && !(self.spec.spool().is_some() && traffic.request.is_some_and(needs_upstream))
    }

    /// For a breaker: each state, and whether it is the present one.
    pub fn breaker_states(&self) -> Option<[(&'static str, bool); 3]> {
        matches!(self.spec.kind, Kind::Breaker(_)).then(|| self.circuit.lock().states())
    }

    /// How long a TCP turn may take.
    pub fn turn_limit(&self) -> Option<Duration> {
        if let Kind::Timeout(timeout) = &self.spec.kind { timeout.for_head() } else { None }
    }

    /// The timeout for a response's head, if this guard applies one to every call.
    pub fn general_limit(&self) -> Option<Duration> {
        self.turn_limit().filter(|_| self.spec.matcher.is_empty())
    }

    pub fn count_timeout(&self) {
        self.meter.count(timeout::TIMED_OUT);
    }

    /// The abort for an exchange that timed out when it was too late for a local reply.
    pub fn cut_short(&self) -> Abort {
        timeout::ending(self, true)
    }

    fn refuse(&self, grpc_status: u8, why: &str) -> Abort {
        self.refuse_with(LocalReply::plain(StatusCode::SERVICE_UNAVAILABLE, Some(grpc_status), why))
    }

    pub fn refuse_with(&self, reply: Arc<LocalReply>) -> Abort {
        self.meter.count("rejected");
        self.answer(reply)
    }

    pub fn answer(&self, reply: Arc<LocalReply>) -> Abort {
        Abort { ending: Ending::Respond(reply), blame: Blame::Guard(self.spec.name.clone()) }
    }
}
