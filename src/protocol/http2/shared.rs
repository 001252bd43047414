//! What the streams of one HTTP/2 connection share with the task that drives it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use super::frames::Frames;

pub struct Shared {
    pub frames: Rc<Frames>,
    driver: RefCell<Waker>,

    flushes: Cell<u64>,
    awaiting_flush: RefCell<Vec<Waker>>,
}

impl Shared {
    pub fn new(frames: Rc<Frames>) -> Rc<Shared> {
        Rc::new(Shared {
            frames,
            driver: RefCell::new(Waker::noop().clone()),

            flushes: Cell::default(),
            awaiting_flush: RefCell::default(),
        })
    }

    /// Lets the peer send so many more bytes on a stream.
    pub fn grant(&self, stream: u32, bytes: u32) {
        self.frames.grant(stream, bytes);
        self.driver.borrow().wake_by_ref();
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
        let has_flushed = !self.frames.socket.is_write_blocked();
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
