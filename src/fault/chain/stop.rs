//! Lets nothing pass: until the rule is lifted, or until it is time to end the exchange.

use bytes::Bytes;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};
use crate::net::Instant;
use crate::spec::Framing;
use crate::spec::{Ending, Scope};

pub(super) enum Stop {
    Hang(Hold),
    End(Instant, Ending),
    /// These bytes go out at that time, and then the stream ends.
    LastWords(Instant, Bytes, Framing),
    /// They have gone out.
    Closing(Framing),
    /// Once ended, an exchange stays so even if the rule is lifted.
    Ended,
}

impl Stop {
    pub fn last_words(after: Duration, words: Bytes, framing: Framing) -> Stop {
        Stop::LastWords(Instant::now() + after, words, framing)
    }

    pub fn end(after: Duration, ending: Ending) -> Stop {
        Stop::End(Instant::now() + after, ending)
    }
}

impl Effect for Stop {
    fn poll(&mut self, _: &mut Context<'_>, firing: &mut Firing, _: &mut dyn Source) -> Poll<Item> {
        match self {
            Stop::End(at, ending) if firing.is_due(*at) => {
                let abort = firing.abort(ending.clone());
                *self = Stop::Ended;
                Poll::Ready(abort)
            }
            Stop::LastWords(at, words, framing) if firing.is_due(*at) => {
                let words = Item::Data(std::mem::take(words));
                (*self, firing.has_corrupted) = (Stop::Closing(*framing), true);
                Poll::Ready(words)
            }
            Stop::Closing(framing) => {
                let last = if *framing == Framing::WebSocket {
                    firing.abort(Ending::Close(Scope::Connection))
                } else {
                    Item::End
                };
                *self = Stop::Ended;
                Poll::Ready(last)
            }
            _ => Poll::Pending,
        }
    }

    fn is_busy(&self, firing: &Firing) -> bool {
        !firing.is_over() || matches!(self, Stop::Closing(_) | Stop::Ended)
    }

    fn hold(&self) -> Hold {
        match self {
            Stop::Hang(hold) => *hold,
            Stop::End(..) | Stop::LastWords(..) => Hold::Stopped(Scope::Stream),
            Stop::Closing(_) | Stop::Ended => Hold::Free,
        }
    }
}
