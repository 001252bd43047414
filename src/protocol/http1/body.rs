//! Bodies on their way from hyper and to it.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::TRAILER;
use http::{HeaderMap, HeaderValue};
use hyper::body::{Body as _, Frame, Incoming};

use super::wire::Wire;
use crate::fault::{Item, Source};

/// hyper would otherwise collect 256 KiB before it finds that the peer has stopped reading.
const MAX_COLLECTED: usize = 8 << 10;

pub fn poll_incoming(body: &mut Incoming, cx: &mut Context<'_>) -> Poll<hyper::Result<Item>> {
    loop {
        let Some(frame) = ready!(Pin::new(&mut *body).poll_frame(cx)?) else { return Poll::Ready(Ok(Item::End)) };
        match frame.into_data().map_err(Frame::into_trailers) {
            Ok(data) if !data.is_empty() => return Poll::Ready(Ok(Item::Data(data))),
            Err(Ok(trailers)) => return Poll::Ready(Ok(Item::Trailers(Box::new(trailers)))),
            _ => {}
        }
    }
}

/// hyper takes the framing from the head, so this gives no size.
pub struct Outgoing<S> {
    pub source: S,
    wire: Rc<Wire>,
    /// For a chunked message: its `Trailer` headers, which have the only spelling of the names that hyper keeps.
    chunked: Option<Vec<HeaderValue>>,
    /// Waits for what came before it to be flushed, since an error or trailers would overtake that.
    last: Option<Item>,
    /// Bytes that hyper has been given since it was last made to write.
    collected: usize,
    /// hyper drops the `Content-Length` of a 304 unless it is offered a body, which it then ignores.
    pub feigns_body: bool,
}

impl<S> Outgoing<S> {
    pub fn new(source: S, wire: &Rc<Wire>, headers: &HeaderMap, is_chunked: bool) -> Self {
        let chunked = is_chunked.then(|| headers.get_all(TRAILER).iter().cloned().collect());
        Outgoing { source, wire: wire.clone(), chunked, last: None, collected: 0, feigns_body: false }
    }
}

impl<S: Source + Unpin> hyper::body::Body for Outgoing<S> {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.collected >= MAX_COLLECTED || self.wire.socket.is_write_blocked() {
            ready!(self.wire.poll_flushed());
            self.collected = 0;
        }
        if self.last.is_none() {
            match ready!(self.source.poll_item(cx)) {
                Item::Data(data) => {
                    self.collected += data.len();
                    self.wire.expect_flush();
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                Item::Head | Item::End => return Poll::Ready(None),
                last => self.last = Some(last),
            }
            self.wire.expect_flush();
        }
        ready!(self.wire.poll_flushed());
        match (self.last.take(), &self.chunked) {
            (Some(Item::Aborted(abort)), _) => {
                self.wire.abort.set(Some(Box::new(abort)));
                return Poll::Ready(Some(Err("the message was cut short")));
            }
            // hyper would drop those that were not declared, and all of them unless the caller sent `TE: trailers`.
            (Some(Item::Trailers(trailers)), Some(declared)) => {
                self.wire.replace(b"0\r\n\r\n", &encode("0", &trailers, declared))
            }
            _ => {}
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        !self.feigns_body && self.last.is_none() && self.source.is_end()
    }
}

/// A first line and a block of fields, with names spelled as in `spellings` where they are listed there.
pub fn encode(first_line: &str, fields: &HeaderMap, spellings: &[HeaderValue]) -> Vec<u8> {
    let spellings =
        || spellings.iter().flat_map(|list| list.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    let mut bytes = format!("{first_line}\r\n").into_bytes();
    for (name, value) in fields {
        let name = spellings().find(|spelling| spelling.eq_ignore_ascii_case(name.as_ref())).unwrap_or(name.as_ref());
        bytes.extend([name, b": ", value.as_bytes(), b"\r\n"].concat());
    }
    bytes.extend(b"\r\n");
    bytes
}
