use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::unix::AsyncFd;
use tokio::time::Sleep;

use crate::net::Instant;

pub const CAN_BLACKHOLE: bool = false;
/// Rust programs ignore SIGPIPE.
pub const SEND_FLAGS: SendFlags = SendFlags::empty();

pub fn new_socket(domain: Domain) -> io::Result<Socket> {
    prepare(Socket::new(domain, Type::STREAM, None)?)
}

pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    let (socket, peer) = listener.accept()?;
    Ok((prepare(socket)?, peer))
}

fn prepare(socket: Socket) -> io::Result<Socket> {
    socket.set_nonblocking(true)?;
    // A Unix socket has no such option.
    let _ = socket.set_tcp_nodelay(true);
    Ok(socket)
}

/// A hangup behind unread data shows only once that data is read.
pub async fn hangup(_: &AsyncFd<Socket>) {
    std::future::pending().await
}

#[cfg(target_os = "macos")]
pub fn unacknowledged(socket: &Socket) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    let mut length = size_of::<libc::c_int>() as libc::socklen_t;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(socket);
    // SAFETY: the descriptor is open while borrowed, and `length` is the size of what `bytes` can take.
    match unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_NWRITE, (&raw mut bytes).cast(), &raw mut length)
    } {
        0 => Ok(bytes as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(target_os = "macos"))]
pub fn unacknowledged(_: &Socket) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn drop_packets(_: &Socket, _: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn sockets_toward(_: std::net::SocketAddr, _: super::SocketState) -> io::Result<Vec<u32>> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn original_destination(_: &Socket, _: std::net::IpAddr) -> Option<std::net::SocketAddr> {
    None
}

pub fn peer_socket(_: &Socket) -> Option<super::PeerSocket> {
    None
}

pub fn lock_receive_buffer(_: &Socket, _: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn limit_unsent(_: &Socket, _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn new_pipe(_: usize) -> io::Result<(OwnedFd, OwnedFd)> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn splice(_: impl AsFd, _: impl AsFd, _: usize) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn has_hung_up(_: &Socket) -> bool {
    false
}

pub fn silence(_: &Socket) -> Option<std::time::Duration> {
    None
}

pub fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

pub fn descendants() -> Vec<rustix::process::Pid> {
    Vec::new()
}

pub fn can_drop_packets() -> bool {
    false
}

/// tokio's own timer: never early, and up to two milliseconds late.
pub struct Clock(Pin<Box<Sleep>>);

impl Clock {
    pub fn new() -> io::Result<Clock> {
        Ok(Clock(Box::pin(tokio::time::sleep_until(Instant::now()))))
    }

    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<io::Result<()>> {
        if self.0.deadline() != deadline {
            self.0.as_mut().reset(deadline);
        }
        self.0.as_mut().poll(cx).map(Ok)
    }
}
