//! One whole message passing through a fault chain.

use std::future::poll_fn;
use std::rc::Rc;

use bytes::Bytes;

use crate::fault::{Abort, FaultChain, Item};
use crate::relay::{Exchange, Holder};

/// Resolves with the message once it may go on, or with `None` if it was discarded.
pub async fn pass(mut chain: FaultChain, message: Bytes, exchange: &Rc<Exchange>) -> Result<Option<Bytes>, Abort> {
    if chain.is_clear() {
        return Ok(Some(message));
    }
    // An item is never empty, and a datagram may be, so a marker passes in its place.
    let (mut holder, mut inbox, mut end) =
        (Holder::new(exchange), Some(Item::Data(Bytes::from_static(b"."))), Some(Item::End));
    let passed = poll_fn(|cx| {
        loop {
            let polled = chain.poll(cx, &mut inbox, &|firing| exchange.note_fired(firing));
            if polled.is_ready() || inbox.is_some() || end.is_none() {
                holder.set(chain.hold(), cx.waker());
                return polled;
            }
            inbox = end.take();
        }
    });
    match passed.await {
        Item::Data(_) => Ok(Some(message)),
        Item::Aborted(abort) => Err(abort),
        _ => Ok(None),
    }
}
