//! One system call of a program, which waits until tarpit has answered it.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstat, getxattr, stat};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{Socket, Type};

use super::memory::{self, Address, MAX_ADDRESS};

/// Dropping it lets the call go on untouched.
pub struct Call<'a> {
    pub(super) listener: &'a OwnedFd,
    /// `None` if sockets may not be borrowed.
    pub(super) last_lender: Option<&'a Cell<Option<(Pid, OwnedFd)>>>,
    pub(super) request: libc::seccomp_notif,
    /// An error number or 0, to return in place of making the call.
    pub(super) result: Option<i32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syscall {
    Connect,
    Listen,
    /// `getpeername` or `recvfrom`.
    AskForPeer,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Tcp,
    Udp,
}

/// The socket that a call is about.
pub struct ProgramSocket {
    pub inode: u64,
    pub transport: Transport,
    /// A second descriptor for it, unless a container's profile forbids taking one.
    borrowed: Option<Socket>,
    bound: Option<SocketAddr>,
}

impl ProgramSocket {
    pub fn is_borrowed(&self) -> bool {
        self.borrowed.is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.bound.is_some_and(|bound| bound.port() != 0)
            && self.borrowed.as_ref().is_some_and(|socket| socket.peer_addr().is_ok())
    }

    /// The address that the program has bound it to, where that can be seen.
    pub fn source(&self) -> Option<IpAddr> {
        Some(self.bound?.ip().to_canonical()).filter(|ip| !ip.is_unspecified())
    }
}

impl Call<'_> {
    pub fn thread(&self) -> i32 {
        self.request.pid as i32
    }

    pub fn syscall(&self) -> Syscall {
        match libc::c_long::from(self.request.data.nr) {
            libc::SYS_connect => Syscall::Connect,
            libc::SYS_listen => Syscall::Listen,
            _ => Syscall::AskForPeer,
        }
    }

    /// Where a `connect` is going.
    pub fn address(&self) -> io::Result<Address> {
        let mut bytes = [0; MAX_ADDRESS];
        let bytes = &mut bytes[..self.address_length().min(MAX_ADDRESS)];
        memory::read(self.thread(), self.request.data.args[1], bytes)?;
        Ok(memory::decode(bytes))
    }

    pub fn inode(&self) -> io::Result<u64> {
        Ok(stat(self.path())?.st_ino)
    }

    /// `None` unless it is TCP or UDP. `process` is the one that the thread belongs to.
    pub fn socket(&self, process: i32) -> Option<ProgramSocket> {
        let borrowed = Pid::from_raw(process).and_then(|process| self.borrow_from(process));
        let (inode, is_tcp, is_udp) = match &borrowed {
            Some(socket) => {
                let kind = socket.r#type().ok()?;
                (fstat(socket).ok()?.st_ino, kind == Type::STREAM, kind == Type::DGRAM)
            }
            None => {
                let mut name = [0; 32];
                getxattr(self.path(), "system.sockprotoname", &mut name).ok()?;
                (self.inode().ok()?, name.starts_with(b"TCP") || name.starts_with(b"MPTCP"), name.starts_with(b"UDP"))
            }
        };
        let transport = is_tcp.then_some(Transport::Tcp).or(is_udp.then_some(Transport::Udp))?;
        let bound = borrowed.as_ref().and_then(|socket| socket.local_addr().ok()?.as_socket());
        self.is_waiting().then_some(ProgramSocket { inode, transport, borrowed, bound })
    }

    /// Makes a `connect` go to `to`, which is of the same family as its own address. An error means that it did not.
    pub fn steer(mut self, socket: ProgramSocket, to: SocketAddr) -> io::Result<()> {
        let Some(socket) = socket.borrowed else {
            let bytes = memory::encode(to);
            return memory::overwrite(
                self.thread(),
                self.request.data.args[1],
                &bytes[..bytes.len().min(self.address_length())],
            );
        };
        let flags = fcntl_getfl(&socket)?;
        let is_blocking = !flags.contains(OFlags::NONBLOCK);
        let set_flags = |flags| if is_blocking { fcntl_setfl(&socket, flags) } else { Ok(()) };
        set_flags(flags | OFlags::NONBLOCK)?;
        let connected = socket.connect(&to.into());
        set_flags(flags)?;
        let number = connected.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
        let is_under_way = matches!(number, libc::EINPROGRESS | libc::EALREADY);
        // The program's own call finds the connect under way and waits for it, with its usual signals and timeout.
        self.result = Some(number).filter(|_| !(is_blocking && is_under_way));
        if is_under_way { Ok(()) } else { connected }
    }

    pub fn fail(mut self, error: &io::Error) {
        self.result = Some(error.raw_os_error().unwrap_or(libc::ECONNREFUSED));
    }

    /// Makes a call that asks for the peer's address get `peer`.
    ///
    /// The address is written here, and the room for it is set to zero. The kernel then makes the call as usual, copies
    /// no address over this one, and sets the length right.
    pub fn answer_with_peer(self, peer: SocketAddr) -> io::Result<()> {
        let first = if libc::c_long::from(self.request.data.nr) == libc::SYS_recvfrom { 4 } else { 1 };
        let (address_at, length_at) = (self.request.data.args[first], self.request.data.args[first + 1]);
        let (bytes, mut room) = (memory::encode(peer), [0; 4]);
        memory::read(self.thread(), length_at, &mut room)?;
        let Ok(room @ 1..) = usize::try_from(i32::from_ne_bytes(room)) else { return Ok(()) };
        if self.is_waiting() {
            memory::write(self.thread(), address_at, &bytes[..room.min(bytes.len())])?;
            memory::write(self.thread(), length_at, &[0; 4])?;
        }
        Ok(())
    }

    /// Keeps the latest process's pidfd, since opening one costs as much as all the rest.
    fn borrow_from(&self, process: Pid) -> Option<Socket> {
        let last_lender = self.last_lender?;
        let borrow = |pidfd: OwnedFd| {
            let socket = pidfd_getfd(&pidfd, self.descriptor(), PidfdGetfdFlags::empty()).ok()?;
            last_lender.set(Some((process, pidfd)));
            Some(socket.into())
        };
        let known = last_lender.take().filter(|(lender, _)| *lender == process).map(|(_, pidfd)| pidfd);
        known.and_then(borrow).or_else(|| borrow(pidfd_open(process, PidfdFlags::empty()).ok()?))
    }

    /// If not, the thread has died, and its number may be another's by now.
    pub fn is_waiting(&self) -> bool {
        // SAFETY: the descriptor is open while borrowed, and this request reads one `u64` through the pointer.
        unsafe {
            libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const self.request.id) == 0
        }
    }

    fn descriptor(&self) -> i32 {
        self.request.data.args[0] as i32
    }

    fn address_length(&self) -> usize {
        self.request.data.args[2] as u32 as usize
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.thread(), self.descriptor())
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let flags = if self.result.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
        let answer = libc::seccomp_notif_resp { id: self.request.id, val: 0, error: -self.result.unwrap_or(0), flags };
        // SAFETY: the descriptor is open while borrowed, and this request reads one answer through the pointer. It
        // fails only if the thread has died.
        unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
    }
}
