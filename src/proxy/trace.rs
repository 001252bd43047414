//! What callers do, event by event, for an audit to read.

use std::net::SocketAddr;

use http::Method;

use crate::metrics::Outcome;
use crate::net::Instant;

/// Bounded: events that do not fit are dropped.
pub type Tap = tokio::sync::mpsc::Sender<Trace>;

pub struct Trace {
    /// The port on which the proxy listens.
    pub proxy: u16,
    /// Stands for the connection.
    pub peer: SocketAddr,
    pub at: Instant,
    pub event: Event,
}

pub enum Event {
    Connected,
    /// By a TCP caller.
    Sent {
        bytes: u64,
        begins_tls: bool,
    },
    /// From a TCP upstream. None at all is its end.
    Received {
        bytes: u64,
    },
    /// An exchange has.
    Ended {
        began: Instant,
        outcome: Outcome,
        is_grpc: bool,
        traced: Traced,
    },
    /// The caller has closed or reset the connection.
    Left,
}

impl Event {
    pub fn outcome(&self) -> Option<Outcome> {
        if let Event::Ended { outcome, .. } = self { Some(*outcome) } else { None }
    }
}

#[derive(Default)]
pub struct Traced {
    /// `None` on TCP, and at `accept`.
    pub method: Option<Method>,
    /// Without the query, which may hold secrets.
    pub path: Option<String>,
    /// When a fault stopped the exchange.
    pub stopped: Option<Instant>,
    /// Bytes of the answer's body.
    pub body: u64,
}
