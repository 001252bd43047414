//! Whoever makes exchanges, as they and the rest of the process see it: an accepted connection, or a spool's courier.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use super::Proxy;
use super::exchange::Exchange;
use super::hold::Holds;
use super::trace::{Event, Trace};
use super::worker::Workers;
use crate::fault::Outage;
use crate::metrics::Outcome;
use crate::net::{End, Instant};

thread_local! {
    /// This worker's callers, by proxy.
    static CALLERS: RefCell<HashMap<*const Proxy, Slab<Weak<Caller>>>> = RefCell::default();
}

pub struct Caller {
    pub proxy: Arc<Proxy>,
    pub peer: SocketAddr,
    pub exchanges: RefCell<Slab<Weak<Exchange>>>,
    /// Of all its exchanges together.
    pub holds: Holds,
    /// How exchanges count that go down with the connection.
    pub fate: Cell<Outcome>,
    /// From when until when, if the caller had spoken by then. An exchange that was waiting counts from the start.
    pub held_at_accept: Cell<Option<(Instant, Instant)>>,
    outage: Cell<Option<Outage>>,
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
pub async fn notify(workers: &Workers, proxy: &Arc<Proxy>, notice: Notice) {
    let proxy = proxy.clone();
    let tell = move || {
        CALLERS.with_borrow(|callers| {
            let callers = callers.get(&Arc::as_ptr(&proxy)).into_iter().flatten();
            callers.filter_map(|(_, caller)| caller.upgrade()).for_each(|caller| caller.receive(notice));
        });
    };
    workers.on_each(tell).await;
}

impl Caller {
    pub fn new(proxy: Arc<Proxy>, peer: SocketAddr) -> Rc<Caller> {
        Rc::new_cyclic(|weak| Caller {
            slot: CALLERS
                .with_borrow_mut(|callers| callers.entry(Arc::as_ptr(&proxy)).or_default().insert(weak.clone())),
            proxy,
            peer,
            exchanges: RefCell::new(Slab::with_capacity(1)),
            holds: Holds::default(),
            fate: Cell::new(Outcome::Abandoned),
            held_at_accept: Cell::default(),
            outage: Cell::default(),
            draining: Cell::default(),
            must_close: Cell::default(),
            waker: RefCell::new(Waker::noop().clone()),
        })
    }

    pub fn outage(&self) -> Option<Outage> {
        self.outage.get()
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

    /// On HTTP/1, which has one at a time.
    pub fn only_exchange(&self) -> Option<Rc<Exchange>> {
        self.exchanges.borrow().iter().find_map(|(_, exchange)| exchange.upgrade())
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
        if let Some(tap) = &self.proxy.tap {
            let proxy = self.proxy.setup.load().address.port();
            let _ = tap.try_send(Trace { proxy, peer: self.peer, at: Instant::now(), event: event() });
        }
    }

    fn receive(&self, notice: Notice) {
        match notice {
            Notice::Drain => self.draining.set(true),
            Notice::Close => self.must_close.set(true),
            Notice::NewRules => {}
            // A reset is not taken back.
            Notice::Outage(_) if self.outage() == Some(Outage::Refuse) => {}
            Notice::Outage(outage) => {
                self.outage.set(outage);
                let exchanges = self.exchanges.borrow();
                exchanges
                    .iter()
                    .filter_map(|(_, exchange)| exchange.upgrade())
                    .for_each(|exchange| exchange.note_cause());
            }
        }
        self.wake(Waker::noop());
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        let key = Arc::as_ptr(&self.proxy);
        let _ = CALLERS.try_with(|callers| {
            let mut callers = callers.borrow_mut();
            if callers.get_mut(&key).is_some_and(|slab| slab.try_remove(self.slot).is_some() && slab.is_empty()) {
                callers.remove(&key);
            }
        });
    }
}
