//! `retry`: sends a failed request again, through the faults again.

use std::time::Duration;

use http::request::Parts;

use super::replay::Recording;
use super::{ActiveGuard, CallResult, Next, Waiter, grpc_status_of, status_of};
use crate::fault::{Abort, Blame, Body};
use crate::net::{Instant, timer};
use crate::spec::{Ending, Retry, RetryOn};

pub const ACTIONS: &[&str] = &["retried", "gave_up"];
const MAX_BACKOFF: Duration = Duration::from_secs(10);

impl Retry {
    pub async fn call(&self, guard: &ActiveGuard, next: impl Next, head: Box<Parts>, body: Body) -> CallResult {
        if !head.method.is_idempotent() && !self.methods.contains(&head.method) {
            return next.call(head, body).await;
        }
        let recording = Recording::new(body, self.max_body as usize);
        let (mut body, mut backoff, mut attempts) = (recording.play().unwrap_or_default(), self.backoff, 1);
        loop {
            let outcome = next.call(head.clone(), body).await;
            if !self.on.iter().any(|failure| failure.describes(&outcome)) {
                return outcome;
            }
            let Some(again) = (attempts < self.attempts).then(|| recording.play()).flatten() else {
                guard.meter.count("gave_up");
                return outcome;
            };
            outcome.into_iter().for_each(|failed| failed.into_body().discard_what_has_arrived());
            next.waiter().end_attempt();
            let queued = next.waiter().queued();
            timer::sleep_until(Instant::now() + backoff).await;
            drop(queued);
            guard.meter.count("retried");
            (body, backoff, attempts) = (again, (backoff * 2).min(MAX_BACKOFF.max(self.backoff)), attempts + 1);
        }
    }
}

impl RetryOn {
    fn describes(&self, outcome: &CallResult) -> bool {
        match (self, outcome) {
            (_, Err(Abort { blame: Blame::Caller, .. })) => false,
            (RetryOn::Timeout, outcome) => matches!(outcome, Err(Abort { blame: Blame::Timeout(_), .. })),
            (RetryOn::Error, Err(Abort { blame: Blame::Upstream(_), .. })) => true,
            (RetryOn::Error, Err(Abort { blame: Blame::Rule(_), ending })) => !matches!(ending, Ending::Respond(_)),
            (RetryOn::Error, _) => false,
            (RetryOn::Status(statuses), _) => {
                status_of(outcome).is_some_and(|status| statuses.contains(status.as_u16()))
            }
            (RetryOn::Grpc(status), _) => grpc_status_of(outcome) == Some(*status),
        }
    }
}
