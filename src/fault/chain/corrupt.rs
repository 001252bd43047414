//! Inverts the first byte, so that even a short body is hit, and a random share of the rest.

use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use rand::RngExt;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};

pub(super) struct Corrupt {
    share: f64,
    /// Bytes to pass before the next flip. It carries over, so that a seed's flips do not depend on how reads fall.
    spared: usize,
}

impl Corrupt {
    pub fn new(share: f64) -> Corrupt {
        Corrupt { share, spared: 0 }
    }
}

impl Effect for Corrupt {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item> {
        let mut data = match ready!(input.poll_item(cx)) {
            Item::Data(data) => BytesMut::from(data),
            other => return Poll::Ready(other),
        };
        while let Some(byte) = data.get_mut(self.spared) {
            (*byte, firing.has_corrupted) = (!*byte, true);
            // The gaps between independent hits are geometric.
            let gap = (-firing.rng.random::<f64>()).ln_1p() / (-self.share).ln_1p();
            self.spared = (self.spared + 1).saturating_add(gap as usize);
        }
        self.spared -= data.len();
        Poll::Ready(Item::Data(data.freeze()))
    }

    fn is_busy(&self, _: &Firing) -> bool {
        false
    }

    fn hold(&self) -> Hold {
        Hold::Free
    }
}
