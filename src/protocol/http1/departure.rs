//! What a caller's FIN means while no fault holds its request: that it has left, or only that it has no more to say.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::net::timer::Alarm;
use crate::net::{Instant, Socket};
use crate::protocol::http::Upstreams;
use crate::relay::{Exchange, PARTING_TIME, PROMPT_FIN};

pub struct Departure {
    /// The FIN came with the request, so it is a half-close, or the request was sent without a wish for an answer.
    is_prompt: bool,
    /// Once the caller counts as gone: when its connection is dropped, unless more of the answer comes.
    deadline: Option<Instant>,
    alarm: Alarm,
}

impl Departure {
    /// `waited` is how long the caller has been waiting in silence.
    pub fn new(waited: Duration) -> Departure {
        Departure { is_prompt: waited <= PROMPT_FIN, deadline: None, alarm: Alarm::default() }
    }

    /// Resolves when nothing more is to be done for the caller. `is_read` says that its request has been read whole,
    /// and `has_written` that some of the answer went out just now.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        socket: &Socket,
        upstreams: &Upstreams,
        is_read: bool,
        has_written: bool,
    ) -> Poll<()> {
        let (exchange, is_closed) = (Exchange::only_one_of(&upstreams.downstream), socket.poll_closed(cx).is_ready());
        let delivered_on = upstreams.in_use.borrow().upgrade().filter(|wire| is_read && wire.is_flushed());
        let is_plain = exchange.as_ref().is_none_or(|exchange| !exchange.is_intervened.get());
        match (self.is_prompt, is_closed, delivered_on) {
            (true, false, _) => return Poll::Pending,
            (true, true, None) => {}
            // It has probably given up, so the upstream is told. If it does still read, it gets its answer all the same.
            (false, false, Some(upstream)) if is_plain && self.deadline.is_none() => {
                drop(upstream.socket.poll_shutdown(cx))
            }
            (false, false, _) if self.deadline.is_some() => {}
            _ => return Poll::Ready(()),
        }
        exchange.inspect(|exchange| exchange.conclude());
        self.deadline.take_if(|_| has_written);
        self.alarm.poll_until(cx, *self.deadline.get_or_insert_with(|| Instant::now() + PARTING_TIME))
    }
}
