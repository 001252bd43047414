//! The record of one exchange: open while it is in flight, and counted at most once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::evidence::{Call, STUCK_AFTER};
use super::route::{RouteMeter, Wait};
use crate::grpc;
use crate::net::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Forwarded,
    Injected,
    Guarded,
    UpstreamError,
    Abandoned,
}

/// What a caller is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Injected,
    Queued,
    Upstream,
}

/// The status that the caller was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Code {
    None,
    Http(u16),
    Grpc(u8),
}

impl Outcome {
    pub const ALL: [Outcome; 5] =
        [Outcome::Forwarded, Outcome::Injected, Outcome::Guarded, Outcome::UpstreamError, Outcome::Abandoned];

    pub fn label(self) -> &'static str {
        ["forwarded", "injected", "guarded", "upstream_error", "abandoned"][self as usize]
    }

    /// Whether the caller got what it came for: from the upstream, or from a spool in its place.
    pub fn has_served(self, code: Code) -> bool {
        matches!(
            (self, code),
            (Outcome::Forwarded, Code::None | Code::Http(..400) | Code::Grpc(0))
                | (Outcome::Guarded, Code::Http(..400))
        )
    }
}

impl Cause {
    pub const ALL: [Cause; 3] = [Cause::Injected, Cause::Queued, Cause::Upstream];

    pub fn label(self) -> &'static str {
        ["injected", "queued", "upstream"][self as usize]
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Code::None => f.write_str("none"),
            Code::Http(status) => status.fmt(f),
            Code::Grpc(status) => f.write_str(grpc::STATUSES.get(usize::from(*status)).unwrap_or(&"UNKNOWN")),
        }
    }
}

/// What only an exchange knows about itself.
#[derive(Clone, Copy, Default)]
pub struct History {
    /// A fault has stopped its latest attempt, so that giving up on that loses nothing.
    pub was_stopped: bool,
    /// A timeout guard has given up on its latest attempt.
    pub timed_out: bool,
}

/// What it means that the upstream has not answered yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Silence {
    /// The caller is waiting.
    Waiting,
    /// Perhaps the caller's bytes need no reply. The time counts as a wait only once a reply has come.
    Unclear,
    /// The exchange is long-lived on purpose.
    Streaming,
}

/// Dropped without [`Record::finish`], it leaves only the time that it waited.
pub struct Record {
    route: Arc<RouteMeter>,
    worker: usize,
    /// Its place among those in flight.
    slot: Option<usize>,
    silence: Silence,
    started: Instant,
    cause: Cause,
    cause_since: Instant,
    /// Time spent on the upstream before `cause_since`.
    upstream: Duration,
    reached_upstream: bool,
    was_held: bool,
    was_attempted: bool,
    /// Among its proxy's calls. One that is long-lived on purpose has none.
    number: u64,
}

impl Record {
    pub fn open(route: Arc<RouteMeter>, worker: usize, silence: Silence, now: Instant) -> Record {
        let mut record = Record {
            route,
            worker,
            slot: None,
            silence,
            started: now,
            cause: Cause::Upstream,
            cause_since: now,
            upstream: Duration::ZERO,
            reached_upstream: false,
            was_held: false,
            was_attempted: false,
            number: 0,
        };
        record.enter(now);
        record
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    /// The caller has been waiting since before the exchange could be read.
    pub fn backdate(&mut self, started: Instant) {
        self.started = started;
        self.slot.inspect(|&slot| self.route.backdate(self.worker, slot, started));
    }

    pub fn begin_attempt(&mut self) {
        if std::mem::replace(&mut self.was_attempted, true) && self.silence != Silence::Streaming {
            self.route.count_retry(self.worker, self.number);
        }
    }

    pub fn reach_upstream(&mut self) {
        self.reached_upstream = true;
    }

    /// Takes it out of those in flight, until a fault holds it or it ends.
    pub fn suspend(&mut self) {
        self.leave(None, Instant::now);
    }

    pub fn wait_on(&mut self, cause: Cause) {
        if cause != self.cause {
            let now = Instant::now();
            let slot = self.enter(now);
            self.was_held |= cause == Cause::Injected;
            (self.upstream, self.cause, self.cause_since) = (self.upstream_until(now), cause, now);
            self.route.change_cause(self.worker, slot, self.stuck_on(), now);
        }
    }

    pub fn finish(mut self, outcome: Outcome, code: Code, history: History) {
        let now = Instant::now();
        let (wait, upstream) = (now - self.started, self.upstream_until(now));
        self.route.request_duration.observe(wait.as_secs_f64());
        if self.reached_upstream {
            self.route.upstream_duration.observe(upstream.as_secs_f64());
        }
        if outcome == Outcome::Abandoned {
            self.route.gave_up.observe(wait.as_secs_f64());
        }
        let is_stuck = self.was_held && wait.saturating_sub(upstream) > STUCK_AFTER;
        let call = Call {
            number: self.number,
            wait,
            uncounted: if self.silence == Silence::Unclear { upstream } else { Duration::ZERO },
            is_good: outcome == Outcome::Forwarded && outcome.has_served(code) && !is_stuck && !history.was_stopped,
            is_faulted: self.was_held || outcome == Outcome::Injected,
            is_stuck,
            gave_up: outcome == Outcome::Abandoned,
            timed_out: outcome == Outcome::Guarded && history.timed_out,
            was_with_upstream: self.reached_upstream && !history.was_stopped,
        };
        let call = if self.silence == Silence::Streaming { Call::default() } else { call };
        self.enter(now);
        self.leave(Some((outcome, code, &call)), || now);
    }

    fn upstream_until(&self, now: Instant) -> Duration {
        self.upstream + if self.cause == Cause::Upstream { now - self.cause_since } else { Duration::ZERO }
    }

    fn stuck_on(&self) -> Option<Cause> {
        Some(self.cause).filter(|cause| self.silence == Silence::Waiting || *cause != Cause::Upstream)
    }

    /// Returns its place among those in flight, which it takes if it has none.
    fn enter(&mut self, now: Instant) -> usize {
        if let Some(slot) = self.slot {
            return slot;
        }
        if self.silence != Silence::Streaming {
            self.number = self.route.flow.arrive(now);
        }
        let wait = Wait { number: self.number, started: self.started, cause: self.stuck_on(), counted_until: now };
        *self.slot.insert(self.route.enter(self.worker, wait))
    }

    fn leave(&mut self, result: Option<(Outcome, Code, &Call)>, now: impl FnOnce() -> Instant) {
        let Some(slot) = self.slot.take() else { return };
        let now = now();
        self.route.leave(self.worker, slot, result, now);
        if self.silence != Silence::Streaming {
            self.route.flow.leave(now, result.is_some_and(|(.., call)| call.is_troubled()));
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.leave(None, Instant::now);
    }
}
