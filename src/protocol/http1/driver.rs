//! Runs hyper's side of an upstream connection within whichever task is waiting for it.
//!
//! hyper talks to that side through channels, which would wake the task that has just used them. So the connection has
//! a waker of its own, which notes that there is work, and wakes the task only from outside.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};

use super::MAX_HEADERS;
use super::body::Outgoing;
use super::wire::{Io, Wire};
use crate::fault::Body;
use crate::net::End;
use crate::protocol::http::MAX_HEAD_SIZE;
use crate::relay::finish;

type Hyper = Connection<Io, Outgoing<Body>>;

pub struct Driver {
    pub wire: Rc<Wire>,
    /// `None` once it has ended.
    connection: RefCell<Option<Box<Hyper>>>,
    signal: Arc<Signal>,
    waker: Waker,
    /// Set once a task of its own runs it, since an upload has outlasted the wait for the answer.
    task: Cell<Option<tokio::task::AbortHandle>>,
    has_task: Cell<bool>,
}

#[derive(Default)]
struct Signal {
    has_work: AtomicBool,
    is_muted: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_work.store(true, Relaxed);
        if !self.is_muted.load(Relaxed) {
            self.task.wake();
        }
    }
}

impl Driver {
    pub fn start(wire: Rc<Wire>, keeps_case: bool) -> Option<(Rc<Driver>, SendRequest<Outgoing<Body>>)> {
        let handshake = Builder::new()
            .preserve_header_case(keeps_case)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_SIZE)
            .max_buf_size(MAX_HEAD_SIZE)
            .handshake(Io(wire.clone()));
        // HTTP/1 has no handshake on the wire, so this neither waits nor fails.
        let (sender, connection) = handshake.now_or_never()?.ok()?;
        let signal = Arc::new(Signal { has_work: true.into(), ..Signal::default() });
        let (waker, connection, (task, has_task)) =
            (signal.clone().into(), Some(Box::new(connection)).into(), Default::default());
        Some((Rc::new(Driver { wire, connection, signal, waker, task, has_task }), sender))
    }

    pub fn is_detached(&self) -> bool {
        self.has_task.get()
    }

    pub fn has_ended(&self) -> bool {
        self.connection.borrow().is_none()
    }

    /// For a use of hyper's channels that [`Driver::drive`] will follow.
    pub fn quietly<T>(&self, work: impl FnOnce() -> T) -> T {
        self.signal.is_muted.store(!self.has_task.get(), Relaxed);
        let result = work();
        self.signal.is_muted.store(false, Relaxed);
        result
    }

    /// Polls one of hyper's channels, and does the connection's work if the channel has nothing yet.
    pub fn poll<T>(&self, cx: &mut Context<'_>, mut channel: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        if self.has_task.get() {
            return channel(cx);
        }
        // Only the connection fills the channel, and the connection wakes the task.
        let mut look = || self.quietly(|| channel(&mut Context::from_waker(Waker::noop())));
        let polled = look();
        if polled.is_ready() {
            return polled;
        }
        self.run(cx);
        look()
    }

    /// Does whatever work there is, and has the task woken for more.
    pub fn drive(&self, cx: &mut Context<'_>) {
        if !self.has_task.get() {
            self.run(cx);
        }
    }

    /// From now on it runs by itself. `on_end` is called if the connection ends.
    pub fn detach(self: &Rc<Self>, on_end: impl FnOnce() + 'static) {
        if !self.has_task.replace(true) {
            let driver = self.clone();
            let task = tokio::task::spawn_local(async move {
                std::future::poll_fn(|cx| {
                    driver.run(cx);
                    if driver.has_ended() { Poll::Ready(()) } else { Poll::Pending }
                })
                .await;
                on_end();
            });
            self.task.set(Some(task.abort_handle()));
        }
    }

    /// Takes hyper off the connection, unless that has ended or runs by itself.
    pub fn give_up_wire(&self) -> Option<Rc<Wire>> {
        let connection = self.connection.borrow_mut().take_if(|_| !self.has_task.get())?;
        self.wire.socket.unread(&connection.into_parts().read_buf);
        Some(self.wire.clone())
    }

    pub fn close(&self) {
        self.task.take().inspect(tokio::task::AbortHandle::abort);
        if self.connection.take().is_some() {
            self.wire.socket.abandon(End::Fin);
        }
    }

    fn run(&self, cx: &mut Context<'_>) {
        self.signal.task.register(cx.waker());
        // Once more for what hyper has asked of itself, and then other tasks get their turn.
        for is_last in [false, true] {
            if !self.signal.has_work.load(Relaxed) {
                return;
            }
            self.signal.has_work.store(false, Relaxed);
            self.signal.is_muted.store(!is_last, Relaxed);
            self.step();
            self.signal.is_muted.store(false, Relaxed);
        }
    }

    fn step(&self) {
        let (cx, wire) = (&mut Context::from_waker(&self.waker), &self.wire);
        let ended = self.connection.borrow_mut().take_if(|connection| Pin::new(&mut **connection).poll(cx).is_ready());
        let Some(unread) = ended.map(|connection| connection.into_parts().read_buf) else {
            return wire.hold_upload_if_blocked(cx);
        };
        let abort = wire.abort.take();
        match &abort {
            Some(abort) => finish(wire.socket.clone(), abort.ending.end()),
            // After an upgrade, these are the tunnel's first bytes.
            None => wire.socket.unread(&unread),
        }
        wire.abort.set(abort);
    }
}
