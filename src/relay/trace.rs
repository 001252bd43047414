//! What callers do, event by event, for an audit to read.

use std::net::SocketAddr;

use crate::metrics::{Outcome, Record};
use crate::net::Instant;

/// Bounded: events that do not fit are dropped.
pub type Tap = tokio::sync::mpsc::Sender<Trace>;

pub struct Trace {
    /// The port on which the proxy listens.
    pub port: u16,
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
    /// An exchange has ended.
    Ended(Record),
    /// The caller has closed or reset the connection.
    Left,
}

impl Event {
    pub fn outcome(&self) -> Option<Outcome> {
        if let Event::Ended(record) = self { Some(record.outcome) } else { None }
    }
}
