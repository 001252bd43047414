//! Stops a program at its `connect`s, by way of seccomp_unotify(2). It needs Linux 5.19, and no privileges.

mod call;
mod filter;
mod memory;
pub mod processes;

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

pub use call::{Call, ProgramSocket, Syscall, Transport};
pub use memory::Address;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

const SET_FLAGS: libc::Ioctl = libc::_IOW::<u64>(b'!' as u32, 4);
/// Has the program and tarpit take turns on one core, which saves waking a second one. Linux 6.6 has it.
const SYNC_WAKE_UP: u64 = 1;

/// tarpit's end of the filter. Once it is dropped, the trapped calls fail.
pub struct Trap {
    listener: OwnedFd,
    may_borrow: bool,
    last_lender: Cell<Option<(Pid, OwnedFd)>>,
}

/// Why a program cannot be trapped.
pub enum TrapError {
    Filter(io::Error),
    Memory(io::Error),
}

/// Puts this process under the filter, and sends the other end through `channel`, or else the error's number.
pub(super) fn enter(channel: impl AsFd) -> io::Result<()> {
    let listener = filter::install();
    let number = listener.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL) as u8);
    let descriptors: Vec<_> = listener.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(channel, &[IoSlice::new(&[number])], &mut control, SendFlags::NOSIGNAL)?;
    listener.map(drop)
}

impl Trap {
    /// Takes what [`enter`] has sent from `process`.
    pub(super) fn receive(channel: impl AsFd, process: i32) -> io::Result<Result<Trap, TrapError>> {
        let (mut number, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(channel, &mut [IoSliceMut::new(&mut number)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let listener = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let Some(listener) = listener else {
            return Ok(Err(TrapError::Filter(io::Error::from_raw_os_error(number[0].into()))));
        };
        // Nothing is mapped at address 0, so that error shows that reading is allowed.
        if let Err(error) = memory::read(process, 0, &mut [0])
            && error.raw_os_error() != Some(libc::EFAULT)
        {
            return Ok(Err(TrapError::Memory(error)));
        }
        // SAFETY: the descriptor is open, and this request takes its flags by value.
        unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        let own = pidfd_open(getpid(), PidfdFlags::empty());
        let may_borrow = own.and_then(|own| pidfd_getfd(own, listener.as_raw_fd(), PidfdGetfdFlags::empty())).is_ok();
        Ok(Ok(Trap { listener, may_borrow, last_lender: Cell::default() }))
    }

    /// Blocks until the next call. `None` once every process under the filter has ended.
    pub fn next(&self) -> Option<Call<'_>> {
        loop {
            let mut watched = [PollFd::new(&self.listener, PollFlags::IN)];
            if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            // SAFETY: the struct has only integers, so zeroes are valid, and this request fills one through the pointer.
            let (request, status) = unsafe {
                let mut request: libc::seccomp_notif = std::mem::zeroed();
                let status = libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut request);
                (request, status)
            };
            // A failure means that a signal has taken the call away.
            if status == 0 {
                return Some(Call {
                    listener: &self.listener,
                    last_lender: self.may_borrow.then_some(&self.last_lender),
                    request,
                    result: None,
                });
            }
        }
    }
}
