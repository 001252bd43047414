//! What differs between platforms. Linux has everything; elsewhere there is a plain path, or a refusal.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod peers;
// Compiled into Linux test builds too, so that it is checked without a Mac.
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", allow(dead_code))]
pub mod plain;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(target_os = "linux")]
pub use peers::*;
#[cfg(not(target_os = "linux"))]
pub use plain::*;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A state of a TCP socket, with Linux's number for it.
#[derive(Clone, Copy)]
pub enum SocketState {
    Open = 1,
    Connecting = 2,
    TimeWait = 6,
    Listening = 10,
}

/// How far another program has got with ending its side of a connection.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum PeerSocket {
    Open,
    /// It has sent its FIN, or has queued it behind bytes that we have not taken.
    HalfClosed,
    /// It will not read either.
    Closed,
}

/// Has the runtime watch a descriptor.
pub fn register<T: AsRawFd + Into<OwnedFd>>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: `T` owns its descriptor, and nothing here replaces a registered value, so it stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}

/// The machine's cores, whether or not this process may use them all.
pub fn cores_online() -> usize {
    // SAFETY: `sysconf` takes no pointer, and only reads a setting.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}
