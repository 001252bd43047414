//! UDP sockets, which can refuse datagrams while staying ours.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::address::from_here;
use super::descriptors::{Account, Descriptor};

pub const MAX_DATAGRAM: usize = 65_535;
/// Room for a burst, since a datagram that does not fit is lost. The kernel lowers this to its own maximum.
const RECEIVE_BUFFER: usize = 4 << 20;

/// A socket toward one server.
pub struct Upstream {
    pub socket: UdpSocket,
    _rationed: Descriptor,
}

impl Upstream {
    pub fn connect(server: SocketAddr, account: &Account) -> io::Result<Upstream> {
        Ok(Upstream { _rationed: Descriptor::for_upstream(account)?, socket: UdpSocket::from_std(toward(server)?)? })
    }

    /// Takes a datagram into the spare room of `into`, or the error that ICMP has reported.
    pub fn try_receive(&self, into: &mut Vec<u8>) -> io::Result<usize> {
        let reported = || self.socket.take_error()?.ok_or(io::ErrorKind::WouldBlock.into());
        self.socket.try_io(Interest::ERROR, reported).map_or_else(|_| self.socket.try_recv_buf(into), Err)
    }
}

pub fn bind(address: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    let _ = socket.set_recv_buffer_size(RECEIVE_BUFFER);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

pub fn toward(server: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = bind((any, 0).into())?;
    socket.connect(server).map(|()| socket)
}

/// A socket that is connected to itself takes nobody else's datagrams, so the kernel answers those as for a closed port.
pub fn set_refusing(socket: &UdpSocket, is_refusing: bool) -> io::Result<()> {
    match is_refusing {
        true => socket2::SockRef::from(socket).connect(&from_here(socket.local_addr()?).into()),
        #[cfg(target_os = "linux")]
        false => Ok(rustix::net::connect_unspec(socket)?),
        // Other systems disconnect a socket and then report this address as wrong.
        #[cfg(not(target_os = "linux"))]
        false => {
            socket2::SockRef::from(socket).connect(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into()).or(Ok(()))
        }
    }
}
