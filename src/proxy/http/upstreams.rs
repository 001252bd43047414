//! The upstream connections that belong to one caller's connection. They are never shared with another caller, so
//! the upstream sees the real concurrency, and nothing is ever sent twice.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response};
use tokio::sync::Mutex;

use super::{Interim, h1, h2, translate};
use crate::config::Scheme;
use crate::fault::{Body, Break, Source};
use crate::net::tls::Offer;
use crate::net::{End, Instant, Socket};
use crate::proxy::caller::Caller;
use crate::proxy::upstream::Upstream;

/// An HTTP/2 caller does not know of our idle HTTP/1 connections, so it must not suffer when a server closes one just
/// as it is reused. Servers keep theirs for two seconds or more.
const SAFE_IDLE_TIME: Duration = Duration::from_secs(1);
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
        Rc::new(Upstreams { caller: caller.clone(), multiplexed, pinned, links, dialling, tunnel })
    }

    pub async fn send(
        self: &Rc<Self>,
        mut head: Box<Parts>,
        mut body: Body,
        interim: Interim<'_>,
    ) -> Result<Response<Body>, Break> {
        let upstream = self.current_upstream();
        loop {
            let link = match self.take_link() {
                Some(link) => link,
                None => Box::pin(self.dial(&upstream)).await?,
            };
            match link {
                Link::Http2(link) => {
                    translate::request_for_http2(&mut head, &upstream.config)?;
                    return link.send(Request::from_parts(*head, ()), body, interim).await;
                }
                Link::Http1(link) => {
                    translate::request_for_http1(&mut head, !body.is_end(), &upstream.config);
                    match link.send(head, body, interim, self).await {
                        h1::Sent::Yes(result) => return result,
                        h1::Sent::No(unsent_head, unsent_body) => (head, body) = (unsent_head, unsent_body),
                    }
                }
            }
        }
    }

    /// Takes back a connection whose exchange is complete.
    pub fn release(&self, link: h1::Link) {
        let mut links = self.links.borrow_mut();
        if links.upstream.as_ref().is_some_and(|upstream| link.leads_to(upstream)) {
            links.idle.push(link.idle_since(self.multiplexed.then(Instant::now)));
        }
    }

    /// How the upstream ended an HTTP/1 caller's connection while it was idle.
    pub fn lost(&self) -> Option<End> {
        let end = self.links.borrow().idle.last()?.end()?;
        // An upstream that a reload has replaced no longer concerns the caller.
        self.current_upstream();
        self.links.borrow().idle.last().map(|_| end)
    }

    /// An HTTP/1 connection has ended.
    pub fn note_loss(&self) {
        match self.multiplexed {
            true => self.links.borrow_mut().idle.retain(|link| link.end().is_none()),
            false => self.caller.wake(std::task::Waker::noop()),
        }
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
        let stale = links.idle.iter().take_while(|link| link.idle_time() > SAFE_IDLE_TIME).count();
        links.idle.drain(..stale);
        let ready = links.idle.iter().rposition(h1::Link::is_ready)?;
        Some(Link::Http1(links.idle.remove(ready)))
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
            let link = Box::pin(h2::Link::start(socket, &self.caller.proxy)).await?;
            if is_current() {
                self.links.borrow_mut().shared.push(link.clone());
            }
            return Ok(Link::Http2(link));
        }
        if is_current() {
            self.links.borrow_mut().speaks_http1 = true;
        }
        h1::Link::start(socket, upstream, self).await.map(Link::Http1)
    }
}
