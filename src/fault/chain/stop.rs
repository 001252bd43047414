//! Lets nothing pass: until the rule is lifted, or until it is time to end the exchange.

use std::task::{Context, Poll};
use std::time::Duration;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};
use crate::net::Instant;
use crate::spec::{Ending, Scope};

pub(super) enum Stop {
    Hang(Hold),
    End(Instant, Ending),
    /// Once ended, an exchange stays so even if the rule is lifted.
    Ended,
}

impl Stop {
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
            _ => Poll::Pending,
        }
    }

    fn is_busy(&self, firing: &Firing) -> bool {
        !firing.is_over() || matches!(self, Stop::Ended)
    }

    fn hold(&self) -> Hold {
        match self {
            Stop::Hang(hold) => *hold,
            Stop::End(..) => Hold::Stopped(Scope::Stream),
            Stop::Ended => Hold::Free,
        }
    }
}
