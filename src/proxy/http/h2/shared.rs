//! What the streams of one HTTP/2 connection share with the task that drives it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use super::window::Window;
use crate::net::Socket;

pub struct Shared {
    pub socket: Socket,
    driver: RefCell<Waker>,
    pub window: RefCell<Window>,
    flushes: Cell<u64>,
    awaiting_flush: RefCell<Vec<Waker>>,
}

impl Shared {
    pub fn new(socket: Socket) -> Rc<Shared> {
        Rc::new(Shared {
            socket,
            driver: RefCell::new(Waker::noop().clone()),
            window: Window::new().into(),
            flushes: Cell::default(),
            awaiting_flush: RefCell::default(),
        })
    }

    /// A large transfer is being passed on as it arrives.
    pub fn note_flow(&self) {
        let mut window = self.window.borrow_mut();
        if !std::mem::replace(&mut window.has_flowed, true) && !window.is_wide() {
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

    /// The driver is about to poll the connection.
    pub fn before_poll(&self, driver: &Waker) {
        self.driver.borrow_mut().clone_from(driver);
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
