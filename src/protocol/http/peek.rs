//! Looks at the start of a body, and leaves the body as it was.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::fault::{Body, Item, Source};
use crate::net::buffer::Charge;
use crate::net::{Instant, timer};

struct Peeked {
    read: VecDeque<Item>,
    rest: Body,
    _charge: Charge,
}

/// Reads until the body ends, has given `limit` bytes, or has been silent for `patience`. Also returns whether it ended.
pub async fn read_start(body: &mut Body, limit: usize, patience: Option<Duration>) -> (Vec<u8>, bool) {
    let (mut start, mut last, mut charge) = (Vec::new(), None, Charge::default());
    while start.len() < limit && last.is_none() && !body.is_end() {
        let next = poll_fn(|cx| body.poll_item(cx));
        let item = match patience {
            Some(patience) => timer::within(Instant::now() + patience, next).await,
            None => Some(next.await),
        };
        match item {
            Some(Item::Data(data)) => start.extend_from_slice(&data),
            Some(item) => last = Some(item),
            None => break,
        }
        charge.set(start.len());
    }
    let is_whole = last.as_ref().map_or(body.is_end(), |last| !matches!(last, Item::Aborted(_)));
    let read = (!start.is_empty()).then(|| Item::Data(start.clone().into())).into_iter().chain(last).collect();
    *body = Body::new(Peeked { read, rest: std::mem::take(body), _charge: charge });
    (start, is_whole)
}

impl Source for Peeked {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        self.read.pop_front().map_or_else(|| self.rest.poll_item(cx), Poll::Ready)
    }

    fn is_end(&self) -> bool {
        self.read.is_empty() && self.rest.is_end()
    }

    fn is_spent(&self) -> bool {
        self.read.is_empty() && self.rest.is_spent()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.rest.poll_held(cx);
    }
}
