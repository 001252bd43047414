//! Toward an HTTP/1 upstream.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use http::header::{TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::SendRequest;
use parking_lot::Mutex;

use super::body::{Outgoing, poll_incoming};
use super::driver::Driver;
use super::wire::Wire;
use crate::fault::{Abort, Blame, Body, Item, Source};
use crate::net::{End, Instant, Socket};
use crate::protocol::http::{Interim, Sent, translate};
use crate::relay::downstream::Downstream;
use crate::relay::{Destination, Upstream};
use crate::spec::Scope;

const MAX_INTERIM_RESPONSES: usize = 16;

/// What the upstream connections of one downstream connection share.
pub struct Owner {
    pub downstream: Rc<Downstream>,
    /// The caller speaks HTTP/2.
    pub multiplexed: bool,
    /// The upstream's side of an accepted upgrade.
    pub tunnel: Cell<Option<Socket>>,
    /// For an HTTP/1 caller: the connection that has its request.
    pub in_use: RefCell<Weak<Wire>>,
    /// Each upstream connection holds a clone, which tells it whether it is the caller's only one.
    pub census: Rc<()>,
}

pub trait IdlePool: Deref<Target = Owner> + 'static {
    /// Takes back a connection whose exchange is complete.
    fn release(self: &Rc<Self>, connection: Http1Connection);
}

/// One connection. It closes when this is dropped.
pub struct Http1Connection(Box<State>);

struct State {
    sender: SendRequest<Outgoing<Body>>,
    driver: Rc<Driver>,
    upstream: Arc<Upstream>,
    /// hyper gives 1xx responses to a callback that must be thread-safe, so they wait here.
    interim: Arc<(Mutex<Vec<Response<()>>>, AtomicWaker)>,
    /// The version of its last answer, if it has given one.
    answered_in: Option<Version>,
    idle_since: Option<Instant>,
    /// hyper has been taken off it, and is started again for the next request.
    is_parked: bool,
    _census: Rc<()>,
}

impl Http1Connection {
    pub fn start(socket: Socket, upstream: &Arc<Upstream>, owner: &Owner) -> Option<Http1Connection> {
        let (driver, sender) = Driver::start(Wire::new(socket, true), !owner.multiplexed)?;
        let (upstream, _census, (interim, answered_in, idle_since, is_parked)) =
            (upstream.clone(), owner.census.clone(), Default::default());
        Some(Http1Connection(Box::new(State {
            sender,
            driver,
            upstream,
            interim,
            answered_in,
            idle_since,
            is_parked,
            _census,
        })))
    }

    pub fn leads_to(&self, upstream: &Arc<Upstream>) -> bool {
        Arc::ptr_eq(&self.0.upstream, upstream)
    }

    pub fn is_new(&self) -> bool {
        self.0.answered_in.is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.0.sender.is_ready()
    }

    /// For an idle one: resolves with how the upstream has ended it.
    pub fn poll_end(&self, cx: &mut Context<'_>) -> Poll<End> {
        let driver = &self.0.driver;
        if self.0.is_parked {
            // A server that speaks out of turn is about to close.
            return driver
                .wire
                .socket
                .poll_starts_with(cx, b"H")
                .map(|_| driver.wire.socket.peer_end().unwrap_or(End::Fin));
        }
        driver.drive(cx);
        if driver.has_ended() { Poll::Ready(driver.wire.socket.peer_end().unwrap_or(End::Fin)) } else { Poll::Pending }
    }

    pub fn idle_since(mut self, since: Option<Instant>) -> Http1Connection {
        self.0.idle_since = since;
        self
    }

    pub fn idle_time(&self, now: Instant) -> Duration {
        self.0.idle_since.map(|since| now - since).unwrap_or_default()
    }

    pub fn has_grown(&self) -> bool {
        self.0.driver.wire.has_grown.get()
    }

    /// For an idle one of an HTTP/1 caller: frees the buffers that a large answer has left behind.
    pub fn shrink(&mut self) {
        self.0.is_parked |= self.is_ready() && self.0.driver.give_up_wire().is_some();
        self.0.driver.wire.has_grown.set(false);
    }

    pub async fn send(mut self, head: Box<Parts>, body: Body, interim: Interim<'_>, owner: &Rc<impl IdlePool>) -> Sent {
        if std::mem::take(&mut self.0.is_parked) {
            let Some(fresh) = Driver::start(self.0.driver.wire.clone(), true) else { return Sent::No(head, body) };
            (self.0.driver, self.0.sender) = fresh;
        }
        let State { sender, driver, interim: interims, answered_in, .. } = &mut *self.0;
        let (wire, is_connect, has_body) = (&driver.wire, head.method == Method::CONNECT, !body.is_end());
        let may_upgrade = is_connect || head.headers.contains_key(UPGRADE);
        let is_chunked = has_body && head.headers.contains_key(TRANSFER_ENCODING);
        // After an HTTP/1.0 answer hyper speaks 1.0 too, and would drop a chunked body.
        if let Some(version) = *answered_in
            && ((is_chunked && version == Version::HTTP_10)
                || poll_fn(|cx| driver.poll(cx, |cx| sender.poll_ready(cx))).await.is_err())
        {
            return Sent::No(head, body);
        }
        wire.socket.take_traffic();
        if !owner.multiplexed {
            wire.expect_flush();
            owner.in_use.replace(Rc::downgrade(wire));
        }
        let mut reply = pin!({
            let body = if has_body { wire.watch_upload(body) } else { body };
            let body = Outgoing::new(body, wire, &head.headers, is_chunked);
            let (mut request, interims) = (Request::from_parts(*head, body), interims.clone());
            hyper::ext::on_informational(&mut request, move |interim| {
                let (mut response, mut waiting) = (Response::new(()), interims.0.lock());
                (*response.status_mut(), *response.headers_mut()) = (interim.status(), interim.headers().clone());
                waiting.push(response);
                waiting.truncate(MAX_INTERIM_RESPONSES);
                interims.1.wake();
            });
            driver.quietly(|| sender.try_send_request(request))
        });
        let replied = poll_fn(|cx| {
            if driver.is_detached() {
                interims.1.register(cx.waker());
            }
            let replied = driver.poll(cx, |cx| reply.as_mut().poll(cx));
            std::mem::take(&mut *interims.0.lock()).into_iter().for_each(interim);
            replied
        });
        let destination = &owner.downstream.destination;
        let unusable = |why| Sent::Yes(Err(destination.upstream_failed("upstream_protocol", why)));
        match replied.await {
            // Only an HTTP/1 caller can be told of a coding.
            Ok(response) if owner.multiplexed && !translate::has_no_real_coding(response.headers()) => {
                unusable("the upstream's answer has a transfer coding that cannot be passed on")
            }
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS && !may_upgrade => {
                unusable("the upstream switched protocols although the request did not offer that")
            }
            Ok(response) => Sent::Yes(Ok(self.receive(response, is_connect, owner))),
            Err(mut failed) => match failed.take_message().filter(|_| answered_in.is_some()) {
                Some(unsent) => {
                    let (head, body) = unsent.into_parts();
                    Sent::No(Box::new(head), body.source)
                }
                None => match explain(failed.error(), wire, destination) {
                    abort @ Abort { blame: Blame::Upstream(_), .. } if closed_before_request(&wire.socket) => {
                        Sent::NotTaken(abort)
                    }
                    abort => Sent::Yes(Err(abort)),
                },
            },
        }
    }

    fn receive(
        mut self,
        mut response: Response<Incoming>,
        is_connect: bool,
        owner: &Rc<impl IdlePool>,
    ) -> Response<Body> {
        self.0.answered_in = Some(response.version());
        translate::collapse_length(response.headers_mut());
        let driver = &self.0.driver;
        if super::opens_tunnel(response.status(), is_connect) {
            owner.tunnel.set(Some(driver.give_up_wire().unwrap_or(driver.wire.clone()).socket.clone()));
            return response.map(|_| Body::default());
        }
        if driver.wire.is_uploading() {
            let downstream = Rc::downgrade(&owner.downstream);
            driver.detach(move || {
                drop(downstream.upgrade().inspect(|downstream| downstream.wake(std::task::Waker::noop())))
            });
        }
        response.map(|incoming| match incoming.is_end_stream() {
            true => {
                owner.release(self);
                Body::default()
            }
            false => Body::new(Download { incoming, connection: Some(self), owner: owner.clone() }),
        })
    }
}

impl Drop for Http1Connection {
    fn drop(&mut self) {
        self.0.driver.close();
    }
}

/// A FIN acknowledges all that has arrived. So one that acknowledges nothing of a request was sent before it came.
fn closed_before_request(socket: &Socket) -> bool {
    let (read, written) = socket.take_traffic();
    socket.peer_end() == Some(End::Fin) && read == 0 && socket.unacknowledged() as u64 >= written
}

fn explain(error: &hyper::Error, wire: &Wire, destination: &Destination) -> Abort {
    match wire.abort.take() {
        // The request was cut short on our side, and the upstream's connection only followed.
        Some(abort) => *abort,
        None if error.is_parse() || wire.socket.peer_end().is_none() => {
            let advice = destination.tcp_advice();
            destination.upstream_failed(
                "upstream_protocol",
                format_args!("the upstream's answer is not valid HTTP/1: {error}{advice}"),
            )
        }
        None => destination.upstream_closed(&wire.socket, Scope::Stream),
    }
}

/// A response body. Its connection is free again once it has been read to the end.
struct Download<P> {
    incoming: Incoming,
    connection: Option<Http1Connection>,
    owner: Rc<P>,
}

impl<P: IdlePool> Source for Download<P> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let Some(Http1Connection(connection)) = &self.connection else { return Poll::Ready(Item::End) };
        let item = ready!(connection.driver.poll(cx, |cx| poll_incoming(&mut self.incoming, cx)));
        let item = item.unwrap_or_else(|error| {
            Item::Aborted(explain(&error, &connection.driver.wire, &self.owner.downstream.destination))
        });
        if let Some(connection) = self
            .connection
            .take_if(|_| item.is_last() || self.incoming.is_end_stream())
            .filter(|_| !matches!(item, Item::Aborted(_)))
        {
            self.owner.release(connection);
        }
        Poll::Ready(item)
    }

    fn is_end(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn is_spent(&self) -> bool {
        self.is_end()
    }
}
