//! An accepted connection, as its protocol gets it.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use super::downstream::Downstream;
use super::trace::Event;
use crate::net::Socket;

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
