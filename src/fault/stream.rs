//! What flows through a lane, and the ways in which it can be cut short.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::Reason;
use http::HeaderMap;

use super::{Point, Protocol, Reply, Stage, refuse_on_tcp};
use crate::net::End;
use crate::syntax::{Fields, Mistake};

#[derive(Debug)]
pub enum Item {
    /// Stands for an HTTP head, or for a new connection: what it stands for moves on when this has passed.
    Head,
    /// Never empty.
    Data(Bytes),
    /// The last item, like the two below.
    Trailers(Box<HeaderMap>),
    End,
    Broken(Break),
}

impl Item {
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

    /// Whether the receiver can tell as much from a declared length, which leaves a fault nothing to withhold.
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

/// A mailbox. Whoever fills it polls again.
impl Source for Option<Item> {
    fn poll_item(&mut self, _: &mut Context<'_>) -> Poll<Item> {
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

/// An exchange cut short: how, and by whom.
#[derive(Clone, Debug)]
pub struct Break {
    pub ending: Ending,
    pub blame: Blame,
}

#[derive(Clone, Debug)]
pub enum Blame {
    Rule(Arc<str>),
    /// With the cause, from a fixed set.
    Upstream(&'static str),
    Caller,
}

#[derive(Clone, Debug)]
pub enum Ending {
    Reset {
        scope: Scope,
        code: Option<Reason>,
    },
    Close(Scope),
    Respond(Arc<Reply>),
    /// Bytes that are not HTTP, then FIN.
    Garbage,
}

/// What is hit on HTTP/2. Elsewhere, a stream is its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Stream,
    Connection,
}

impl Ending {
    /// Passes on the way in which a peer's connection ended.
    pub fn like(end: End, scope: Scope) -> Ending {
        match end {
            End::Fin => Ending::Close(scope),
            End::Reset => Ending::Reset { scope, code: None },
        }
    }

    /// How a connection that carries nothing else ends.
    pub fn end(&self) -> End {
        if matches!(self, Ending::Reset { .. }) { End::Reset } else { End::Fin }
    }
}

impl Scope {
    pub(super) fn read(fields: &Fields, point: Point, protocol: Protocol) -> Result<Scope, Mistake> {
        refuse_on_tcp(fields, &["scope", "code"], protocol)?;
        if point.stage == Stage::Accept {
            fields.forbid(
                &["scope", "code"],
                "needs an HTTP/2 stream, and there is none at `accept`: use `at: request`",
            )?;
        }
        let scopes = [("stream", Scope::Stream), ("connection", Scope::Connection)];
        Ok(fields.with("scope", |scope| scope.choice(&scopes))?.unwrap_or(Scope::Stream))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Scope::Connection { " the connection" } else { "" })
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ending::Reset { scope, code: None } => scope.fmt(f),
            Ending::Reset { scope, code: Some(code) } => write!(f, "{scope} with {code:?}"),
            Ending::Close(_) => Ok(()),
            Ending::Respond(reply) => reply.fmt(f),
            Ending::Garbage => f.write_str(" framing"),
        }
    }
}
