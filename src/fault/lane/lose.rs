//! Throws bytes away.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use rand::RngExt;

use super::{Effect, Hold};
use crate::fault::{Ending, Firing, Item, Scope, Source};
use crate::net::Instant;
use crate::units::{Percent, Time};

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// Such a stream cannot go on, so it is closed when the rule is lifted, or after this long without bytes.
    Everything { close_after: Option<Duration> },
    /// Each read is lost by this chance, which is higher by `burst` just after a loss.
    Reads { share: f64, burst: f64 },
}

pub(super) struct Lose {
    loss: Loss,
    last_read: Instant,
    lost_last_read: bool,
}

impl Lose {
    pub fn new(loss: Loss) -> Lose {
        Lose { loss, last_read: Instant::now(), lost_last_read: false }
    }
}

impl Effect for Lose {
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
                Poll::Ready(firing.broken(Ending::Close(Scope::Connection)))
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

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Loss::Everything { close_after: None } => f.write_str("everything"),
            Loss::Everything { close_after: Some(time) } => {
                write!(f, "everything and close after {} of silence", Time(time))
            }
            Loss::Reads { share, burst: 0.0 } => write!(f, "{} of reads", Percent(share)),
            Loss::Reads { share, burst } => {
                write!(f, "{} of reads ({} more after a loss)", Percent(share), Percent(burst))
            }
        }
    }
}
