//! The upstream connections that belong to one caller's connection. They are never shared with another caller, so
//! the upstream sees the real concurrency, and it never takes a request twice.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::EXPECT;
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};
use tokio::sync::Mutex;

use super::{Interim, Sent, h1, h2, redirect, translate};
use crate::config::Scheme;
use crate::fault::{Body, Break, Source};
use crate::guard::Recording;
use crate::net::tls::Offer;
use crate::net::{self, End, Instant, Socket};
use crate::proxy::caller::Caller;
use crate::proxy::upstream::{self, Upstream};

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

type LastFailure = Option<(Instant, Break)>;

pub struct Upstreams {
    pub caller: Rc<Caller>,
    /// The caller speaks HTTP/2.
    pub multiplexed: bool,
    pinned: Option<Arc<Upstream>>,
    links: RefCell<Links>,
    /// Streams share the dial for an HTTP/2 connection, and its failure.
    dialling: Option<Box<Mutex<LastFailure>>>,
    /// The upstream's side of an accepted upgrade.
    pub tunnel: Cell<Option<Socket>>,
    /// For an HTTP/1 caller: the HTTP/1 connection that has its request.
    pub in_use: RefCell<Weak<h1::Wire>>,
    /// Each upstream connection holds a clone, which tells it whether it is the caller's only one.
    pub census: Rc<()>,
    is_swept: Cell<bool>,
}

#[derive(Default)]
struct Links {
    upstream: Option<Arc<Upstream>>,
    /// Oldest first.
    idle: Vec<h1::Link>,
    shared: Vec<Rc<h2::Link>>,
    speaks_http1: bool,
}

enum Link {
    Http1(h1::Link),
    Http2(Rc<h2::Link>),
}

impl Upstreams {
    pub fn new(caller: &Rc<Caller>, multiplexed: bool) -> Rc<Upstreams> {
        Upstreams::toward(caller, multiplexed, None)
    }

    /// For many exchanges at once, which all go to `upstream` even after a reload.
    pub fn pinned(caller: &Rc<Caller>, upstream: Arc<Upstream>) -> Rc<Upstreams> {
        Upstreams::toward(caller, true, Some(upstream))
    }

    fn toward(caller: &Rc<Caller>, multiplexed: bool, pinned: Option<Arc<Upstream>>) -> Rc<Upstreams> {
        let (dialling, links, tunnel) = (multiplexed.then(Box::default), RefCell::default(), Cell::default());
        Rc::new(Upstreams {
            caller: caller.clone(),
            multiplexed,
            pinned,
            links,
            dialling,
            tunnel,
            in_use: RefCell::default(),
            census: Rc::default(),
            is_swept: Cell::default(),
        })
    }

    pub async fn send(
        self: &Rc<Self>,
        mut head: Box<Parts>,
        mut body: Body,
        interim: Interim<'_>,
    ) -> Result<Response<Body>, Break> {
        let (upstream, proxy) = (self.current_upstream(), &self.caller.proxy);
        let config = &upstream.config;
        let origin = config.host.as_ref().and_then(|_| redirect::origin_of(&head, proxy.setup.load().tls.is_some()));
        let (mut recording, mut resends) = (None, 0);
        let mut response = loop {
            let link = match self.take_link() {
                Some(link) => link,
                None => Box::pin(self.dial(&upstream)).await?,
            };
            // An HTTP/1 caller sees its HTTP/1 connection close, as it would directly. Other callers cannot know.
            let hides_closes = !matches!(&link, Link::Http1(link) if !self.multiplexed || link.is_new());
            let spare_head = hides_closes.then(|| head.clone());
            if hides_closes && recording.is_none() && !body.is_end() {
                body = recording.insert(Recording::new(body, MAX_RESENT_BODY)).play().unwrap_or_default();
            }
            let sent = match link {
                Link::Http2(link) => {
                    // Many servers never say `100 Continue` over HTTP/2, and an HTTP/1 caller may wait for it for ever.
                    if head.version == Version::HTTP_11 && head.headers.remove(EXPECT).is_some() && resends == 0 {
                        Response::builder().status(StatusCode::CONTINUE).body(()).into_iter().for_each(interim);
                    }
                    translate::request_for_http2(&mut head, config)?;
                    link.send(Request::from_parts(*head, ()), body, interim).await
                }
                Link::Http1(link) => {
                    translate::request_for_http1(&mut head, !body.is_end(), config);
                    link.send(head, body, interim, self).await
                }
            };
            (head, body) = match sent {
                Sent::Yes(result) => break result?,
                Sent::No(head, body) => (head, body),
                Sent::NotTaken(broken) => {
                    resends += 1;
                    let again = recording.as_ref().map_or(Some(Body::default()), Recording::play);
                    spare_head.zip(again).filter(|_| resends <= MAX_RESENDS).ok_or(broken)?
                }
            };
        };
        match origin {
    Some(origin) => redirect::rewrite(response.headers_mut(), config, &origin),
    None if response.status().is_redirection() && redirect::leads_round(response.headers(), config) => proxy.warn(
        "redirect",
        "the upstream redirected a caller to its own address, where no rule applies: set `host: upstream`, and tarpit rewrites such redirects",
    ),
    None => {}
}
        Ok(response)
    }

    /// Pings the HTTP/2 connections on the caller's behalf, and returns those that owe an answer. `None` while one is
    /// being opened.
    pub fn ping(&self, follows_data: bool) -> Option<Vec<Rc<h2::Link>>> {
        let is_dialling = self.dialling.as_ref().is_some_and(|dialling| dialling.try_lock().is_err());
        (!is_dialling)
            .then(|| self.links.borrow().shared.iter().filter(|link| link.ping(follows_data)).cloned().collect())
    }

    /// Takes back a connection whose exchange is complete.
    pub fn release(self: &Rc<Self>, link: h1::Link) {
        let mut links = self.links.borrow_mut();
        if links.upstream.as_ref().is_some_and(|upstream| link.leads_to(upstream)) {
            links.idle.push(link.idle_since(self.multiplexed.then(Instant::now)));
            if self.multiplexed && !self.is_swept.replace(true) {
                tokio::task::spawn_local(sweep(Rc::downgrade(self)));
            }
        }
    }

    /// Resolves if the upstream ends an HTTP/1 caller's connection while that is idle.
    pub fn poll_lost(&self, cx: &mut Context<'_>) -> Poll<End> {
        let end = ready!(self.links.borrow().idle.last().map_or(Poll::Pending, |link| link.poll_end(cx)));
        // An upstream that a reload has replaced no longer concerns the caller.
        self.current_upstream();
        if self.links.borrow().idle.is_empty() { Poll::Pending } else { Poll::Ready(end) }
    }

    /// Whether an HTTP/1 caller's idle connection has large buffers.
    pub fn has_grown(&self) -> bool {
        self.links.borrow().idle.last().is_some_and(h1::Link::has_grown)
    }

    pub fn shrink(&self) {
        self.links.borrow_mut().idle.iter_mut().for_each(h1::Link::shrink);
    }

    fn current_upstream(&self) -> Arc<Upstream> {
        let current = self.pinned.clone().unwrap_or_else(|| self.caller.proxy.setup.load().upstream.clone());
        let mut links = self.links.borrow_mut();
        if !links.upstream.as_ref().is_some_and(|known| Arc::ptr_eq(known, &current)) {
            *links = Links {
                upstream: Some(current.clone()),
                speaks_http1: current.config.scheme == Scheme::Http,
                ..Links::default()
            };
        }
        current
    }

    fn take_link(&self) -> Option<Link> {
        let links = &mut *self.links.borrow_mut();
        links.shared.retain(|link| link.is_open());
        if let Some(link) = links.shared.iter().find(|link| link.has_room()) {
            return Some(Link::Http2(link.clone()));
        }
        if !self.multiplexed {
            return links.idle.pop().map(Link::Http1);
        }
        let now = Instant::now();
        let newest = links.idle.last()?.idle_time(now);
        let safe = if newest <= SAFE_IDLE_TIMES.0 { SAFE_IDLE_TIMES.0 } else { links.review_idle(now) };
        let is_usable =
            |link: &h1::Link| link.poll_end(&mut Context::from_waker(Waker::noop())).is_pending() && link.is_ready();
        let at = links.idle.iter().rposition(is_usable).filter(|at| links.idle[*at].idle_time(now) <= safe)?;
        Some(Link::Http1(links.idle.remove(at)))
    }

    async fn dial(self: &Rc<Self>, upstream: &Arc<Upstream>) -> Result<Link, Break> {
        let speaks_http1 = || self.links.borrow().speaks_http1;
        if let Some(dialling) = self.dialling.as_ref().filter(|_| !speaks_http1()) {
            let asked = Instant::now();
            let mut last_failure = dialling.lock().await;
            if let Some((_, failure)) = last_failure.as_ref().filter(|(at, _)| *at >= asked) {
                return Err(failure.clone());
            }
            if let Some(link) = self.take_link() {
                return Ok(link);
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

    async fn connect(self: &Rc<Self>, upstream: &Arc<Upstream>) -> Result<Link, Break> {
        let offers = if self.multiplexed { OFFERS_FOR_HTTP2 } else { OFFERS_FOR_HTTP1 };
        let socket = upstream.connect(&self.caller.proxy, offers).await?;
        let is_current = || self.links.borrow().upstream.as_ref().is_some_and(|current| Arc::ptr_eq(current, upstream));
        if upstream.config.scheme == Scheme::H2c || socket.protocol().is_some_and(|agreed| agreed == b"h2") {
            let link = Box::pin(h2::Link::start(socket, &self.caller.proxy, self.census.clone())).await?;
            if is_current() {
                self.links.borrow_mut().shared.push(link.clone());
            }
            return Ok(Link::Http2(link));
        }
        if is_current() {
            self.links.borrow_mut().speaks_http1 = true;
        }
        let failed = || upstream::failure(&self.caller.proxy, "upstream_protocol", "HTTP/1 could not be started");
        h1::Link::start(socket, upstream, self).map(Link::Http1).ok_or_else(failed)
    }
}

impl Links {
    /// Learns from the idle HTTP/1 connections how long the upstream leaves one open, and drops those that are of no
    /// more use. Returns after how long one may be reused.
    fn review_idle(&mut self, now: Instant) -> Duration {
        let (always, never) = SAFE_IDLE_TIMES;
        let Some(mut survived) = self.upstream.as_ref().map(|upstream| upstream.survived_idle.lock()) else {
            return always;
        };
        self.idle.retain(|link| {
            let (idle, is_open) =
                (link.idle_time(now), link.poll_end(&mut Context::from_waker(Waker::noop())).is_pending());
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
        let mut links = owner.links.borrow_mut();
        links.review_idle(Instant::now());
        if links.idle.is_empty() {
            owner.is_swept.set(false);
            net::memory::release_when_quiet();
            return None;
        }
    }
}
