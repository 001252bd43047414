//! How a call passes through the guards, each of which is handed what comes next.

use std::net::IpAddr;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;

use http::request::Parts;
use http::{Response, StatusCode};

use super::{Kind, MAX_GUARDS, Posted};
use crate::fault::{Body, Break, Ending};
use crate::grpc;
use crate::net::Instant;
use crate::rule::Traffic;

/// An answer of tarpit's own is an `Err` too, even a spool's 202.
pub type Answered = Result<Response<Body>, Break>;

/// What lies behind a guard: further guards, the faults and the upstream.
pub trait Next {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = Answered>;

    fn waiter(&self) -> &impl Waiter;
}

/// The exchange that waits for the guards' answer.
pub trait Waiter {
    /// The exchange counts as queued until the result is dropped.
    fn queued(&self) -> impl Sized;

    /// The latest attempt has failed, so whatever its faults still hold, such as a worker, is free again.
    fn end_attempt(&self);

    /// The answer must have been read by `deadline`, even if the caller stops reading it.
    fn set_deadline(&self, deadline: Instant, guard: &Arc<Posted>);

    /// A timer has given up on the call.
    fn note_timeout(&self);

    /// Tells a caller who has sent `Expect` to go on, as the upstream otherwise would.
    fn ask_for_body(&self);

    /// The caller's address, and the upstream's identity.
    fn ends(&self) -> (IpAddr, String);

    /// Whether the proxy has one there now, whatever it had when the exchange began.
    fn has_spool_in(&self, dir: &Path) -> bool;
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

    /// Only those that are listed after `spool`, and are not spools themselves.
    pub fn behind(self, spool: &Arc<Posted>) -> Self {
        let later = self.guards.iter().enumerate().skip_while(|(_, posted)| !Arc::ptr_eq(posted, spool));
        let wanted: u128 = later.filter(|(_, posted)| posted.guard.spool().is_none()).map(|(n, _)| 1 << n).sum();
        Chain { active: self.active & wanted, ..self }
    }
}

impl<N: Next> Next for Chain<'_, N> {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = Answered> {
        const { assert!(MAX_GUARDS < u128::BITS as usize) };
        let call: Pin<Box<dyn Future<Output = Answered>>> = match self.guards.get(self.active.trailing_zeros() as usize)
        {
            None => Box::pin(self.inner.call(head, body)),
            Some(posted) => {
                let next = Chain { active: self.active & (self.active - 1), ..*self };
                match &posted.guard.kind {
                    Kind::Timeout(timeout) => Box::pin(timeout.call(posted, next, head, body)),
                    Kind::Bulkhead(bulkhead) => Box::pin(bulkhead.call(posted, next, head, body)),
                    Kind::Retry(retry) => Box::pin(retry.call(posted, next, head, body)),
                    Kind::Breaker(breaker) => Box::pin(breaker.call(posted, next, head, body)),
                    Kind::Spool(spool) => Box::pin(spool.call(posted, next, head, body)),
                }
            }
        };
        call
    }

    fn waiter(&self) -> &impl Waiter {
        self.inner.waiter()
    }
}

/// The status that the caller would see, whoever made the answer.
pub fn status_of(outcome: &Answered) -> Option<StatusCode> {
    match outcome {
        Ok(response) => Some(response.status()),
        Err(Break { ending: Ending::Respond(reply), .. }) => reply.status,
        Err(_) => None,
    }
}

/// A gRPC status that comes in place of an answer.
pub fn grpc_status_of(outcome: &Answered) -> Option<u8> {
    match outcome {
        Ok(response) => grpc::status_in(response.headers()),
        Err(Break { ending: Ending::Respond(reply), .. }) => reply.grpc_status,
        Err(_) => None,
    }
}
