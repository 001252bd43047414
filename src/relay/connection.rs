//! An accepted connection, as its protocol gets it.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::downstream::Downstream;
use super::trace::Event;
use crate::net::Socket;
use crate::net::{End, tls};

/// A FIN this soon after the caller's bytes is a half-close or a goodbye. A later one is a caller who stopped waiting.
pub const PROMPT_FIN: Duration = Duration::from_millis(20);
/// A caller who has probably left may only have half-closed, so its work goes on for this much longer.
pub const PARTING_TIME: Duration = Duration::from_secs(5);

/// Counted as open until it is dropped.
pub struct Connection {
    pub downstream: Rc<Downstream>,
    pub socket: Socket,
}

impl Connection {
    pub fn new(downstream: Rc<Downstream>, socket: Socket) -> Connection {
        downstream.destination.meter.connections.inc();
        downstream.trace(|| Event::Connected);
        Connection { downstream, socket }
    }

    /// Whether the caller's first bytes are `prefix`. `None` if it closes, or is told to, without a word.
    pub async fn begins_with(&self, prefix: &[u8]) -> Option<bool> {
        poll_fn(|cx| match self.socket.poll_starts_with(cx, prefix) {
            Poll::Pending if self.downstream.is_draining() => Poll::Ready(None),
            polled => polled.map(|agrees| self.socket.has_unread().then_some(agrees)),
        })
        .await
    }

    pub async fn accept_tls(&self, config: Arc<rustls::ServerConfig>) -> Result<(), End> {
        let Connection { downstream, socket } = self;
        // A probe that connects and closes has not failed at anything.
        self.begins_with(b"\x16").await.ok_or(End::Fin)?;
        socket.accept_tls(config).await.map_err(|error| {
            let (caller, advice) = match downstream.caller() {
                Some(caller) => (caller.name(), "; if it has a list of CAs of its own, add $TARPIT_CA to that"),
                None => (downstream.peer.to_string(), ""),
            };
            let error = tls::explain(&error);
            downstream.destination.report(
                "caller_tls",
                format_args!("the TLS handshake with the caller {caller} failed: {error}{advice}"),
            );
            End::Fin
        })
    }

    pub fn count_traffic(&self) {
        let ((read, written), meter) = (self.socket.take_traffic(), &self.downstream.destination.meter);
        for (bytes, counter) in [(read, &meter.request_bytes), (written, &meter.response_bytes)] {
            if bytes > 0 {
                counter.inc_by(bytes);
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.count_traffic();
        self.downstream.destination.meter.connections.dec();
    }
}
