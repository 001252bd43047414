//! `retry`: sends a failed request again, through the faults again.

use std::fmt;
use std::time::Duration;

use http::Method;
use http::request::Parts;

use super::replay::Recording;
use super::{Answered, Next, Posted, Waiter, grpc_status_of, status_of};
use crate::fault::{Blame, Body, Break, Ending};
use crate::grpc;
use crate::metrics::Code;
use crate::net::{Instant, timer};
use crate::rule::{Statuses, read_method};
use crate::syntax::{Mistake, Node};
use crate::units::{self, Size, Time};

pub const ACTIONS: &[&str] = &["retried", "gave_up"];
const MAX_ATTEMPTS: u64 = 100;
const MAX_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub struct Retry {
    attempts: u64,
    backoff: Duration,
    on: Vec<Failure>,
    /// Retried although they are not idempotent.
    methods: Vec<Method>,
    max_body: u64,
}

#[derive(Clone, PartialEq)]
enum Failure {
    /// The connection failed or broke before an answer.
    Error,
    /// A timeout guard further in gave up.
    Timeout,
    Status(Box<Statuses>),
    Grpc(u8),
}

impl Retry {
    pub fn read(node: &Node) -> Result<Retry, Mistake> {
        let fields = node.fields_or_short("attempts", &["attempts", "backoff", "on", "methods", "max_body"])?;
        let attempts = fields.read("attempts", |text| match units::count(text)? {
            attempts @ ..=MAX_ATTEMPTS => Ok(attempts),
            _ => Err(format!("`{text}` is over the limit of {MAX_ATTEMPTS} attempts")),
        })?;
        let usual = || {
            vec![
                Failure::Error,
                Failure::Timeout,
                Failure::Status(Box::new((500..600).collect())),
                Failure::Grpc(grpc::UNAVAILABLE),
            ]
        };
        Ok(Retry {
            attempts: attempts.unwrap_or(3),
            backoff: fields.read("backoff", units::duration)?.unwrap_or(Duration::from_millis(25)),
            on: fields.with("on", |on| on.one_or_more(|failure| failure.read(Failure::read)))?.unwrap_or_else(usual),
            methods: fields
                .with("methods", |methods| methods.one_or_more(|method| method.read(read_method)))?
                .unwrap_or_default(),
            max_body: fields.read("max_body", units::size)?.unwrap_or(1 << 20),
        })
    }

    pub async fn call(&self, posted: &Posted, next: impl Next, head: Box<Parts>, body: Body) -> Answered {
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
                posted.meter.count("gave_up");
                return outcome;
            };
            outcome.into_iter().for_each(|failed| failed.into_body().discard_what_has_arrived());
            next.waiter().end_attempt();
            let queued = next.waiter().queued();
            timer::sleep_until(Instant::now() + backoff).await;
            drop(queued);
            posted.meter.count("retried");
            (body, backoff, attempts) = (again, (backoff * 2).min(MAX_BACKOFF.max(self.backoff)), attempts + 1);
        }
    }
}

impl Failure {
    fn read(text: &str) -> Result<Failure, String> {
        let word = text.trim().to_ascii_lowercase();
        match (word.as_str(), grpc::STATUSES.iter().position(|name| name.eq_ignore_ascii_case(&word))) {
            ("error" | "reset", _) => Ok(Failure::Error),
            ("timeout", _) => Ok(Failure::Timeout),
            (_, Some(status)) => Ok(Failure::Grpc(status as u8)),
            _ => match Statuses::range(text) {
                Ok(range) => Ok(Failure::Status(Box::new(range.collect()))),
                Err(_) => Err(format!(
                    "`{text}` is not `error`, `timeout`, a status such as `503` or `5xx`, or a gRPC status name"
                )),
            },
        }
    }

    fn describes(&self, outcome: &Answered) -> bool {
        match (self, outcome) {
            (_, Err(Break { blame: Blame::Caller, .. })) => false,
            (Failure::Timeout, outcome) => matches!(outcome, Err(Break { blame: Blame::Timeout(_), .. })),
            (Failure::Error, Err(Break { blame: Blame::Upstream(_), .. })) => true,
            (Failure::Error, Err(Break { blame: Blame::Rule(_), ending })) => !matches!(ending, Ending::Respond(_)),
            (Failure::Error, _) => false,
            (Failure::Status(statuses), _) => {
                status_of(outcome).is_some_and(|status| statuses.contains(status.as_u16()))
            }
            (Failure::Grpc(status), _) => grpc_status_of(outcome) == Some(*status),
        }
    }
}

impl fmt::Display for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "retry up to {} attempts, backoff {}, on", self.attempts, Time(self.backoff))?;
        self.on.iter().try_for_each(|failure| match failure {
            Failure::Error => f.write_str(" error"),
            Failure::Timeout => f.write_str(" timeout"),
            Failure::Status(statuses) => write!(f, " {statuses}"),
            Failure::Grpc(status) => write!(f, " {}", Code::Grpc(*status)),
        })?;
        self.methods.iter().try_for_each(|method| write!(f, ", {method} too"))?;
        write!(f, ", bodies up to {}", Size(self.max_body))
    }
}
