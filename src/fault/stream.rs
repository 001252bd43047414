//! What flows through a fault chain, and the ways in which it can be cut short.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::HeaderMap;

use crate::spec::Ending;

#[derive(Clone, Debug)]
pub enum Item {
    /// A marker for an HTTP head or a new connection, which is held until the marker has passed the chain.
    Head,
    /// Never empty.
    Data(Bytes),
    /// `Trailers`, `End` and `Aborted` each end the stream.
    Trailers(Box<HeaderMap>),
    End,
    Aborted(Abort),
}

impl Item {
    pub fn size(&self) -> usize {
        if let Item::Data(data) = self { data.len() } else { 0 }
    }

    pub fn is_last(&self) -> bool {
        !matches!(self, Item::Head | Item::Data(_))
    }
}

/// One direction of an exchange or connection.
pub trait Source {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item>;

    /// Whether the next item is known to be a plain [`Item::End`].
    fn is_end(&self) -> bool {
        false
    }

    /// Whether the declared length has been sent, which leaves a fault nothing to withhold.
    fn is_spent(&self) -> bool {
        false
    }

    /// Called in place of [`Source::poll_item`] while the reader is held up.
    fn poll_held(&mut self, _cx: &mut Context<'_>) {}
}

/// An HTTP body. Faults and guards wrap it.
#[derive(Default)]
pub struct Body(Option<Box<dyn Source>>);

impl Body {
    pub fn new(source: impl Source + 'static) -> Body {
        Body::boxed(Box::new(source))
    }

    pub fn boxed(source: Box<dyn Source>) -> Body {
        Body(Some(source))
    }

    pub fn through(self, layer: impl Layer + 'static) -> Body {
        Body::new(Layered { body: self, layer })
    }

    /// Drains what is buffered. That is usually all of a small response, so its upstream connection can be reused.
    pub fn discard_what_has_arrived(&mut self) {
        let mut cx = Context::from_waker(Waker::noop());
        while !self.is_end() && matches!(self.poll_item(&mut cx), Poll::Ready(Item::Data(_))) {}
    }

    pub fn full(bytes: Bytes) -> Body {
        if bytes.is_empty() { Body::default() } else { Body::new(Some(bytes)) }
    }
}

impl Source for Body {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        self.0.as_mut().map_or(Poll::Ready(Item::End), |source| source.poll_item(cx))
    }

    fn is_end(&self) -> bool {
        self.0.as_ref().is_none_or(|source| source.is_end())
    }

    fn is_spent(&self) -> bool {
        self.0.as_ref().is_none_or(|source| source.is_spent())
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.0.iter_mut().for_each(|source| source.poll_held(cx));
    }
}

/// Watches a body pass, and may cut it short. It holds nothing back.
pub trait Layer {
    fn poll_item(&mut self, cx: &mut Context<'_>, body: &mut Body) -> Poll<Item> {
        body.poll_item(cx)
    }

    /// Gets what is left of the body when its reader lets go.
    fn unwanted(&mut self, _rest: Body) {}
}

impl<L: Layer> Drop for Layered<L> {
    fn drop(&mut self) {
        self.layer.unwanted(std::mem::take(&mut self.body));
    }
}

struct Layered<L: Layer> {
    body: Body,
    layer: L,
}

impl<L: Layer> Source for Layered<L> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        self.layer.poll_item(cx, &mut self.body)
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn is_spent(&self) -> bool {
        self.body.is_spent()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.body.poll_held(cx);
    }
}

impl Source for Rc<RefCell<Body>> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        self.borrow_mut().poll_item(cx)
    }

    fn is_end(&self) -> bool {
        self.borrow().is_end()
    }

    fn is_spent(&self) -> bool {
        self.borrow().is_spent()
    }
}

impl Source for Option<Bytes> {
    fn poll_item(&mut self, _: &mut Context<'_>) -> Poll<Item> {
        Poll::Ready(self.take().map_or(Item::End, Item::Data))
    }

    fn is_end(&self) -> bool {
        self.is_none()
    }

    fn is_spent(&self) -> bool {
        self.is_none()
    }
}

/// A one-item source. It registers no waker, so whoever fills it must poll again.
impl Source for Option<Item> {
    fn poll_item(&mut self, _: &mut Context<'_>) -> Poll<Item> {
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

/// An exchange cut short: how, and by whom.
#[derive(Clone, Debug)]
pub struct Abort {
    pub ending: Ending,
    pub blame: Blame,
}

#[derive(Clone, Debug)]
pub enum Blame {
    Rule(Arc<str>),
    /// A timeout guard.
    Timeout(Arc<str>),
    /// Any other guard.
    Guard(Arc<str>),
    /// Holds the cause, which is one of a fixed set.
    Upstream(&'static str),
    Caller,
}
