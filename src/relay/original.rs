//! Where an intercepted connection was going, and who opened it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::upstream::Upstream;
use crate::net::{Caller, DialError, Socket};

pub type Dial = Pin<Box<dyn Future<Output = Result<Socket, DialError>>>>;

pub struct Original {
    pub caller: Arc<Caller>,
    /// Takes the place of the destination's upstream. It is raw TCP until the protocol has been recognised.
    pub upstream: RefCell<Arc<Upstream>>,
    /// The caller sends plain HTTP to the gateway, so its next request may be for another host.
    pub is_proxy_client: bool,
    /// Set when that has happened.
    pub has_moved_on: Cell<bool>,
    /// What to present if the protocol begins TLS itself, and that is to be opened.
    pub inner_tls: Cell<Option<Arc<rustls::ServerConfig>>>,
    /// The upstream connection that is opened as soon as the caller connects, since a server may speak first.
    first: RefCell<Option<First>>,
}

enum First {
    Dialling(Dial),
    Done(Result<Socket, DialError>),
}

impl Original {
    /// Only a proxy's client has no `dial`.
    pub fn new(caller: Arc<Caller>, upstream: Arc<Upstream>, dial: Option<Dial>) -> Original {
        let (is_proxy_client, first) = (dial.is_none(), dial.map(First::Dialling).into());
        Original {
            caller,
            upstream: upstream.into(),
            is_proxy_client,
            has_moved_on: Cell::default(),
            inner_tls: Cell::default(),
            first,
        }
    }

    /// Resolves with the first upstream connection, or with `None` if that has failed or been taken.
    pub fn poll_first(&self, cx: &mut Context<'_>) -> Poll<Option<Socket>> {
        let mut first = self.first.borrow_mut();
        if let Some(First::Dialling(dial)) = &mut *first {
            *first = Some(First::Done(ready!(dial.as_mut().poll(cx))));
        }
        Poll::Ready(if let Some(First::Done(Ok(socket))) = &*first { Some(socket.clone()) } else { None })
    }

    pub async fn take_first(&self) -> Option<Result<Socket, DialError>> {
        poll_fn(|cx| self.poll_first(cx)).await;
        if let First::Done(dialled) = self.first.take()? { Some(dialled) } else { None }
    }

    pub fn put_back(&self, first: Socket) {
        self.first.replace(Some(First::Done(Ok(first))));
    }

    /// A connection that waits unused would take one of the upstream's threads, which no rule asked for.
    pub fn close_first(&self) {
        self.first.take();
    }
}
