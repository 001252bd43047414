//! A non-blocking TCP connection that is used through shared references.

use std::cell::{Cell, RefCell};
use std::io;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv, send, sendmsg};
use socket2::TcpKeepalive;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, ReadBuf};

use super::descriptors::{Account, Descriptor};
use super::intake::Intake;
use super::outflow::{Outflow, SHORT_QUEUE};
use super::sys::PeerSocket;
use super::{Instant, Spliced, sys};

/// Copying this much costs less than a vectored write does.
const JOIN_UP_TO: usize = 2 << 10;

const MIN_LOOK_INTERVAL: Duration = Duration::from_millis(25);
const MAX_LOOK_INTERVAL: Duration = Duration::from_millis(500);

const QUEUE_REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The most that Linux allows. A probe is to draw a reset, not to give up on a slow network.
const MAX_PROBES: u32 = 127;

pub struct Tcp {
    fd: AsyncFd<socket2::Socket>,
    /// From its first large read.
    intake: RefCell<Option<Box<Intake>>>,
    /// From when [`SHORT_QUEUE`] bytes have been written, which `written` counts until then.
    outflow: RefCell<Option<Box<Outflow>>>,
    written: Cell<usize>,
    _rationed: Descriptor,
}

/// A connect that has begun, and is not yet tied to a thread.
pub struct Dialling {
    socket: socket2::Socket,
    descriptor: Descriptor,
}

impl Dialling {
    pub fn begin(
        address: impl Into<socket2::SockAddr>,
        source: Option<IpAddr>,
        account: &Account,
    ) -> io::Result<Dialling> {
        let descriptor = Descriptor::for_upstream(account)?;
        let address = address.into();
        let socket = sys::new_socket(address.domain())?;
        source.map(|source| socket.bind(&SocketAddr::new(source, 0).into())).transpose()?;
        match socket.connect(&address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Dialling { socket, descriptor }),
        }
    }

    /// Blocks for up to `wait`, and returns `None` if it is still under way then. A failure is given only once.
    pub fn outcome(&self, wait: Duration) -> Option<io::Result<()>> {
        let mut watched = [PollFd::new(&self.socket, PollFlags::OUT)];
        poll(&mut watched, Timespec::try_from(wait).ok().as_ref()).ok().filter(|ready| *ready > 0)?;
        let error = watched[0].revents().contains(PollFlags::ERR).then(|| self.socket.take_error().ok()?).flatten();
        // A reset comes after a connect that succeeded.
        Some(error.filter(|error| error.kind() != io::ErrorKind::ConnectionReset).map_or(Ok(()), Err))
    }
}

impl Tcp {
    pub fn new(socket: socket2::Socket, descriptor: Descriptor) -> io::Result<Tcp> {
        let fd = sys::register(socket, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Tcp {
            fd,
            intake: RefCell::default(),
            outflow: RefCell::default(),
            written: Cell::default(),
            _rationed: descriptor,
        })
    }

    pub async fn connect(Dialling { socket, descriptor }: Dialling) -> io::Result<Tcp> {
        let tcp = Tcp::new(socket, descriptor)?;
        // On the same machine, the handshake is over by now.
        if tcp.raw().peer_addr().is_ok() {
            return Ok(tcp);
        }
        tcp.fd.writable().await?.retain_ready();
        tcp.raw().take_error()?.map_or(Ok(tcp), Err)
    }

    pub fn raw(&self) -> &socket2::Socket {
        self.fd.get_ref()
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining().min(self.max_read());
        // SAFETY: `recv` only writes initialised bytes.
        let space = unsafe { &mut buffer.unfilled_mut()[..room] };
        // A short read has emptied the socket, which saves the call that would only find that out.
        let read = ready!(self.poll_receive(cx, room, || Ok(recv(self.raw(), &mut *space, RecvFlags::empty())?.1)))?;
        // SAFETY: `recv` initialised that many bytes.
        unsafe { buffer.assume_init(read) };
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }

    /// `None` where this connection may not take in much at once, or no pipe is free.
    pub fn poll_splice_in(&self, cx: &mut Context<'_>) -> Option<Poll<io::Result<Spliced>>> {
        let mut spliced = (self.max_read() == usize::MAX).then(Spliced::new)??;
        let filled = self.poll_receive(cx, 0, || match spliced.fill_from(self.raw()) {
            // Splicing stops at urgent data, which only a read gets past.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                recv(self.raw(), &mut [0], RecvFlags::PEEK)?;
                Err(io::ErrorKind::Unsupported.into())
            }
            filled => filled,
        });
        Some(filled.map_ok(|_| spliced))
    }

    pub fn poll_splice_out(self: &Rc<Self>, cx: &mut Context<'_>, spliced: &mut Spliced) -> Poll<io::Result<usize>> {
        self.poll_send(cx, || spliced.drain_into(self.raw()))
    }

    pub fn poll_write(self: &Rc<Self>, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.poll_send(cx, || Ok(self.send(pieces)?))
    }

    fn max_read(&self) -> usize {
        self.intake.borrow().as_ref().map_or(usize::MAX, |intake| intake.max_read())
    }

    /// Fewer bytes than `enough` mean that the socket is empty.
    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        enough: usize,
        mut receive: impl FnMut() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let mut intake = self.intake.borrow_mut();
        loop {
            let Poll::Ready(mut readiness) = self.fd.poll_read_ready(cx)? else {
                intake.iter_mut().for_each(|intake| intake.note_drained());
                return Poll::Pending;
            };
            let Ok(result) = readiness.try_io(|_| receive()) else { continue };
            let read = result?;
            if 0 < read && read < enough {
                readiness.clear_ready();
            }
            if read >= Intake::LARGE_READ {
                intake.get_or_insert_with(|| Box::new(Intake::new())).note_read(read, self.raw());
            }
            return Poll::Ready(Ok(read));
        }
    }

    fn poll_send(
        self: &Rc<Self>,
        cx: &mut Context<'_>,
        mut send: impl FnMut() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        // A new socket has room, which the runtime would only learn at its next turn.
        let mut result = if self.written.get() == 0 { send() } else { Err(io::ErrorKind::WouldBlock.into()) };

        while result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            result = ready!(self.fd.poll_write_ready(cx))?.try_io(|_| send()).unwrap_or(result);
        }
        let sent = result?;
        let mut outflow = self.outflow.borrow_mut();
        match &mut *outflow {
            Some(outflow) => {
                if outflow.note_written(sent, self.raw()) {
                    tokio::task::spawn_local(review_queue(Rc::downgrade(self)));
                }
            }
            None if self.written.replace(self.written.get() + sent) + sent < SHORT_QUEUE => {}
            None => *outflow = Some(Box::new(Outflow::new(self.raw()))),
        }
        Poll::Ready(Ok(sent))
    }

    /// Goes through rustix, which spares each call the C library's bookkeeping for thread cancellation.
    fn send(&self, pieces: &[IoSlice<'_>]) -> rustix::io::Result<usize> {
        match pieces {
            [piece] => send(self.raw(), piece, sys::SEND_FLAGS),
            _ if pieces.iter().map(|piece| piece.len()).sum::<usize>() <= JOIN_UP_TO => {
                let mut space = [MaybeUninit::uninit(); JOIN_UP_TO];
                let mut joined = ReadBuf::uninit(&mut space);
                pieces.iter().for_each(|piece| joined.put_slice(piece));
                send(self.raw(), joined.filled(), sys::SEND_FLAGS)
            }
            _ => sendmsg(self.raw(), pieces, &mut Default::default(), sys::SEND_FLAGS),
        }
    }

    pub async fn hangup(&self) {
        sys::hangup(&self.fd).await;
    }

    /// Resolves once the peer's socket has got as far as `wanted`, even if no packet says so. The kernel shows a peer
    /// on this machine. One elsewhere is probed, and resets the connection once its kernel has given the socket up.
    pub async fn peer_reaches(&self, wanted: PeerSocket) {
        let started = Instant::now();
        let watch = async {
            let Some(mut state) = sys::peer_socket(self.raw()) else {
                self.probe(true);
                return std::future::pending().await;
            };
            while state < wanted {
                // So the moment of leaving is known to a twentieth of the wait.
                tokio::time::sleep((started.elapsed() / 20).clamp(MIN_LOOK_INTERVAL, MAX_LOOK_INTERVAL)).await;
                state = sys::peer_socket(self.raw()).unwrap_or(state);
            }
        };
        tokio::select! {
            biased;
            () = watch => {}
            _ = self.fd.ready(Interest::ERROR) => {}
        }
    }

    /// Starts or stops TCP keepalive, which finds a peer that has gone without a word.
    pub fn probe(&self, is_on: bool) {
        let every =
            TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL).with_retries(MAX_PROBES);
        let _ = if is_on { self.raw().set_tcp_keepalive(&every) } else { self.raw().set_keepalive(false) };
    }

    /// Waits until the peer has all that was written, or is gone. No event announces that, so it polls.
    pub async fn delivered(&self) {
        let mut pause = Duration::from_millis(1);
        while sys::unacknowledged(self.raw()).is_ok_and(|bytes| bytes > 0) && self.raw().peer_addr().is_ok() {
            tokio::time::sleep(pause).await;
            pause = (pause + pause / 4).min(Duration::from_millis(200));
        }
    }
}

async fn review_queue(tcp: Weak<Tcp>) -> Option<()> {
    loop {
        tokio::time::sleep(QUEUE_REVIEW_INTERVAL).await;
        let tcp = tcp.upgrade()?;
        tcp.outflow.borrow_mut().as_mut()?.review(tcp.raw()).then_some(())?;
    }
}
