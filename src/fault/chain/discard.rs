//! Throws bytes away.

use std::task::{Context, Poll};

use rand::RngExt;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};
use crate::net::Instant;
use crate::spec::{Ending, Loss, Scope};

pub(super) struct Discard {
    loss: Loss,
    last_read: Instant,
    lost_last_read: bool,
}

impl Discard {
    pub fn new(loss: Loss) -> Discard {
        Discard { loss, last_read: Instant::now(), lost_last_read: false }
    }
}

impl Effect for Discard {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item> {
        while let Poll::Ready(item) = input.poll_item(cx) {
            self.lost_last_read = match self.loss {
                _ if item.is_last() => false,
                Loss::Everything { .. } => true,
                Loss::Reads { share, burst } => {
                    firing.rng.random::<f64>() < share + if self.lost_last_read { burst } else { 0.0 }
                }
            };
            if !self.lost_last_read {
                return Poll::Ready(item);
            }
            (self.last_read, firing.has_corrupted) = (Instant::now(), true);
        }
        match self.loss {
            Loss::Everything { close_after }
                if firing.is_over() || close_after.is_some_and(|time| firing.is_due(self.last_read + time)) =>
            {
                Poll::Ready(firing.abort(Ending::Close(Scope::Connection)))
            }
            _ => Poll::Pending,
        }
    }

    fn is_busy(&self, _: &Firing) -> bool {
        matches!(self.loss, Loss::Everything { .. })
    }

    fn hold(&self) -> Hold {
        if self.lost_last_read { Hold::Slowed } else { Hold::Free }
    }

    fn retire(&mut self) -> bool {
        self.loss = Loss::Reads { share: 0.0, burst: 0.0 };
        false
    }
}
