//! An HTTP message passing through a fault chain.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use crate::fault::{Abort, Body, FaultChain, Hold, Item, Source};
use crate::relay::{Exchange, Holder, Side};

pub struct Faulted {
    pub chain: FaultChain,
    message: Message,
    holder: Holder,
    side: Side,
    /// The fault chain may have a tunnel to serve after this message.
    may_upgrade: bool,
    attempt: u32,
}

struct Message {
    head_is_next: bool,
    body: Body,
}

impl Message {
    /// The end of such a message is implied, so it does not enter the fault chain and no fault can act on it.
    fn is_complete(&self) -> bool {
        !self.head_is_next && self.body.is_spent() && self.body.is_end()
    }
}

impl Source for Message {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        if std::mem::take(&mut self.head_is_next) {
            return Poll::Ready(Item::Head);
        }
        if self.is_complete() { Poll::Pending } else { self.body.poll_item(cx) }
    }

    fn is_spent(&self) -> bool {
        self.body.is_spent()
    }
}

impl Faulted {
    pub fn new(exchange: &Rc<Exchange>, side: Side, chain: FaultChain, body: Body, may_upgrade: bool) -> Box<Faulted> {
        let message = Message { head_is_next: true, body };
        Box::new(Faulted {
            chain,
            message,
            holder: Holder::new(exchange),
            side,
            may_upgrade,
            attempt: exchange.attempt(),
        })
    }

    /// Resolves when the head may move on.
    pub async fn pass_head(&mut self) -> Result<(), Abort> {
        match poll_fn(|cx| self.poll_item(cx)).await {
            Item::Aborted(abort) => Err(abort),
            _ => Ok(()),
        }
    }

    pub fn discard_what_has_arrived(&mut self) {
        self.message.body.discard_what_has_arrived();
    }
}

impl Source for Faulted {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let exchange = &self.holder.exchange;
        let polled = match self.chain.poll(cx, &mut self.message, &|firing| exchange.note_fired(firing)) {
            Poll::Pending if self.is_end() => Poll::Ready(Item::End),
            polled => polled,
        };
        if self.chain.take_corrupted() {
            exchange.note_corrupted();
        }
        let hold = if polled.is_pending() { self.chain.hold() } else { Hold::Free };
        self.holder.set(hold, cx.waker());
        if hold != Hold::Free {
            self.message.body.poll_held(cx);
        }
        polled
    }

    fn is_end(&self) -> bool {
        self.message.is_complete() && self.chain.is_empty()
    }

    fn is_spent(&self) -> bool {
        self.message.is_spent() && self.chain.is_empty()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.message.body.poll_held(cx);
    }
}

impl Drop for Faulted {
    fn drop(&mut self) {
        if !self.may_upgrade {
            self.chain.keep_only_workers();
        }
        if !self.chain.is_clear() && self.holder.exchange.attempt() == self.attempt {
            self.holder.exchange.chains.borrow_mut()[self.side as usize] = std::mem::take(&mut self.chain);
        }
    }
}
