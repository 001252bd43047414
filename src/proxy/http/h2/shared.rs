//! What the streams of one HTTP/2 connection share with the task that drives it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use crate::net::Socket;

/// The connection's receive window, before what held streams have parked.
pub const BASE_WINDOW: u32 = 4 << 20;
const MAX_WINDOW: usize = i32::MAX as usize;

pub struct Shared {
    pub socket: Socket,
    driver: RefCell<Waker>,
    /// Bytes that held streams have received. The window grows by as much, so that they do not block the others.
    parked: Cell<usize>,
    window_is_stale: Cell<bool>,
    flushes: Cell<u64>,
    awaiting_flush: RefCell<Vec<Waker>>,
}

impl Shared {
    pub fn new(socket: Socket) -> Rc<Shared> {
        Rc::new(Shared {
            socket,
            driver: RefCell::new(Waker::noop().clone()),
            parked: Cell::default(),
            window_is_stale: Cell::default(),
            flushes: Cell::default(),
            awaiting_flush: RefCell::default(),
        })
    }

    pub fn change_parked(&self, before: usize, after: usize) {
        if before != after {
            self.parked.update(|parked| parked + after - before);
            self.window_is_stale.set(true);
            self.driver.borrow().wake_by_ref();
        }
    }

    /// Resolves when every frame queued so far is in the socket. A reset would discard those that are not.
    pub async fn flushed(&self) {
        let before = self.flushes.get();
        poll_fn(|cx| {
            if self.flushes.get() != before {
                return Poll::Ready(());
            }
            self.awaiting_flush.borrow_mut().push(cx.waker().clone());
            self.driver.borrow().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    /// The driver is about to poll the connection. Returns the receive window, if that has to change.
    pub fn before_poll(&self, driver: &Waker) -> Option<u32> {
        self.driver.borrow_mut().clone_from(driver);
        self.window_is_stale.take().then(|| (BASE_WINDOW as usize + self.parked.get()).min(MAX_WINDOW) as u32)
    }

    /// Returns whether the poll wrote all that was queued.
    pub fn after_poll(&self) -> bool {
        let has_flushed = !self.socket.is_write_blocked();
        if has_flushed {
            self.release_waiters();
        }
        has_flushed
    }

    fn release_waiters(&self) {
        self.flushes.update(|flushes| flushes + 1);
        self.awaiting_flush.take().into_iter().for_each(Waker::wake);
    }
}
