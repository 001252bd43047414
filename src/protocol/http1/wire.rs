//! What hyper reads from and writes to. It also puts on the wire what hyper would leave out, and holds back what
//! hyper would add, so that the peer sees only what the other side really sent.

use std::cell::{Cell, RefCell};
use std::io;
use std::io::IoSlice;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

use hyper::rt::{Read, ReadBufCursor, Write};

use super::target;
use super::target::Position;
use crate::fault::{Abort, Body, Source};
use crate::net::Socket;

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
/// How hyper's own answer to a malformed head ends, and how it must end to say that it is ours.
const REFUSAL_ENDS: [&[u8]; 2] = [b"length: 0\r\n\r\n", b"length: 0\r\nx-tarpit-error: malformed_request\r\n\r\n"];

const FIRST_BUFFER_SIZE: usize = 8 << 10;

pub struct Wire {
    pub socket: Socket,
    /// Why the message being written was cut short.
    pub abort: Cell<Option<Box<Abort>>>,
    /// Set when a read has to wait, which means that hyper itself will see the peer leave.
    pub awaits_input: Cell<bool>,
    /// Set once a read was large enough to make hyper's buffer grow. It never shrinks by itself.
    pub has_grown: Cell<bool>,
    /// Set while a caller is owed nothing, so that whatever hyper writes is a refusal of its own.
    pub owes_nothing: Cell<bool>,
    /// On a caller's connection.
    pub position: Cell<Position>,
    /// A server may answer and close without reading the request, and the answer must not be lost to the failed write.
    reads_on_after_failed_write: bool,
    /// Goes out before hyper's next bytes.
    inserted: RefCell<Vec<u8>>,
    skips_continue: Cell<bool>,
    skipped: Cell<&'static [u8]>,
    /// hyper may be holding bytes that it has not passed on.
    unflushed: Cell<bool>,
    flush_is_awaited: Cell<bool>,
    takes_everything: Cell<bool>,
    upload: RefCell<Weak<RefCell<Body>>>,
}

impl Wire {
    pub fn new(socket: Socket, is_upstream: bool) -> Rc<Wire> {
        Rc::new(Wire {
            socket,
            abort: Cell::default(),
            awaits_input: Cell::default(),
            has_grown: Cell::default(),
            owes_nothing: Cell::new(!is_upstream),
            reads_on_after_failed_write: is_upstream,
            position: Cell::new(if is_upstream { Position::Elsewhere } else { Position::Start }),
            inserted: RefCell::default(),
            skips_continue: Cell::default(),
            skipped: Cell::default(),
            unflushed: Cell::default(),
            flush_is_awaited: Cell::default(),
            takes_everything: Cell::default(),
            upload: RefCell::default(),
        })
    }

    /// hyper leaves a body alone while it cannot write, and an HTTP/2 stream has to be told that it is held up.
    pub fn watch_upload(&self, body: Body) -> Body {
        let shared = Rc::new(RefCell::new(body));
        self.upload.replace(Rc::downgrade(&shared));
        Body::new(shared)
    }

    pub fn is_uploading(&self) -> bool {
        self.upload.borrow().strong_count() > 0 || !self.is_flushed()
    }

    pub fn hold_upload_if_blocked(&self, cx: &mut Context<'_>) {
        if self.socket.is_write_blocked() {
            self.upload.borrow().upgrade().inspect(|body| body.borrow_mut().poll_held(cx));
        }
    }

    pub fn insert(&self, bytes: &[u8]) {
        self.inserted.borrow_mut().extend_from_slice(bytes);
    }

    /// hyper is about to write `expected`. Only sound once [`Wire::poll_flushed`] is ready.
    pub fn replace(&self, expected: &'static [u8], with: &[u8]) {
        self.skipped.set(expected);
        self.insert(with);
    }

    /// hyper says `100 Continue` as soon as a body is read, but that is the upstream's to say.
    pub fn skip_continue(&self) {
        self.skips_continue.set(true);
    }

    /// hyper hands over an upgraded connection without waiting for its last write, so that write must not fail.
    pub fn take_everything(&self) {
        self.takes_everything.set(true);
    }

    pub fn note_idle(&self) {
        self.owes_nothing.set(!self.unflushed.get());
    }

    /// Says that hyper has been given bytes since its last write.
    pub fn expect_flush(&self) {
        self.unflushed.set(true);
    }

    pub fn is_flushed(&self) -> bool {
        !self.unflushed.get()
    }

    /// Ready when all that hyper was given is in the socket. Must be polled from hyper's own task.
    pub fn poll_flushed(&self) -> Poll<()> {
        self.flush_is_awaited.set(self.unflushed.get());
        if self.unflushed.get() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub fn poll_send_inserted(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inserted = self.inserted.borrow_mut();
        while !inserted.is_empty() {
            let sent = ready!(self.socket.poll_write(cx, &[IoSlice::new(&inserted)]))?;
            inserted.drain(..sent);
        }
        Poll::Ready(Ok(()))
    }

    fn write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.unflushed.set(true);
        let first = pieces.first().map_or(&[][..], |first| first);
        if self.skips_continue.take() && first.starts_with(CONTINUE) {
            return Poll::Ready(Ok(CONTINUE.len()));
        }
        let skipped = self.skipped.take();
        if !skipped.is_empty() && first.starts_with(skipped) {
            return Poll::Ready(Ok(skipped.len()));
        }
        if let Some(refusal) = self.owes_nothing.take().then(|| first.strip_suffix(REFUSAL_ENDS[0])).flatten() {
            self.insert(&[refusal, REFUSAL_ENDS[1]].concat());
            return Poll::Ready(Ok(first.len()));
        }
        if self.takes_everything.get() {
            self.insert(first);
            return Poll::Ready(Ok(first.len()));
        }
        ready!(self.poll_send_inserted(cx))?;
        self.socket.poll_write(cx, pieces)
    }

    fn flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_inserted(cx))?;
        ready!(self.socket.poll_flush(cx))?;
        self.unflushed.set(false);
        if self.flush_is_awaited.take() {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn unless_reading_on<T>(&self, polled: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        match polled {
            Poll::Ready(Err(_)) if self.reads_on_after_failed_write => Poll::Pending,
            polled => polled,
        }
    }
}

pub struct Io(pub Rc<Wire>);

impl Read for Io {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let mut position = self.0.position.get();
        let polled = self.0.socket.poll_read_cursor(cx, cursor, |bytes| {
            self.0.has_grown.update(|so_far| so_far || bytes.len() >= FIRST_BUFFER_SIZE);
            target::escape(&mut position, bytes)
        });
        self.0.position.set(position);
        self.0.awaits_input.set(polled.is_pending());
        polled
    }
}

impl Write for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.unless_reading_on(self.0.write(cx, pieces))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this only once its own buffer is empty.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.unless_reading_on(self.0.flush(cx))
    }

    /// How the connection ends is decided after hyper is done with it.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.flush(cx)
    }
}
