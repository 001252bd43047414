//! The side that exchanges come from: an accepted connection, or a spool's delivery worker.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::original::Original;
use slab::Slab;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::destination::Destination;
use super::hold::Holds;
use super::trace::{Event, Trace};
use super::upstream::Upstream;
use super::worker::Workers;
use crate::fault::{Abort, RuleState};
use crate::metrics::Outcome;
use crate::net::Caller;
use crate::net::Listen;
use crate::net::tls::Offer;
use crate::net::udp;
use crate::net::{DialError, End, Instant, Socket, descriptors};
use crate::spec::Outage;
use crate::spec::{Ending, Protocol, Scope, Traffic};

thread_local! {
    /// This worker's callers, by proxy.
    static DOWNSTREAMS: RefCell<HashMap<*const Destination, Slab<Weak<Downstream>>>> = RefCell::default();
}

const DESCRIPTOR_RETRY: Duration = Duration::from_millis(50);

/// What a connection needs of its exchanges.
pub trait OpenExchange: Any {
    fn route(&self) -> &str;
    /// What it waits for may have changed.
    fn note_cause(&self);
}

/// A listener's own settings.
pub struct Frontend {
    /// As bound, so never port 0.
    pub address: Listen,
    pub tls: Option<Arc<rustls::ServerConfig>>,
}

pub struct Downstream {
    pub frontend: Arc<Frontend>,
    pub destination: Arc<Destination>,
    pub peer: SocketAddr,
    opened: Instant,
    /// Only an intercepted connection has this.
    pub original: Option<Rc<Original>>,
    pub exchanges: RefCell<Slab<Weak<dyn OpenExchange>>>,
    /// Of all its exchanges together.
    pub holds: Holds,
    /// How exchanges count that go down with the connection.
    pub fate: Cell<Outcome>,
    /// From when until when, if the caller had spoken by then. An exchange that was waiting counts from the start.
    pub held_at_accept: Cell<Option<(Instant, Instant)>>,
    outage: Cell<Option<Outage>>,
    /// Whether rules have been armed since `tenure.rs` last looked.
    pub has_new_rules: Cell<bool>,
    /// A rule has stopped the whole connection, as a blackhole does.
    is_frozen: Cell<bool>,
    pub is_tunnel: Cell<bool>,
    /// The latest HTTP request, if a rule may yet choose its stream by the connection's age.
    pub stream_head: RefCell<Option<Box<http::request::Parts>>>,
    draining: Cell<bool>,
    must_close: Cell<bool>,
    waker: RefCell<Waker>,
    slot: usize,
}

#[derive(Clone, Copy)]
pub enum Notice {
    /// Finish what is in flight, and close.
    Drain,
    /// Close at once.
    Close,
    /// One of them acts without waiting for bytes.
    NewRules,
    Outage(Option<Outage>),
}

/// Tells every caller of `proxy`.
pub async fn notify(workers: &Workers, destination: &Arc<Destination>, notice: Notice) {
    let destination = destination.clone();
    let tell = move || {
        DOWNSTREAMS.with_borrow(|downstreams| {
            let downstreams = downstreams.get(&Arc::as_ptr(&destination)).into_iter().flatten();
            downstreams
                .filter_map(|(_, downstream)| downstream.upgrade())
                .for_each(|downstream| downstream.receive(notice));
        });
    };
    workers.on_each(tell).await;
}

/// Begins or ends an outage for a destination's open connections, whichever listener they came through.
pub async fn set_outage(workers: &Workers, destination: &Arc<Destination>, wanted: Option<(Outage, &Arc<RuleState>)>) {
    if destination.set_outage(wanted) {
        notify(workers, destination, Notice::Outage(destination.outage())).await;
    }
}

/// Begins and ends the outages of a destination that has no listener to do so, until the result is dropped.
pub async fn time_outages(workers: &Arc<Workers>, destination: &Arc<Destination>) -> DropGuard {
    let (workers, destination, stop) = (workers.clone(), destination.clone(), CancellationToken::new());
    let follow = async move || {
        let snapshot = destination.snapshot();
        let (wanted, next_change) = snapshot.rules.outage(Instant::now());
        set_outage(&workers, &destination, wanted).await;
        next_change
    };
    let mut next_change = follow().await;
    tokio::task::spawn_local(stop.clone().run_until_cancelled_owned(async move {
        while let Some(due) = next_change {
            tokio::time::sleep_until(due).await;
            next_change = follow().await;
        }
    }));
    stop.drop_guard()
}

impl Downstream {
    pub fn new(
        frontend: Arc<Frontend>,
        destination: Arc<Destination>,
        peer: SocketAddr,
        original: Option<Rc<Original>>,
    ) -> Rc<Downstream> {
        Rc::new_cyclic(|weak| Downstream {
            slot: DOWNSTREAMS.with_borrow_mut(|downstreams| {
                downstreams.entry(Arc::as_ptr(&destination)).or_default().insert(weak.clone())
            }),
            outage: destination.outage().into(),
            frontend,
            destination,
            peer,
            opened: Instant::now(),
            has_new_rules: true.into(),
            is_frozen: Cell::default(),
            is_tunnel: Cell::default(),
            stream_head: RefCell::default(),
            original,
            exchanges: RefCell::new(Slab::with_capacity(1)),
            holds: Holds::default(),
            fate: Cell::new(Outcome::Abandoned),
            held_at_accept: Cell::default(),

            draining: Cell::default(),
            must_close: Cell::default(),
            waker: RefCell::new(Waker::noop().clone()),
        })
    }

    /// Where its traffic goes now.
    pub fn upstream(&self) -> Arc<Upstream> {
        match &self.original {
            Some(original) => original.upstream.borrow().clone(),
            None => self.destination.snapshot.load().upstream.clone(),
        }
    }

    pub fn caller(&self) -> Option<&Caller> {
        self.original.as_ref().map(|original| &*original.caller)
    }

    /// What rules can see of the connection itself.
    pub fn traffic(&self) -> Traffic<'_> {
        Traffic { opened: Some(self.opened), ..Traffic::connection(self.peer.ip()).by(self.caller()) }
    }

    pub fn close_unused_upstream(&self) {
        self.original.iter().for_each(|original| original.close_first());
    }

    pub async fn connect(&self, upstream: &Upstream, offers: &[Offer<'_>]) -> Result<Socket, Abort> {
        let mut first = match &self.original {
            Some(original) => original.take_first().await.transpose().map_err(|error| self.dial_failed(error))?,
            None => None,
        };
        // An HTTP/2 caller may have waited for long before its first request.
        first.take_if(|first| upstream.config.scheme.protocol() == Protocol::Http && first.has_just_left());
        let (own_listener, mut has_waited) =
            (self.frontend.address.address().filter(|_| self.original.is_none()), false);
        loop {
            match upstream.dial(first.take(), own_listener, offers).await {
                // A failure here would be blamed on the upstream, so the caller waits, as those in the kernel's queue do.
                Err(DialError::Connect(error)) if descriptors::are_exhausted(&error) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        let what = "tarpit is out of descriptors, so calls wait: raise `ulimit -n`";
                        self.destination.report("out_of_descriptors", what);
                    }
                    tokio::time::sleep(DESCRIPTOR_RETRY).await;
                }
                dialled => return dialled.map_err(|error| self.dial_failed(error)),
            }
        }
    }

    /// UDP cannot try several addresses, so it takes an IPv4 one if there is any, as a listener does.
    pub async fn connect_udp(&self) -> Result<udp::Upstream, Abort> {
        let connected = self.upstream().addresses().await.map_err(DialError::Dns).and_then(|addresses| {
            let address = addresses
                .into_iter()
                .min_by_key(SocketAddr::is_ipv6)
                .ok_or(DialError::Dns("it has no address".into()))?;
            udp::Upstream::connect(address, &self.destination.descriptors).map_err(DialError::Connect)
        });
        connected.map_err(|error| self.dial_failed(error))
    }

    fn dial_failed(&self, error: DialError) -> Abort {
        let abort = self.destination.upstream_failed(error.cause(), error);
        match self.original.as_ref().is_some_and(|original| !original.is_proxy_client) {
            // The program believes that it talks to the server itself, and a server that is down sends no 502.
            true => Abort { ending: Ending::like(End::Reset, Scope::Connection), ..abort },
            false => abort,
        }
    }

    pub fn outage(&self) -> Option<Outage> {
        self.outage.get().or(self.is_frozen.get().then_some(Outage::Blackhole))
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        if self.is_frozen.replace(is_frozen) != is_frozen {
            self.note_causes();
        }
    }

    fn note_causes(&self) {
        let exchanges = self.exchanges.borrow();
        exchanges.iter().filter_map(|(_, exchange)| exchange.upgrade()).for_each(|exchange| exchange.note_cause());
    }

    /// How the connection has to end now, whatever it is doing.
    pub fn cut(&self) -> Option<End> {
        (self.outage() == Some(Outage::Refuse)).then_some(End::Reset).or(self.must_close.get().then_some(End::Fin))
    }

    pub fn is_draining(&self) -> bool {
        self.draining.get()
    }

    pub fn is_idle(&self) -> bool {
        self.exchanges.borrow().is_empty()
    }

    pub fn set_waker(&self, waker: &Waker) {
        self.waker.borrow_mut().clone_from(waker);
    }

    /// Makes the connection's task look again, unless `running` is that task.
    pub fn wake(&self, running: &Waker) {
        let waker = self.waker.borrow();
        if !waker.will_wake(running) {
            waker.wake_by_ref();
        }
    }

    pub fn trace(&self, event: impl FnOnce() -> Event) {
        if let Some(tap) = &self.destination.readers.tap {
            let _ = tap.try_send(Trace {
                port: self.frontend.address.port(),
                peer: self.peer,
                at: Instant::now(),
                event: event(),
            });
        }
    }

    fn receive(&self, notice: Notice) {
        match notice {
            Notice::Drain => self.draining.set(true),
            Notice::Close => self.must_close.set(true),
            Notice::NewRules => self.has_new_rules.set(true),
            // A reset is not taken back.
            Notice::Outage(_) if self.outage() == Some(Outage::Refuse) => {}
            Notice::Outage(outage) => {
                self.outage.set(outage);
                self.note_causes();
            }
        }
        self.wake(Waker::noop());
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        let key = Arc::as_ptr(&self.destination);
        let _ = DOWNSTREAMS.try_with(|downstreams| {
            let mut downstreams = downstreams.borrow_mut();
            if downstreams.get_mut(&key).is_some_and(|slab| slab.try_remove(self.slot).is_some() && slab.is_empty()) {
                downstreams.remove(&key);
            }
        });
    }
}
