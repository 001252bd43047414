//! How a call passes through the guards, each of which is handed what comes next.

use std::pin::Pin;
use std::sync::Arc;

use http::request::Parts;
use http::{Response, StatusCode};

use super::ActiveGuard;
use crate::fault::{Abort, Body};
use crate::grpc;
use crate::net::Instant;
use crate::spec::{Ending, Kind, MAX_GUARDS, SpoolConfig, Traffic};

/// A local reply is an `Err` too, even a spool's 202.
pub type CallResult = Result<Response<Body>, Abort>;

/// What lies behind a guard: further guards, the faults and the upstream.
pub trait Next {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = CallResult>;

    fn waiter(&self) -> &impl Waiter;
}

/// The exchange that waits for the guards' answer.
pub trait Waiter {
    /// The exchange counts as queued until the result is dropped.
    fn queued(&self) -> impl Sized;

    /// The latest attempt has failed, so whatever its faults still hold, such as a worker, is free again.
    fn end_attempt(&self);

    /// The answer must have been read by `deadline`, even if the caller stops reading it.
    fn set_deadline(&self, deadline: Instant, guard: &Arc<ActiveGuard>);

    /// A timer has given up on the call.
    fn note_timeout(&self);

    /// Hands the request to a spool, in place of the upstream.
    fn spool(
        &self,
        guard: (&ActiveGuard, &SpoolConfig),
        head: Box<Parts>,
        body: Body,
    ) -> impl Future<Output = CallResult>;
}

/// Some guards, outermost first, around `inner`. Bit n of `active` says whether guard n covers this exchange.
pub struct Chain<'a, N> {
    guards: &'a [Arc<ActiveGuard>],
    active: u128,
    inner: &'a N,
}

impl<'a, N: Next> Chain<'a, N> {
    pub fn new(guards: &'a [Arc<ActiveGuard>], traffic: &Traffic, inner: &'a N) -> Self {
        let active = guards.iter().enumerate().map(|(n, guard)| u128::from(guard.covers(traffic)) << n).sum();
        Chain { guards, active, inner }
    }

    /// Keeps only the guards that are listed after `spool` and are not spools themselves.
    pub fn behind(self, spool: &Arc<ActiveGuard>) -> Self {
        let later = self.guards.iter().enumerate().skip_while(|(_, guard)| !Arc::ptr_eq(guard, spool));
        let wanted: u128 = later.filter(|(_, guard)| guard.spec.spool().is_none()).map(|(n, _)| 1 << n).sum();
        Chain { active: self.active & wanted, ..self }
    }
}

impl<N: Next> Next for Chain<'_, N> {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = CallResult> {
        const { assert!(MAX_GUARDS < u128::BITS as usize) };
        let call: Pin<Box<dyn Future<Output = CallResult>>> =
            match self.guards.get(self.active.trailing_zeros() as usize) {
                None => Box::pin(self.inner.call(head, body)),
                Some(guard) => {
                    let next = Chain { active: self.active & (self.active - 1), ..*self };
                    match &guard.spec.kind {
                        Kind::Timeout(timeout) => Box::pin(timeout.call(guard, next, head, body)),
                        Kind::Bulkhead(bulkhead) => Box::pin(bulkhead.call(guard, next, head, body)),
                        Kind::Retry(retry) => Box::pin(retry.call(guard, next, head, body)),
                        Kind::Breaker(breaker) => Box::pin(breaker.call(guard, next, head, body)),
                        Kind::Spool(spool) => Box::pin(self.waiter().spool((guard, spool), head, body)),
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
pub fn status_of(outcome: &CallResult) -> Option<StatusCode> {
    match outcome {
        Ok(response) => Some(response.status()),
        Err(Abort { ending: Ending::Respond(reply), .. }) => reply.status,
        Err(_) => None,
    }
}

/// The gRPC status of a trailers-only response or a local reply.
pub fn grpc_status_of(outcome: &CallResult) -> Option<u8> {
    match outcome {
        Ok(response) => grpc::status_in(response.headers()),
        Err(Abort { ending: Ending::Respond(reply), .. }) => reply.grpc_status,
        Err(_) => None,
    }
}
