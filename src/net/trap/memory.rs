//! The memory of another process, and the socket addresses in it.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, SocketAddrV6};
use std::os::unix::fs::FileExt;

use libc::{AF_INET, AF_INET6, iovec};

/// The size of a `sockaddr_un`, which is the largest that matters here.
pub const MAX_ADDRESS: usize = 110;

pub enum Address {
    Internet(SocketAddr),
    Unix(Vec<u8>),
    Other,
}

pub fn read(thread: i32, at: u64, into: &mut [u8]) -> io::Result<()> {
    let [ours, theirs] = [into.as_mut_ptr() as u64, at].map(|base| iovec { iov_base: base as _, iov_len: into.len() });
    // SAFETY: the kernel writes at most `into.len()` bytes into `into`. The other pointer is not of this process.
    whole(unsafe { libc::process_vm_readv(thread, &raw const ours, 1, &raw const theirs, 1, 0) }, into.len())
}

pub fn write(thread: i32, at: u64, bytes: &[u8]) -> io::Result<()> {
    let [ours, theirs] = [bytes.as_ptr() as u64, at].map(|base| iovec { iov_base: base as _, iov_len: bytes.len() });
    // SAFETY: the kernel only reads `bytes`. The other pointer is not of this process.
    whole(unsafe { libc::process_vm_writev(thread, &raw const ours, 1, &raw const theirs, 1, 0) }, bytes.len())
}

/// Also writes where the program itself may not, as a debugger does, since an address can be a constant.
pub fn overwrite(thread: i32, at: u64, bytes: &[u8]) -> io::Result<()> {
    write(thread, at, bytes)
        .or_else(|_| File::options().write(true).open(format!("/proc/{thread}/mem"))?.write_all_at(bytes, at))
}

fn whole(copied: isize, wanted: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == wanted => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

pub fn decode(bytes: &[u8]) -> Address {
    let decoded = || {
        let (family, rest) = bytes.split_first_chunk()?;
        let port = || rest.first_chunk().copied().map(u16::from_be_bytes);
        Some(match i32::from(u16::from_ne_bytes(*family)) {
            AF_INET if bytes.len() >= 16 => Address::Internet((*rest[2..].first_chunk::<4>()?, port()?).into()),
            AF_INET6 => {
                let (ip, scope) = rest.get(6..)?.split_first_chunk::<16>()?;
                let scope = scope.first_chunk().copied().map_or(0, u32::from_ne_bytes);
                Address::Internet(SocketAddrV6::new((*ip).into(), port()?, 0, scope).into())
            }
            libc::AF_UNIX => Address::Unix(rest.split(|byte| *byte == 0).next()?.to_vec()),
            _ => Address::Other,
        })
    };
    decoded().unwrap_or(Address::Other)
}

pub fn encode(address: SocketAddr) -> Vec<u8> {
    let (family, port) = (|family| (family as u16).to_ne_bytes(), address.port().to_be_bytes());
    match address {
        SocketAddr::V4(address) => [&family(AF_INET)[..], &port, &address.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(address) => {
            [&family(AF_INET6)[..], &port, &[0; 4], &address.ip().octets(), &address.scope_id().to_ne_bytes()].concat()
        }
    }
}

#[test]
fn an_address_survives_and_a_cut_one_is_none() {
    for text in ["10.1.2.3:80", "[fe80::1%3]:65535", "[::ffff:127.0.0.1]:1"] {
        let address = text.parse().unwrap();
        let bytes = encode(address);
        assert!(matches!(decode(&bytes), Address::Internet(decoded) if decoded == address));
        (0..16).for_each(|length| assert!(matches!(decode(&bytes[..length]), Address::Other)));
    }
}
