//! Toward an HTTP/1 upstream.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::{TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::MAX_HEADERS;
use super::body::{Outgoing, poll_incoming};
use super::wire::{Io, Wire};
use crate::fault::{Blame, Body, Break, Item, Scope, Source};
use crate::net::{End, Instant, Socket};
use crate::proxy::Proxy;
use crate::proxy::http::upstreams::Upstreams;
use crate::proxy::http::{Interim, MAX_HEAD_SIZE, Sent, translate};
use crate::proxy::upstream::{self, Upstream};

const MAX_INTERIM_RESPONSES: usize = 16;

/// One connection. It closes when this is dropped.
pub struct Link(Box<State>);

struct State {
    sender: SendRequest<Outgoing<Body>>,
    wire: Rc<Wire>,
    upstream: Arc<Upstream>,
    interim: Arc<Mutex<Interims>>,
    has_ended: Rc<Cell<bool>>,
    /// The version of its last answer, if it has given one.
    answered_in: Option<Version>,
    idle_since: Option<Instant>,
    _keeps_driver: oneshot::Sender<()>,
    _census: Rc<()>,
}

/// hyper gives 1xx responses to a callback that must be thread-safe, so they wait here.
#[derive(Default)]
struct Interims {
    responses: Vec<Response<()>>,
    reader: Option<Waker>,
}

impl Link {
    pub async fn start(socket: Socket, upstream: &Arc<Upstream>, owner: &Rc<Upstreams>) -> Result<Link, Break> {
        let wire = Wire::new(socket, true);
        let handshake = Builder::new()
            .preserve_header_case(!owner.multiplexed)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_SIZE)
            .max_buf_size(MAX_HEAD_SIZE)
            .handshake(Io(wire.clone()));
        let (sender, connection) = handshake.await.map_err(|error| explain(&error, &wire, &owner.caller.proxy))?;
        let ((keeps_driver, is_dropped), has_ended) = (oneshot::channel(), Rc::<Cell<bool>>::default());
        tokio::task::spawn_local(drive(connection, wire.clone(), is_dropped, has_ended.clone(), Rc::downgrade(owner)));
        Ok(Link(Box::new(State {
            sender,
            wire,
            upstream: upstream.clone(),
            interim: Arc::default(),
            has_ended,
            answered_in: None,
            idle_since: None,
            _keeps_driver: keeps_driver,
            _census: owner.census.clone(),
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

    pub fn end(&self) -> Option<End> {
        self.0.has_ended.get().then(|| self.0.wire.socket.peer_end().unwrap_or(End::Fin))
    }

    pub fn idle_since(mut self, since: Option<Instant>) -> Link {
        self.0.idle_since = since;
        self.0.wire.is_resting.set(self.is_ready());
        self
    }

    pub fn idle_time(&self) -> Duration {
        self.0.idle_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub async fn send(mut self, head: Box<Parts>, body: Body, interim: Interim<'_>, owner: &Rc<Upstreams>) -> Sent {
        let (link, is_connect) = (&mut *self.0, head.method == Method::CONNECT);
        link.wire.is_resting.set(false);
        let may_upgrade = is_connect || head.headers.contains_key(UPGRADE);
        link.wire.socket.take_traffic();
        if !owner.multiplexed {
            link.wire.expect_flush();
            owner.in_use.replace(Rc::downgrade(&link.wire));
        }
        let is_chunked = !body.is_end() && head.headers.contains_key(TRANSFER_ENCODING);
        if let Some(version) = link.answered_in {
            // After an HTTP/1.0 answer hyper speaks 1.0 too, and would drop a chunked body.
            if (is_chunked && version == Version::HTTP_10) || link.sender.ready().await.is_err() {
                return Sent::No(head, body);
            }
        }
        let mut reply = pin!({
            let body = if owner.multiplexed && !body.is_end() { link.wire.watch_upload(body) } else { body };
            let body = Outgoing::new(body, &link.wire, &head.headers, is_chunked);
            let (mut request, interims) = (Request::from_parts(*head, body), link.interim.clone());
            hyper::ext::on_informational(&mut request, move |response| {
                interims.lock().add(response.status(), response.headers().clone());
            });
            link.sender.try_send_request(request)
        });
        let replied = poll_fn(|cx| {
            link.interim.lock().take(cx.waker()).into_iter().for_each(interim);
            reply.as_mut().poll(cx)
        });
        let unusable = |why| Sent::Yes(Err(upstream::failure(&owner.caller.proxy, "upstream_protocol", why)));
        match replied.await {
            // Only an HTTP/1 caller can be told of a coding.
            Ok(response) if owner.multiplexed && !translate::has_no_real_coding(response.headers()) => {
                unusable("the upstream's answer has a transfer coding that cannot be passed on")
            }
            Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS && !may_upgrade => {
                unusable("the upstream switched protocols although the request did not offer that")
            }
            Ok(response) => Sent::Yes(Ok(self.receive(response, is_connect, owner))),
            Err(mut failed) => match failed.take_message().filter(|_| link.answered_in.is_some()) {
                Some(unsent) => {
                    let (head, body) = unsent.into_parts();
                    Sent::No(Box::new(head), body.source)
                }
                None => match explain(failed.error(), &link.wire, &owner.caller.proxy) {
                    broken @ Break { blame: Blame::Upstream(_), .. } if closed_before_request(&link.wire.socket) => {
                        Sent::NotTaken(broken)
                    }
                    broken => Sent::Yes(Err(broken)),
                },
            },
        }
    }

    fn receive(mut self, mut response: Response<Incoming>, is_connect: bool, owner: &Rc<Upstreams>) -> Response<Body> {
        self.0.answered_in = Some(response.version());
        translate::collapse_length(response.headers_mut());
        if super::opens_tunnel(response.status(), is_connect) {
            owner.tunnel.set(Some(self.0.wire.socket.clone()));
            return response.map(|_| Body::default());
        }
        response.map(|incoming| match incoming.is_end_stream() {
            true => {
                owner.release(self);
                Body::default()
            }
            false => Body::new(Download { incoming, link: Some(self), owner: owner.clone() }),
        })
    }
}

impl Interims {
    fn add(&mut self, status: StatusCode, headers: http::HeaderMap) {
        if self.responses.len() < MAX_INTERIM_RESPONSES {
            let mut response = Response::new(());
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            self.responses.push(response);
            self.reader.iter().for_each(Waker::wake_by_ref);
        }
    }

    fn take(&mut self, reader: &Waker) -> Vec<Response<()>> {
        self.reader.get_or_insert_with(|| reader.clone()).clone_from(reader);
        std::mem::take(&mut self.responses)
    }
}

async fn drive(
    mut connection: Connection<Io, Outgoing<Body>>,
    wire: Rc<Wire>,
    mut is_dropped: oneshot::Receiver<()>,
    has_ended: Rc<Cell<bool>>,
    owner: Weak<Upstreams>,
) {
    let was_dropped = poll_fn(|cx| match Pin::new(&mut is_dropped).poll(cx) {
        Poll::Ready(_) => Poll::Ready(true),
        // Finishing with a body wakes this task once more, for nothing.
        Poll::Pending if wire.is_resting.get() && wire.socket.poll_readable(cx).is_pending() => Poll::Pending,
        Poll::Pending => {
            let polled = Pin::new(&mut connection).poll(cx).map(|_| false);
            wire.hold_upload_if_blocked(cx);
            polled
        }
    })
    .await;
    let parts = connection.into_parts();
    has_ended.set(true);
    let broken = wire.broken.take();
    match &broken {
        Some(broken) => upstream::finish(wire.socket.clone(), broken.ending.end()),
        None if was_dropped => wire.socket.abandon(End::Fin),
        // After an upgrade, these are the tunnel's first bytes.
        None => wire.socket.unread(&parts.read_buf),
    }
    wire.broken.set(broken);
    owner.upgrade().inspect(|owner| owner.note_loss());
}

/// A FIN acknowledges all that has arrived. So one that acknowledges nothing of a request was sent before it came.
fn closed_before_request(socket: &Socket) -> bool {
    let (read, written) = socket.take_traffic();
    socket.peer_end() == Some(End::Fin) && read == 0 && socket.unacknowledged() as u64 >= written
}

fn explain(error: &hyper::Error, wire: &Wire, proxy: &Proxy) -> Break {
    match wire.broken.take() {
        // The request was cut short on our side, and the upstream's connection only followed.
        Some(broken) => *broken,
        None if error.is_parse() || wire.socket.peer_end().is_none() => upstream::failure(
            proxy,
            "upstream_protocol",
            format_args!(
                "the upstream's answer is not valid HTTP/1: {error}; {}",
                proxy.setup.load().upstream().tcp_advice()
            ),
        ),
        None => upstream::loss(proxy, &wire.socket, Scope::Stream),
    }
}

/// A response body. Its connection is free again once it has been read to the end.
struct Download {
    incoming: Incoming,
    link: Option<Link>,
    owner: Rc<Upstreams>,
}

impl Source for Download {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let polled = ready!(poll_incoming(&mut self.incoming, cx));
        let is_over = polled.as_ref().map_or(true, Item::is_last) || self.is_end();
        Poll::Ready(match (polled, self.link.take_if(|_| is_over)) {
            (Ok(item), link) => {
                link.into_iter().for_each(|link| self.owner.release(link));
                item
            }
            (Err(error), Some(link)) => Item::Broken(explain(&error, &link.0.wire, &self.owner.caller.proxy)),
            (Err(_), None) => Item::End,
        })
    }

    fn is_end(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn is_spent(&self) -> bool {
        self.is_end()
    }
}
