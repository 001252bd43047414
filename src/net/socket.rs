//! One end of a connection, plain or TLS. Clones share it, so that a fault can reach what hyper is reading from.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::io;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::tcp::Dialling;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::read_ahead::ReadAhead;
use super::sys::PeerSocket;
use super::tcp::Tcp;
use super::{Spliced, sys};

const READ_AHEAD_STEP: usize = 16 << 10;
/// How long a closing connection waits for a silent peer to close too.
const LINGER: Duration = Duration::from_secs(2);
/// How long it waits for a peer that keeps sending.
const MAX_LINGER: Duration = Duration::from_secs(30);

/// How a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Fin,
    Reset,
}

#[derive(Clone)]
pub struct Socket(Rc<Shared>);

struct Shared {
    tcp: Rc<Tcp>,
    tls: OnceCell<Box<RefCell<TlsStream<Socket>>>>,
    /// A TLS handshake owns the incoming bytes.
    handshaking: Cell<bool>,
    tls_failure: Cell<Option<Box<str>>>,
    ahead: RefCell<ReadAhead>,
    hangup: Watch,
    hidden_fin: Watch,
    close: Watch,
    peer_end: Cell<Option<End>>,
    /// Reading has reached the end; `peer_end` alone may be known earlier.
    exhausted: Cell<bool>,
    abandoned: Cell<bool>,
    write_blocked: Cell<bool>,
    bytes_read: Cell<u64>,
    bytes_written: Cell<u64>,
}

/// A wait for an event on the connection, which is begun when it is first polled.
#[derive(Default)]
struct Watch(RefCell<Option<Pin<Box<dyn Future<Output = ()>>>>>);

impl Watch {
    fn poll(&self, cx: &mut Context<'_>, tcp: &Rc<Tcp>, event: impl AsyncFnOnce(&Tcp) + 'static) -> Poll<()> {
        let mut watch = self.0.borrow_mut();
        let begin = || -> Pin<Box<dyn Future<Output = ()>>> {
            let tcp = tcp.clone();
            Box::pin(async move { event(&tcp).await })
        };
        ready!(watch.get_or_insert_with(begin).as_mut().poll(cx));
        *watch = Some(Box::pin(poll_fn(|_| Poll::Ready(()))));
        Poll::Ready(())
    }
}

impl Socket {
    pub(super) fn new(tcp: Rc<Tcp>) -> Socket {
        Socket(Rc::new(Shared {
            tcp,
            tls: OnceCell::new(),
            handshaking: Cell::default(),
            tls_failure: Cell::default(),
            ahead: RefCell::default(),
            hangup: Watch::default(),
            hidden_fin: Watch::default(),
            close: Watch::default(),
            peer_end: Cell::default(),
            exhausted: Cell::default(),
            abandoned: Cell::default(),
            write_blocked: Cell::default(),
            bytes_read: Cell::default(),
            bytes_written: Cell::default(),
        }))
    }

    pub async fn dialled(dialling: Dialling) -> io::Result<Socket> {
        Ok(Socket::new(Rc::new(Tcp::connect(dialling).await?)))
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.tcp.raw().local_addr().ok()?.as_socket()
    }

    /// Whether the peer's certificate has this name.
    pub fn is_certified_as(&self, name: &str) -> bool {
        let check = || {
            let tls = self.0.tls.get()?.borrow();
            let certificate = ParsedCertificate::try_from(tls.get_ref().1.peer_certificates()?.first()?).ok()?;
            verify_server_name(&certificate, &ServerName::try_from(name).ok()?).ok()
        };
        check().is_some()
    }

    pub fn has_tls(&self) -> bool {
        self.0.tls.get().is_some()
    }

    pub async fn accept_tls(&self, config: Arc<rustls::ServerConfig>) -> io::Result<()> {
        self.secure(async |raw| Ok(TlsAcceptor::from(config).accept(raw).await?.into())).await
    }

    pub async fn connect_tls(&self, config: Arc<rustls::ClientConfig>, name: ServerName<'static>) -> io::Result<()> {
        self.secure(async |raw| Ok(TlsConnector::from(config).connect(name, raw).await?.into())).await
    }

    async fn secure(&self, handshake: impl AsyncFnOnce(Socket) -> io::Result<TlsStream<Socket>>) -> io::Result<()> {
        let raw = Socket::new(self.0.tcp.clone());
        raw.0.ahead.swap(&self.0.ahead);
        self.0.handshaking.set(true);
        let stream = handshake(raw).await;
        self.0.handshaking.set(false);
        let stream = stream?;
        self.0.tls.get_or_init(|| Box::new(RefCell::new(stream)));
        Ok(())
    }

    /// The protocol agreed on by ALPN.
    pub fn protocol(&self) -> Option<Vec<u8>> {
        self.0.tls.get()?.borrow().get_ref().1.alpn_protocol().map(<[u8]>::to_vec)
    }

    /// Under TLS 1.3, a server's refusal of our certificate shows only at the first read.
    pub fn take_tls_failure(&self) -> Option<Box<str>> {
        self.0.tls_failure.take()
    }

    /// How the peer ended the connection, if that has been seen.
    pub fn peer_end(&self) -> Option<End> {
        self.0.peer_end.get()
    }

    /// Whether the last write or flush had to wait.
    pub fn is_write_blocked(&self) -> bool {
        self.0.write_blocked.get()
    }

    /// Bytes read and written since the last call, without TLS overhead.
    pub fn take_traffic(&self) -> (u64, u64) {
        (self.0.bytes_read.take(), self.0.bytes_written.take())
    }

    /// How much [`Socket::take_traffic`] would report as written.
    pub fn recently_written(&self) -> u64 {
        self.0.bytes_written.get()
    }

    pub fn has_unread(&self) -> bool {
        !self.0.ahead.borrow().bytes().is_empty()
    }

    /// Puts bytes back, to be read before any others.
    pub fn unread(&self, bytes: &[u8]) {
        self.0.ahead.borrow_mut().push_front(bytes);
    }

    /// Whether the stream begins with `prefix`. Consumes nothing, and decides at the first byte that differs.
    pub fn poll_starts_with(&self, cx: &mut Context<'_>, prefix: &[u8]) -> Poll<bool> {
        let judge = |bytes: &[u8]| (!prefix.starts_with(bytes) || bytes == prefix).then(|| bytes.starts_with(prefix));
        self.poll_peek(cx, judge).map(|agrees| agrees == Some(true))
    }

    /// Reads ahead until `judge` has seen enough, and consumes nothing. `judge` must decide within some bound. Returns
    /// `None` if the stream ends first.
    pub fn poll_peek<T>(&self, cx: &mut Context<'_>, mut judge: impl FnMut(&[u8]) -> Option<T>) -> Poll<Option<T>> {
        loop {
            let verdict = judge(self.0.ahead.borrow_mut().contiguous());
            if verdict.is_some() || !ready!(self.poll_read_ahead(cx)) {
                return Poll::Ready(verdict);
            }
        }
    }

    /// Resolves when the peer has ended the connection. A FIN waits behind unread data, so this reads ahead.
    pub fn poll_gone(&self, cx: &mut Context<'_>) -> Poll<End> {
        loop {
            if let Some(end) = self.peer_end() {
                return Poll::Ready(end);
            }
            if self.0.handshaking.get() {
                return self.poll_hangup(cx);
            }
            if !self.0.ahead.borrow_mut().may_grow(cx) {
                return self.poll_hidden_fin(cx);
            }
            if ready!(self.poll_read_ahead(cx)) {
                // The usual reader may have been waiting for these very bytes.
                cx.waker().wake_by_ref();
            }
        }
    }

    /// Like [`Socket::poll_gone`] without reading, so it misses a FIN that the peer has had no room to send.
    pub fn poll_hangup(&self, cx: &mut Context<'_>) -> Poll<End> {
        if let Some(end) = self.peer_end() {
            return Poll::Ready(end);
        }
        ready!(self.0.hangup.poll(cx, &self.0.tcp, Tcp::hangup));
        Poll::Ready(self.note_end())
    }

    /// Like [`Socket::poll_hangup`], and also finds a FIN that the peer has had no room to send. That takes polling.
    fn poll_hidden_fin(&self, cx: &mut Context<'_>) -> Poll<End> {
        if let Poll::Ready(end) = self.poll_hangup(cx) {
            return Poll::Ready(end);
        }
        ready!(
            self.0.hidden_fin.poll(cx, &self.0.tcp, async |tcp: &Tcp| tcp.peer_reaches(PeerSocket::HalfClosed).await)
        );
        Poll::Ready(self.note_end())
    }

    /// After a FIN: resolves if the peer turns out to have closed, and not only half-closed.
    pub fn poll_closed(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.close.poll(cx, &self.0.tcp, async |tcp: &Tcp| tcp.peer_reaches(PeerSocket::Closed).await)
    }

    /// Asks the kernel whether the peer has ended the connection, which the runtime may not have heard yet.
    pub fn has_just_left(&self) -> bool {
        let (raw, may_hide_fin) = (self.0.tcp.raw(), self.0.ahead.borrow().may_hide_fin());
        sys::has_hung_up(raw) || (may_hide_fin && sys::peer_socket(raw) > Some(PeerSocket::Open))
    }

    /// How long ago the peer's last bytes arrived, where the kernel says.
    pub fn silence(&self) -> Option<Duration> {
        sys::silence(self.0.tcp.raw())
    }

    /// How many of the bytes that were written the peer's kernel has not confirmed.
    pub fn unacknowledged(&self) -> usize {
        sys::unacknowledged(self.0.tcp.raw()).unwrap_or(0)
    }

    fn note_end(&self) -> End {
        let end = self.0.tcp.raw().take_error().ok().flatten().map_or(End::Fin, |error| end_behind(&error));
        self.0.peer_end.set(Some(end));
        end
    }

    /// Returns false at the end of the stream.
    fn poll_read_ahead(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut space = [MaybeUninit::uninit(); READ_AHEAD_STEP];
        let mut read = ReadBuf::uninit(&mut space);
        let _ = ready!(self.poll_transport(cx, &mut read));
        self.0.ahead.borrow_mut().push_back(read.filled());
        Poll::Ready(!read.filled().is_empty())
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.has_unread() {
            self.0.ahead.borrow_mut().read(into);
            return Poll::Ready(Ok(()));
        }
        self.poll_transport(cx, into)
    }

    /// Like [`Socket::poll_read`] without a copy, for bytes that go to `to`. `None` means that a read has to do it.
    pub fn poll_splice_in(&self, cx: &mut Context<'_>, to: &Socket) -> Option<Poll<Spliced>> {
        if self.has_unread() || self.0.exhausted.get() || self.0.tls.get().or(to.0.tls.get()).is_some() {
            return None;
        }
        match self.0.tcp.poll_splice_in(cx)? {
            Poll::Ready(Ok(spliced)) if spliced.len() > 0 => {
                self.0.bytes_read.update(|total| total + spliced.len() as u64);
                Some(Poll::Ready(spliced))
            }
            Poll::Ready(ended) => {
                // The kernel reports a reset only once, so the read could not find it.
                let is_refused = |error: &io::Error| {
                    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
                    matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported)
                };
                self.0
                    .peer_end
                    .update(|known| ended.err().filter(|error| !is_refused(error)).map(|_| End::Reset).or(known));
                None
            }
            Poll::Pending => Some(Poll::Pending),
        }
    }

    pub fn poll_splice_out(&self, cx: &mut Context<'_>, spliced: &mut Spliced) -> Poll<io::Result<()>> {
        while spliced.len() > 0 {
            let written = ready!(self.note_write(self.0.tcp.poll_splice_out(cx, spliced)))?;
            self.0.bytes_written.update(|total| total + written as u64);
        }
        Poll::Ready(Ok(()))
    }

    /// [`Socket::poll_read`] for hyper's buffer type. `amend` may return bytes to take the place of those that were read.
    pub fn poll_read_cursor(
        &self,
        cx: &mut Context<'_>,
        mut cursor: hyper::rt::ReadBufCursor<'_>,
        mut amend: impl FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Poll<io::Result<()>> {
        // SAFETY: `ReadBuf` never de-initialises bytes.
        let mut into = ReadBuf::uninit(unsafe { cursor.as_mut() });
        ready!(self.poll_read(cx, &mut into))?;
        if let Some(amended) = amend(into.filled()) {
            into.clear();
            self.unread(&amended);
            self.0.ahead.borrow_mut().read(&mut into);
        }
        let read = into.filled().len();
        // SAFETY: that many bytes were just filled.
        unsafe { cursor.advance(read) };
        Poll::Ready(Ok(()))
    }

    fn poll_transport(&self, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.0.exhausted.get() {
            let before = into.filled().len();
            let result = ready!(match self.0.tls.get() {
                Some(tls) => Pin::new(&mut *tls.borrow_mut()).poll_read(cx, into),
                None => self.0.tcp.poll_read(cx, into),
            });
            self.0.bytes_read.update(|total| total + (into.filled().len() - before) as u64);
            let end = match &result {
                Ok(()) if into.filled().len() > before || into.remaining() == 0 => return Poll::Ready(Ok(())),
                Ok(()) => End::Fin,
                // Many TLS peers close without `close_notify`.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => End::Fin,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.0.tls_failure.set(Some(error.to_string().into()));
                    End::Reset
                }
                Err(_) => End::Reset,
            };
            self.0.exhausted.set(true);
            if end == End::Reset {
                self.0.peer_end.set(Some(end));
                return Poll::Ready(result);
            }
            // The kernel reports a reset only once, and a write may have been told first.
            self.0.peer_end.update(|known| known.or(Some(end)));
        }
        Poll::Ready(match self.peer_end() {
            Some(End::Reset) => Err(io::ErrorKind::ConnectionReset.into()),
            _ => Ok(()),
        })
    }

    pub fn poll_write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let written = ready!(self.note_write(match self.0.tls.get() {
            Some(tls) => Pin::new(&mut *tls.borrow_mut()).poll_write_vectored(cx, pieces),
            None => self.0.tcp.poll_write(cx, pieces),
        }))?;
        self.0.bytes_written.update(|total| total + written as u64);
        Poll::Ready(Ok(written))
    }

    pub fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.note_write(match self.0.tls.get() {
            Some(tls) => Pin::new(&mut *tls.borrow_mut()).poll_flush(cx),
            None => Poll::Ready(Ok(())),
        })
    }

    /// Sends FIN after all that was written.
    pub fn poll_shutdown(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.0.tls.get() {
            Some(tls) => Pin::new(&mut *tls.borrow_mut()).poll_shutdown(cx),
            None => Poll::Ready(self.0.tcp.raw().shutdown(Shutdown::Write)),
        }
    }

    fn note_write<T>(&self, result: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.0.write_blocked.set(result.is_pending());
        if let Poll::Ready(Err(error)) = &result {
            self.0.peer_end.update(|known| known.or(Some(end_behind(error))));
        }
        result
    }

    /// Silences the connection down to its ACKs, or ends that. Does nothing where the process may not.
    pub fn drop_packets(&self, drop: bool) {
        // A peer that left during the silence will not say so again, so it has to be asked afterwards.
        self.0.tcp.probe(sys::drop_packets(self.0.tcp.raw(), drop).is_ok() && !drop);
    }

    /// Makes the connection end in RST when its last clone is dropped, whatever is still unsent.
    fn reset_on_drop(&self) {
        let _ = self.0.tcp.raw().set_linger(Some(Duration::ZERO));
    }

    /// Like [`Socket::finish`], for a peer that is owed no more bytes.
    pub fn abandon(&self, end: End) {
        self.0.abandoned.set(true);
        match end {
            End::Reset => self.reset_on_drop(),
            End::Fin if self.0.tls.get().is_some() => drop(self.poll_shutdown(&mut Context::from_waker(Waker::noop()))),
            End::Fin => {}
        }
    }

    /// The peer has said that it will send no more, so that [`Socket::finish`] need not wait for its FIN.
    pub fn expect_no_more_input(&self) {
        self.0.exhausted.set(true);
    }

    /// Prepares the connection to end as told, without losing what was written. Dropping every clone completes it.
    pub async fn finish(&self, end: End) {
        match end {
            _ if self.0.abandoned.get() || self.peer_end() == Some(End::Reset) => {}
            End::Reset => {
                self.reset_on_drop();
                let _ = poll_fn(|cx| self.poll_flush(cx)).await;
                self.0.tcp.delivered().await;
            }
            End::Fin if self.0.exhausted.get() && self.0.tls.get().is_none() => {}
            End::Fin => {
                if poll_fn(|cx| self.poll_shutdown(cx)).await.is_ok() {
                    let _ = tokio::time::timeout(MAX_LINGER, self.discard_input()).await;
                }
            }
        }
    }

    /// Closing with unread input would send RST, which can cost the peer bytes that it has not read yet.
    async fn discard_input(&self) {
        let discard = |cx: &mut Context<'_>| {
            let mut space = [MaybeUninit::uninit(); READ_AHEAD_STEP];
            let mut read = ReadBuf::uninit(&mut space);
            self.0.tcp.poll_read(cx, &mut read).map(|_| !read.filled().is_empty())
        };
        self.0.ahead.take();
        while tokio::time::timeout(LINGER, poll_fn(discard)).await == Ok(true) {}
    }
}

/// EPIPE means that the peer's FIN came first, and its reset only answered a later write.
fn end_behind(error: &io::Error) -> End {
    if error.kind() == io::ErrorKind::BrokenPipe { End::Fin } else { End::Reset }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Socket::poll_read(&self, cx, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Socket::poll_write(&self, cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Socket::poll_write(&self, cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Socket::poll_flush(&self, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Socket::poll_shutdown(&self, cx)
    }
}
