//! The record of one exchange. The metrics, the findings, the log and the audit are all fed from it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::Method;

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
    /// A database or a name server has done what it was asked.
    Ok,
    SqlState([u8; 5]),
    Mysql(u16),
    /// An error of Redis or DNS.
    Named(&'static str),
}

impl Code {
    pub fn sql_state(bytes: &[u8]) -> Option<Code> {
        let is_state = bytes.iter().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
        bytes.try_into().ok().filter(|_| is_state).map(Code::SqlState)
    }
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
            (Outcome::Forwarded, Code::None | Code::Http(..400) | Code::Grpc(0) | Code::Ok | Code::Named("NXDOMAIN"))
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
            Code::Http(status) | Code::Mysql(status) => status.fmt(f),
            Code::Ok => f.write_str("ok"),
            Code::SqlState(state) => state.escape_ascii().fmt(f),
            Code::Named(name) => f.write_str(name),
            Code::Grpc(status) => f.write_str(grpc::STATUSES.get(usize::from(*status)).unwrap_or(&"UNKNOWN")),
        }
    }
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

#[derive(Clone)]
pub struct Record {
    /// The exchange's sequence number at its destination, or 0 if it is streaming.
    pub id: u64,
    pub caller: SocketAddr,
    /// Kept only if the log or an audit reads records.
    pub details: Option<Box<Details>>,
    pub is_grpc: bool,
    pub silence: Silence,
    pub began: Instant,
    pub duration: Duration,
    /// The part of `duration` in which no fault or guard held it.
    pub upstream_time: Duration,
    pub reached_upstream: bool,
    pub was_held: bool,
    /// When a fault stopped the latest attempt. Giving up on a stopped attempt is not a wrong abort.
    pub stopped_at: Option<Instant>,
    /// A timeout guard has given up on its latest attempt.
    pub timed_out: bool,
    pub outcome: Outcome,
    pub code: Code,
}

#[derive(Clone, Default)]
pub struct Details {
    pub destination: String,
    pub route: String,
    /// The method and the path, without the query, which may hold secrets. `None` on TCP, and at `accept`.
    pub request: Option<(Method, String)>,
    /// A statement without its literals, a Redis command without its arguments, or a DNS question.
    pub command: Option<String>,
    /// The rules that fired.
    pub rules: Vec<Arc<str>>,
    /// The size of the response's body.
    pub response_bytes: u64,
}

impl Record {
    pub fn new(caller: SocketAddr, silence: Silence, began: Instant) -> Record {
        Record {
            id: 0,
            caller,
            details: None,
            is_grpc: false,
            silence,
            began,
            duration: Duration::ZERO,
            upstream_time: Duration::ZERO,
            reached_upstream: false,
            was_held: false,
            stopped_at: None,
            timed_out: false,
            outcome: Outcome::Abandoned,
            code: Code::None,
        }
    }

    pub fn request(&self) -> Option<&(Method, String)> {
        self.details.as_ref()?.request.as_ref()
    }

    pub fn log(&self) {
        let Some(Details { destination, route, request, command, rules, .. }) = self.details.as_deref() else { return };
        tracing::info!(
            target: "tarpit::exchange",
            proxy = destination,
            client = %self.caller,
            route,
            method = request.as_ref().map(|(method, _)| method.as_str()),
            path = request.as_ref().map(|(_, path)| path),
            command,
            outcome = self.outcome.label(),
            code = %self.code,
            ms = self.duration.as_micros() as f64 / 1e3,
            rules = rules.join(","),
            "exchange"
        );
    }
}
