//! Bodies on their way from an HTTP/2 stream and to one.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use http::header::CONTENT_LENGTH;

use super::shared::Shared;
use super::window::Window;
use crate::fault::{Abort, Body, Item, Layer, Source};
use crate::net::buffer::Charge;
use crate::protocol::http::translate::strip_connection_headers;

/// `explain` says what a failure of the stream means.
pub fn receive(
    stream: RecvStream,
    headers: &HeaderMap,
    (shared, window): (&Rc<Shared>, Window),
    explain: impl Fn(h2::Error) -> Abort + 'static,
) -> Body {
    if stream.is_end_stream() {
        return Body::default();
    }
    let undelivered = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let (parked, charge, shared) = (BytesMut::new(), Charge::default(), shared.clone());

    Body::new(Received { stream, shared, undelivered, parked, charge, window, failure: None, explain })
}

struct Received<E> {
    stream: RecvStream,
    shared: Rc<Shared>,
    /// Of the declared length.
    undelivered: Option<u64>,
    /// Taken from the stream while held, so that it counts against `--max-buffer`. The sender may not send more for it.
    parked: BytesMut,
    charge: Charge,
    window: Window,
    failure: Option<Box<h2::Error>>,
    explain: E,
}

impl<E> Received<E> {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Item, h2::Error>> {
        let mut data = std::mem::take(&mut self.parked).freeze();
        self.charge.set(0);
        let was_held = !data.is_empty();
        while data.is_empty() {
            if let Some(failure) = self.failure.take() {
                return Poll::Ready(Err(*failure));
            }
            match ready!(self.stream.poll_data(cx)?) {
                Some(arrived) => data = arrived,
                None => {
                    return self
                        .stream
                        .poll_trailers(cx)
                        .map_ok(|trailers| trailers.map(Box::new).map_or(Item::End, Item::Trailers));
                }
            }
        }
        // Fails only on a closed stream, which needs no window.
        let _ = self.stream.flow_control().release_capacity(data.len());
        self.undelivered = self.undelivered.map(|left| left.saturating_sub(data.len() as u64));
        if !self.stream.is_end_stream()
            && let Some(more) = self.window.pass(data.len(), was_held, self.undelivered)
        {
            self.shared.grant(self.stream.stream_id().as_u32(), more);
        }
        Poll::Ready(Ok(Item::Data(data)))
    }
}

impl<E: Fn(h2::Error) -> Abort> Source for Received<E> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        self.poll_next(cx).map(|next| next.unwrap_or_else(|error| Item::Aborted((self.explain)(error))))
    }

    fn is_end(&self) -> bool {
        self.parked.is_empty() && self.failure.is_none() && self.stream.is_end_stream()
    }

    fn is_spent(&self) -> bool {
        self.undelivered == Some(0)
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        while self.failure.is_none() {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) => self.parked.extend_from_slice(&data),
                Poll::Ready(Some(Err(failure))) => self.failure = Some(Box::new(failure)),
                _ => break,
            }
            self.charge.set(self.parked.len());
        }
    }
}

/// Has an upload read to its end even if nobody wants it. A reset is allowed there, but makes some callers drop the
/// answer that they have been given.
pub struct Drain;

impl Layer for Drain {
    fn unwanted(&mut self, mut rest: Body) {
        if !rest.is_end() && tokio::runtime::Handle::try_current().is_ok() {
            tokio::task::spawn_local(async move { while !poll_fn(|cx| rest.poll_item(cx)).await.is_last() {} });
        }
    }
}

/// Sends `source` until it ends or the peer loses interest. Returns a break once all before it is in the socket.
pub async fn send(source: &mut impl Source, stream: &mut SendStream<Bytes>, shared: &Shared) -> Option<Abort> {
    loop {
        let next = poll_fn(|cx| match source.poll_item(cx) {
            Poll::Pending => stream.poll_reset(cx).map(|_| None),
            item => item.map(Some),
        });
        let mut data = match next.await? {
            Item::Data(data) => data,
            Item::Head | Item::End => return stream.send_data(Bytes::new(), true).ok().and(None),
            Item::Trailers(mut trailers) => {
                strip_connection_headers(&mut trailers);
                return stream.send_trailers(*trailers).ok().and(None);
            }
            Item::Aborted(abort) => {
                shared.flushed().await;
                return Some(abort);
            }
        };
        // Only what the windows allow is handed over, so that every queued frame can be written at once.
        while !data.is_empty() {
            stream.reserve_capacity(data.len());
            let room = poll_fn(|cx| poll_room(stream, source, cx)).await?;
            let piece = data.split_to(room.min(data.len()));
            let is_last = data.is_empty() && source.is_end();
            stream.send_data(piece, is_last).ok().filter(|()| !is_last)?;
        }
    }
}

fn poll_room(stream: &mut SendStream<Bytes>, source: &mut impl Source, cx: &mut Context<'_>) -> Poll<Option<usize>> {
    loop {
        if let room @ 1.. = stream.capacity() {
            return Poll::Ready(Some(room));
        }
        match stream.poll_capacity(cx) {
            Poll::Ready(Some(Ok(_))) => {}
            Poll::Ready(_) => return Poll::Ready(None),
            Poll::Pending => {
                source.poll_held(cx);
                return Poll::Pending;
            }
        }
    }
}
