//! Other programs' sockets, by way of sock_diag(7). They show what a caller does where no packet reaches tarpit.
//! `/proc/net/tcp` has the same, but is far too slow to time anything by on a machine with many sockets.

use std::io;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use super::{PeerSocket, SocketState};
use crate::net::address::reaches;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// A netlink header, and `inet_diag_req_v2`.
const REQUEST_SIZE: usize = 72;
/// Within a netlink header and `inet_diag_msg`.
const STATE_AT: usize = 17;
const PORTS_AT: [usize; 2] = [20, 22];
const ADDRESSES_AT: [usize; 2] = [24, 40];
const INODE_AT: usize = 84;
const LISTENING: u8 = SocketState::Listening as u8;
/// FIN_WAIT1, FIN_WAIT2, LAST_ACK and CLOSING.
const FIN_SENT: [u8; 4] = [4, 5, 9, 11];

pub struct SocketRow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub inode: u32,
}

/// The inode of each socket of this network namespace that is in `state` toward `listener`.
pub fn sockets_toward(listener: SocketAddr, state: SocketState) -> io::Result<Vec<u32>> {
    Ok(list_sockets(&[state])?.iter().filter(|row| reaches(row.remote, listener)).map(|row| row.inode).collect())
}

/// The TCP sockets of this network namespace that are in one of `states`.
pub fn list_sockets(states: &[SocketState]) -> io::Result<Vec<SocketRow>> {
    let states = states.iter().map(|state| 1 << *state as u8).sum();
    let (mut found, mut answer) = (Vec::new(), vec![0; 32 << 10]);
    for family in [libc::AF_INET, libc::AF_INET6] {
        let mut kernel = ask(family, libc::NLM_F_DUMP, states, &[])?;
        loop {
            let length = kernel.read(&mut answer)?;
            let mut rest = &answer[..length];
            while let Some((size, inode)) =
                number_at(rest, 0).zip(number_at(rest, INODE_AT)).filter(|_| is_socket(rest))
            {
                let ends = end_of(rest, family, 0).zip(end_of(rest, family, 1));
                found.extend(ends.map(|(local, remote)| SocketRow { local, remote, inode }));
                rest = rest.get((size as usize).max(INODE_AT).next_multiple_of(4)..).unwrap_or_default();
            }
            if !rest.is_empty() || length == 0 {
                break;
            }
        }
    }
    Ok(found)
}

/// The socket at the far end of one of our connections. `None` unless it is in this network namespace.
pub fn peer_socket(ours: &Socket) -> Option<PeerSocket> {
    Some(match state_and_inode_of_peer(ours)? {
        (_, 0) => PeerSocket::Closed,
        (state, _) if FIN_SENT.contains(&state) => PeerSocket::HalfClosed,
        _ => PeerSocket::Open,
    })
}

pub fn inode_of_peer(ours: &Socket) -> Option<u64> {
    state_and_inode_of_peer(ours).map(|(_, inode)| inode.into())
}

fn state_and_inode_of_peer(ours: &Socket) -> Option<(u8, u32)> {
    let (from, to) = (ours.peer_addr().ok()?.as_socket()?, ours.local_addr().ok()?.as_socket()?);
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let (ports, any_interface, no_cookie) = ([from.port(), to.port()].map(u16::to_be_bytes), [0; 4], [0xff; 8]);
    let id = [ports.as_flattened(), &octets(from), &octets(to), &any_interface, &no_cookie].concat();
    let family = if from.ip().to_canonical().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut answer = [0; 256];
    let length = ask(family, 0, u32::MAX, &id).ok()?.read(&mut answer).ok()?;
    let answer = Some(&answer[..length]).filter(|answer| is_socket(answer))?;
    // Without a connection, the kernel answers with whatever listens on that port.
    answer.get(STATE_AT).copied().filter(|state| *state != LISTENING).zip(number_at(answer, INODE_AT))
}

/// Returns the socket from which to read the answer.
fn ask(family: i32, flags: i32, states: u32, id: &[u8]) -> io::Result<Socket> {
    let kernel = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_SOCK_DIAG.into()))?;
    let mut request = [0; REQUEST_SIZE];
    request[..4].copy_from_slice(&(REQUEST_SIZE as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
    request[16..18].copy_from_slice(&[family as u8, libc::IPPROTO_TCP as u8]);
    request[20..24].copy_from_slice(&states.to_ne_bytes());
    request[24..24 + id.len()].copy_from_slice(id);
    kernel.send(&request).map(|_| kernel)
}

/// `end` is 0 for the socket's own address, and 1 for its peer's.
fn end_of(socket: &[u8], family: i32, end: usize) -> Option<SocketAddr> {
    let (port, address) =
        (u16::from_be_bytes(*socket.get(PORTS_AT[end]..)?.first_chunk()?), socket.get(ADDRESSES_AT[end]..)?);
    Some(match family {
        libc::AF_INET => (*address.first_chunk::<4>()?, port).into(),
        _ => (*address.first_chunk::<16>()?, port).into(),
    })
}

fn is_socket(message: &[u8]) -> bool {
    message.get(4..6) == Some(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
}

fn number_at(message: &[u8], at: usize) -> Option<u32> {
    message.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
