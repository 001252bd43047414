use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::SendFlags;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use socket2::{Domain, SockAddr, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::net::Instant;

/// Linux ignores a SYN when the accept queue is full.
pub const CAN_BLACKHOLE: bool = true;
pub const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;

pub fn new_socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// The new socket inherits `TCP_NODELAY` from the listener.
pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
}

/// Resolves once the peer's FIN or RST has arrived, even behind unread data.
pub async fn hangup(socket: &AsyncFd<Socket>) {
    // Of tokio's interests, only this one wakes for read-closed but not for readable.
    let _ = socket.ready(Interest::PRIORITY).await;
}

/// Bytes written that the peer has not acknowledged.
pub fn unacknowledged(socket: &Socket) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open while borrowed, and this request writes one int through the pointer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } {
        0 => Ok(bytes as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes the kernel discard, or again accept, every packet for this socket.
pub fn drop_packets(socket: &Socket, drop: bool) -> io::Result<()> {
    match drop {
        true => socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)]),
        false => socket.detach_filter(),
    }
}

/// Some kernels want `CAP_NET_ADMIN` for a socket filter.
pub fn can_drop_packets() -> bool {
    new_socket(Domain::IPV4).and_then(|socket| drop_packets(&socket, true)).is_ok()
}

/// For a child process: it is told to end even if tarpit is killed outright.
pub fn end_with_parent() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?)
}

/// A core that sleeps needs about this long to wake, so a timer rings early by this much, and the rest is spent awake.
const LEAD: Duration = Duration::from_micros(300);
/// The lead is at most one part in so many of the wait, which bounds its cost to 3% of a core.
const WAIT_PER_LEAD: u32 = 32;

/// Wakes within microseconds of a deadline, where tokio's own timer rounds up to milliseconds.
pub struct Clock {
    timer: AsyncFd<OwnedFd>,
    /// The deadline, and when the timer rings for it.
    armed: Option<(Instant, Instant)>,
}

impl Clock {
    pub fn new() -> io::Result<Clock> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        Ok(Clock { timer: super::register(timer, Interest::READABLE)?, armed: None })
    }

    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<io::Result<()>> {
        let rings_at = match self.armed {
            Some((armed_for, rings_at)) if armed_for == deadline => rings_at,
            _ => self.arm(deadline)?,
        };
        while Instant::now() < rings_at {
            // Arming resets the expiry count, so the descriptor never has to be read.
            ready!(self.timer.poll_read_ready(cx))?.clear_ready();
        }
        if Instant::now() < deadline {
            // Other tasks and sockets get their turns meanwhile.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    fn arm(&mut self, deadline: Instant) -> io::Result<Instant> {
        let now = Instant::now();
        let wait = deadline.saturating_duration_since(now);
        let wait = wait - LEAD.min(wait / WAIT_PER_LEAD);
        let it_value = Timespec { tv_sec: wait.as_secs() as i64, tv_nsec: wait.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(self.timer.get_ref(), TimerfdTimerFlags::empty(), &once)?;
        Ok(self.armed.insert((deadline, now + wait)).1)
    }
}
