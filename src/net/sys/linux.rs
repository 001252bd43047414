use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::SendFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};
use rustix::process::Pid;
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
    if domain != Domain::UNIX {
        socket.set_tcp_nodelay(true)?;
    }
    Ok(socket)
}

/// The new socket inherits `TCP_NODELAY` from the listener.
pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
}

/// The address to which the peer connected, as connection tracking has it.
pub fn original_destination(socket: &Socket, peer: std::net::IpAddr) -> Option<std::net::SocketAddr> {
    if peer.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() }.ok()?.as_socket()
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

/// Stops the kernel from sizing the buffer, or lets it again. Needs Linux 5.14.
pub fn lock_receive_buffer(socket: &Socket, is_locked: bool) -> io::Result<()> {
    const RECEIVE_BUFFER: libc::c_int = 2;
    let locks = if is_locked { RECEIVE_BUFFER } else { 0 };
    // SAFETY: the descriptor is open while borrowed, and the kernel reads one int through the pointer.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BUF_LOCK, (&raw const locks).cast(), 4)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes a write wait once so many bytes are queued that cannot be sent yet. Those on their way do not count.
pub fn limit_unsent(socket: &Socket, bytes: u32) -> io::Result<()> {
    socket.set_tcp_notsent_lowat(bytes)
}

pub fn new_pipe(size: usize) -> io::Result<(OwnedFd, OwnedFd)> {
    let ends = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // Where that is over the user's limit, the usual size still works.
    let _ = fcntl_setpipe_size(&ends.0, size);
    Ok(ends)
}

pub fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK | SpliceFlags::MOVE)?)
}

/// Whether the peer's FIN or RST has arrived, even if the runtime has not heard of it yet.
pub fn has_hung_up(socket: &Socket) -> bool {
    const ESTABLISHED: u8 = 1;
    tcp_info(socket).is_some_and(|info| info.tcpi_state != ESTABLISHED)
}

/// How long ago the peer's last bytes arrived, to a few milliseconds.
pub fn silence(socket: &Socket) -> Option<Duration> {
    tcp_info(socket).map(|info| Duration::from_millis(info.tcpi_last_data_recv.into()))
}

fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: `tcp_info` has only integers, so zeroes are valid. The kernel writes at most `length` bytes into it.
    unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        let status = libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        );
        (status == 0).then_some(info)
    }
}

/// Makes this process the parent of any descendant whose own parent ends.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

/// This process's children, and theirs. Parents come first.
pub fn descendants() -> Vec<Pid> {
    let parent_and_id = |process: std::fs::DirEntry| {
        let id: i32 = process.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(process.path().join("stat")).ok()?;
        // The name comes before these fields, and may hold anything.
        let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?).into_owned();
        Some((fields.split_whitespace().nth(1)?.parse::<i32>().ok()?, id))
    };
    let mut others: Vec<_> =
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(parent_and_id).collect();
    let (mut found, mut next) = (vec![std::process::id() as i32], 0);
    while let Some(&wanted) = found.get(next) {
        found.extend(others.extract_if(.., |(parent, _)| *parent == wanted).map(|(_, id)| id));
        next += 1;
    }
    found.into_iter().skip(1).filter_map(Pid::from_raw).collect()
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
