//! The seccomp filter that makes a few system calls wait for tarpit. Every child of the process inherits it.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

/// The kernel's `AUDIT_ARCH` value. Both are little-endian.
const ARCHITECTURE: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xC000_003E)
} else if cfg!(target_arch = "aarch64") {
    Some(0xC000_00B7)
} else {
    None
};

/// Returns the descriptor on which the calls arrive.
pub fn install() -> io::Result<OwnedFd> {
    let mut program = program(ARCHITECTURE.ok_or(io::Error::from_raw_os_error(libc::ENOSYS))?);
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // Without the second flag, a signal could take a call away while tarpit is acting on it. Without the third, some
    // kernels would slow the program down with mitigations that it does not have alone.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `program` points at its instructions for the length of the call, and the result is a new descriptor.
    let install = || unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    };
    match install() {
        // Only a privileged process may keep the use of set-uid programs.
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            rustix::thread::set_no_new_privs(true)?;
            install()
        }
        installed => installed,
    }
}

/// Traps `connect`, `listen`, `getpeername`, and any `recvfrom` that asks for the sender's address.
fn program(architecture: u32) -> [sock_filter; 13] {
    const ALLOW: u8 = 11;
    const TRAP: u8 = 12;
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    let branch = |at: u8, value, if_equal: u8, otherwise: u8| sock_filter {
        jt: if_equal - at - 1,
        jf: otherwise - at - 1,
        ..step(BPF_JMP | BPF_JEQ | BPF_K, value)
    };
    let sender = offset_of!(seccomp_data, args) + 4 * size_of::<u64>();
    [
        load(offset_of!(seccomp_data, arch)),
        branch(1, architecture, 2, ALLOW),
        load(offset_of!(seccomp_data, nr)),
        branch(3, libc::SYS_connect as u32, TRAP, 4),
        branch(4, libc::SYS_listen as u32, TRAP, 5),
        branch(5, libc::SYS_getpeername as u32, TRAP, 6),
        branch(6, libc::SYS_recvfrom as u32, 7, ALLOW),
        load(sender),
        branch(8, 0, 9, TRAP),
        load(sender + 4),
        branch(10, 0, ALLOW, TRAP),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF),
    ]
}
