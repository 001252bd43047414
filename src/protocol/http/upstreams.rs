//! The upstream connections that belong to one caller's connection. They are never shared with another caller, so
//! the upstream sees the real concurrency, and it never takes a request twice.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::EXPECT;
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};
use tokio::sync::Mutex;

use super::{Interim, Sent, redirect, translate};
use crate::fault::{Abort, Body, Source};
use crate::guard::Recording;
use crate::net;
use crate::net::tls::Offer;
use crate::net::{End, Instant};
use crate::protocol::http1::{Http1Connection, IdlePool, Owner};
use crate::protocol::http2::Http2Connection;
use crate::relay::Upstream;
use crate::relay::downstream::Downstream;
use crate::spec::Scheme;

/// An HTTP/2 caller does not know of our idle HTTP/1 connections, so it must not suffer when a server closes one just
/// as it is reused. So a connection is reused after longer than the first of these times only once another has
/// stayed open for longer still, and never after the second.
const SAFE_IDLE_TIMES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// A body up to this size is copied as it goes out, in case the upstream never takes the request.
const MAX_RESENT_BODY: usize = 64 << 10;
const MAX_RESENDS: usize = 32;
/// An HTTP/1 caller stays on HTTP/1 unless the upstream refuses that.
const OFFERS_FOR_HTTP1: &[Offer] = &[&[b"http/1.1"], &[b"h2"]];
const OFFERS_FOR_HTTP2: &[Offer] = &[&[b"h2", b"http/1.1"]];

const REDIRECT_ADVICE: &str = "the upstream redirected a caller to its own address, where no rule applies: set \
    `host: upstream`, and tarpit rewrites such redirects";

type LastFailure = Option<(Instant, Abort)>;

pub struct Upstreams {
    owner: Owner,
    pinned: Option<Arc<Upstream>>,
    connections: RefCell<Connections>,
    /// Streams share the dial for an HTTP/2 connection, and its failure.
    dialling: Option<Box<Mutex<LastFailure>>>,

    is_swept: Cell<bool>,
}

#[derive(Default)]
struct Connections {
    upstream: Option<Arc<Upstream>>,
    /// Oldest first.
    idle: Vec<Http1Connection>,
    shared: Vec<Rc<Http2Connection>>,
    speaks_http1: bool,
}

enum UpstreamConnection {
    Http1(Http1Connection),
    Http2(Rc<Http2Connection>),
}

impl Upstreams {
    pub fn new(downstream: &Rc<Downstream>, multiplexed: bool) -> Rc<Upstreams> {
        Upstreams::toward(downstream, multiplexed, None)
    }

    /// For many exchanges at once, which all go to `upstream` even after a reload.
    pub fn pinned(downstream: &Rc<Downstream>, upstream: Arc<Upstream>) -> Rc<Upstreams> {
        Upstreams::toward(downstream, true, Some(upstream))
    }

    fn toward(downstream: &Rc<Downstream>, multiplexed: bool, pinned: Option<Arc<Upstream>>) -> Rc<Upstreams> {
        let (tunnel, in_use, census, connections, is_swept) = Default::default();
        let owner = Owner { downstream: downstream.clone(), multiplexed, tunnel, in_use, census };
        Rc::new(Upstreams { owner, pinned, connections, dialling: multiplexed.then(Box::default), is_swept })
    }

    pub async fn send(
        self: &Rc<Self>,
        mut head: Box<Parts>,
        mut body: Body,
        interim: Interim<'_>,
    ) -> Result<Response<Body>, Abort> {
        let (upstream, destination) = (self.current_upstream(), &self.downstream.destination);
        let config = &upstream.config;
        let origin =
            config.host.as_ref().and_then(|_| redirect::origin_of(&head, self.downstream.frontend.tls.is_some()));
        let (mut recording, mut resends) = (None, 0);
        let mut response = loop {
            let connection = match self.take_connection() {
                Some(connection) => connection,
                None => Box::pin(self.dial(&upstream)).await?,
            };
            // An HTTP/1 caller sees its HTTP/1 connection close, as it would directly. Other callers cannot know.
            let hides_closes = !matches!(&connection, UpstreamConnection::Http1(connection) if !self.multiplexed || connection.is_new());
            let spare_head = hides_closes.then(|| head.clone());
            if hides_closes && recording.is_none() && !body.is_end() {
                body = recording.insert(Recording::new(body, MAX_RESENT_BODY)).play().unwrap_or_default();
            }
            let sent = match connection {
                UpstreamConnection::Http2(connection) => {
                    // Many servers never say `100 Continue` over HTTP/2, and an HTTP/1 caller may wait for it for ever.
                    if head.version == Version::HTTP_11 && head.headers.remove(EXPECT).is_some() && resends == 0 {
                        Response::builder().status(StatusCode::CONTINUE).body(()).into_iter().for_each(interim);
                    }
                    translate::request_for_http2(&mut head, config)?;
                    connection.send(Request::from_parts(*head, ()), body, interim).await
                }
                UpstreamConnection::Http1(connection) => {
                    translate::request_for_http1(&mut head, !body.is_end(), config);
                    connection.send(head, body, interim, self).await
                }
            };
            (head, body) = match sent {
                Sent::Yes(result) => break result?,
                Sent::No(head, body) => (head, body),
                Sent::NotTaken(abort) => {
                    resends += 1;
                    let again = recording.as_ref().map_or(Some(Body::default()), Recording::play);
                    spare_head.zip(again).filter(|_| resends <= MAX_RESENDS).ok_or(abort)?
                }
            };
        };
        match origin {
            Some(origin) => redirect::rewrite(response.headers_mut(), config, &origin),
            None if self.downstream.original.is_some() => {}
            None if response.status().is_redirection() && redirect::leads_round(response.headers(), config) => {
                destination.warn("redirect", REDIRECT_ADVICE)
            }
            None => {}
        }
        Ok(response)
    }

    /// Pings the HTTP/2 connections on the caller's behalf, and returns those that owe an answer. `None` while one is
    /// being opened.
    pub fn ping(&self, follows_data: bool) -> Option<Vec<Rc<Http2Connection>>> {
        let is_dialling = self.dialling.as_ref().is_some_and(|dialling| dialling.try_lock().is_err());
        (!is_dialling).then(|| {
            self.connections
                .borrow()
                .shared
                .iter()
                .filter(|connection| connection.ping(follows_data))
                .cloned()
                .collect()
        })
    }

    /// Resolves if the upstream ends an HTTP/1 caller's connection while that is idle.
    pub fn poll_lost(&self, cx: &mut Context<'_>) -> Poll<End> {
        let end =
            ready!(self.connections.borrow().idle.last().map_or(Poll::Pending, |connection| connection.poll_end(cx)));
        // An upstream that a reload has replaced no longer concerns the caller.
        self.current_upstream();
        if self.connections.borrow().idle.is_empty() { Poll::Pending } else { Poll::Ready(end) }
    }

    /// Whether an HTTP/1 caller's idle connection has large buffers.
    pub fn has_grown(&self) -> bool {
        self.connections.borrow().idle.last().is_some_and(Http1Connection::has_grown)
    }

    pub fn shrink(&self) {
        self.connections.borrow_mut().idle.iter_mut().for_each(Http1Connection::shrink);
    }

    fn current_upstream(&self) -> Arc<Upstream> {
        let current = self.pinned.clone().unwrap_or_else(|| self.downstream.upstream());
        let mut connections = self.connections.borrow_mut();
        if !connections.upstream.as_ref().is_some_and(|known| Arc::ptr_eq(known, &current)) {
            *connections = Connections {
                upstream: Some(current.clone()),
                speaks_http1: current.config.scheme == Scheme::Http,
                ..Connections::default()
            };
        }
        current
    }

    fn take_connection(&self) -> Option<UpstreamConnection> {
        let connections = &mut *self.connections.borrow_mut();
        connections.shared.retain(|connection| connection.is_open());
        if let Some(connection) = connections.shared.iter().find(|connection| connection.has_room()) {
            return Some(UpstreamConnection::Http2(connection.clone()));
        }
        if !self.multiplexed {
            return connections.idle.pop().map(UpstreamConnection::Http1);
        }
        let now = Instant::now();
        let newest = connections.idle.last()?.idle_time(now);
        let safe = if newest <= SAFE_IDLE_TIMES.0 { SAFE_IDLE_TIMES.0 } else { connections.review_idle(now) };
        let is_usable = |connection: &Http1Connection| {
            connection.poll_end(&mut Context::from_waker(Waker::noop())).is_pending() && connection.is_ready()
        };
        let at =
            connections.idle.iter().rposition(is_usable).filter(|at| connections.idle[*at].idle_time(now) <= safe)?;
        Some(UpstreamConnection::Http1(connections.idle.remove(at)))
    }

    async fn dial(self: &Rc<Self>, upstream: &Arc<Upstream>) -> Result<UpstreamConnection, Abort> {
        let speaks_http1 = || self.connections.borrow().speaks_http1;
        if let Some(dialling) = self.dialling.as_ref().filter(|_| !speaks_http1()) {
            let asked = Instant::now();
            let mut last_failure = dialling.lock().await;
            if let Some((_, failure)) = last_failure.as_ref().filter(|(at, _)| *at >= asked) {
                return Err(failure.clone());
            }
            if let Some(connection) = self.take_connection() {
                return Ok(connection);
            }
            if !speaks_http1() {
                return self
                    .connect(upstream)
                    .await
                    .inspect_err(|failure| *last_failure = Some((Instant::now(), failure.clone())));
            }
        }
        self.connect(upstream).await
    }

    async fn connect(self: &Rc<Self>, upstream: &Arc<Upstream>) -> Result<UpstreamConnection, Abort> {
        let offers = if self.multiplexed { OFFERS_FOR_HTTP2 } else { OFFERS_FOR_HTTP1 };
        let socket = self.downstream.connect(upstream, offers).await?;
        let is_current =
            || self.connections.borrow().upstream.as_ref().is_some_and(|current| Arc::ptr_eq(current, upstream));
        if upstream.config.scheme == Scheme::H2c || socket.protocol().is_some_and(|agreed| agreed == b"h2") {
            let connection =
                Box::pin(Http2Connection::start(socket, &self.downstream.destination, self.census.clone())).await?;
            if is_current() {
                self.connections.borrow_mut().shared.push(connection.clone());
            }
            return Ok(UpstreamConnection::Http2(connection));
        }
        if is_current() {
            self.connections.borrow_mut().speaks_http1 = true;
        }
        let failed = || self.downstream.destination.upstream_failed("upstream_protocol", "HTTP/1 could not be started");
        Http1Connection::start(socket, upstream, self).map(UpstreamConnection::Http1).ok_or_else(failed)
    }
}

impl Deref for Upstreams {
    type Target = Owner;

    fn deref(&self) -> &Owner {
        &self.owner
    }
}

impl IdlePool for Upstreams {
    fn release(self: &Rc<Self>, connection: Http1Connection) {
        let mut connections = self.connections.borrow_mut();
        if connections.upstream.as_ref().is_some_and(|upstream| connection.leads_to(upstream)) {
            connections.idle.push(connection.idle_since(self.multiplexed.then(Instant::now)));
            if self.multiplexed && !self.is_swept.replace(true) {
                tokio::task::spawn_local(sweep(Rc::downgrade(self)));
            }
        }
    }
}

impl Connections {
    /// Learns from the idle HTTP/1 connections how long the upstream leaves one open, and drops those that are of no
    /// more use. Returns after how long one may be reused.
    fn review_idle(&mut self, now: Instant) -> Duration {
        let (always, never) = SAFE_IDLE_TIMES;
        let Some(mut survived) = self.upstream.as_ref().map(|upstream| upstream.survived_idle.lock()) else {
            return always;
        };
        self.idle.retain(|connection| {
            let (idle, is_open) =
                (connection.idle_time(now), connection.poll_end(&mut Context::from_waker(Waker::noop())).is_pending());
            *survived = if is_open { idle.max(*survived) } else { idle.max(always).min(*survived) };
            is_open && idle <= never
        });
        (*survived * 3 / 4).clamp(always, never)
    }
}

/// No task watches an HTTP/2 caller's idle connections, so they are looked over for as long as there are any.
async fn sweep(owner: Weak<Upstreams>) -> Option<()> {
    loop {
        tokio::time::sleep(SAFE_IDLE_TIMES.1 / 2).await;
        let owner = owner.upgrade()?;
        let mut connections = owner.connections.borrow_mut();
        connections.review_idle(Instant::now());
        if connections.idle.is_empty() {
            owner.is_swept.set(false);
            net::memory::release_when_quiet();
            return None;
        }
    }
}
