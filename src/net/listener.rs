//! A listening port, which can also refuse or ignore connects while staying ours.

use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::rc::Rc;
use std::{fmt, io};

use super::address::Listen;
use super::own_ports::OwnPort;
use socket2::Domain;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::descriptors::{Account, Descriptor};
use super::tcp::Tcp;
use super::{Socket, from_here, sys};

/// The kernel lowers this to its own maximum.
const BACKLOG: i32 = 65_535;

/// A bound port that is not yet tied to a thread.
pub struct Port {
    socket: socket2::Socket,
    holding: Holding,
    pub udp: Option<std::net::UdpSocket>,
}

/// What a listener has for as long as it lives.
struct Holding {
    /// As bound.
    place: Listen,
    _rationed: Descriptor,
    _own: Option<OwnPort>,
}

impl Drop for Holding {
    fn drop(&mut self) {
        if let Listen::Unix(path) = &self.place {
            let _ = std::fs::remove_file(path);
        }
    }
}

impl Holding {
    /// A Unix socket has none, and counts as one on loopback.
    fn address(&self) -> SocketAddr {
        self.place.address().unwrap_or((std::net::Ipv4Addr::LOCALHOST, 0).into())
    }
}

impl Port {
    pub fn listen(address: SocketAddr) -> io::Result<Port> {
        Port::open(&Listen::Tcp(address))
    }

    pub fn open(wanted: &Listen) -> io::Result<Port> {
        let attempt = || {
            let socket = bind(wanted)?;
            socket.listen(BACKLOG)?;
            let (place, udp) = match (wanted, socket.local_addr()?.as_socket()) {
                (Listen::Tcp(_), Some(bound)) => (Listen::Tcp(bound), None),
                (Listen::TcpAndUdp(_), Some(bound)) => (Listen::TcpAndUdp(bound), Some(super::udp::bind(bound)?)),
                _ => (wanted.clone(), None),
            };
            let holding =
                Holding { _rationed: Descriptor::for_listener(), _own: place.address().map(OwnPort::new), place };
            Ok(Port { socket, holding, udp })
        };
        // The TCP port that the system chooses may be taken on UDP.
        let retries = if wanted.is_open_choice() { 3 } else { 0 };
        (0..retries).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)
    }

    pub fn address(&self) -> SocketAddr {
        self.holding.address()
    }

    pub fn place(&self) -> &Listen {
        &self.holding.place
    }
}

/// `SO_REUSEPORT` is never set: a taken port must stay an error.
fn bind(place: &Listen) -> io::Result<socket2::Socket> {
    let address = match place {
        Listen::Tcp(address) | Listen::TcpAndUdp(address) => *address,
        Listen::Unix(path) => return bind_unix(path),
    };
    let socket = sys::new_socket(Domain::for_address(address))?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Replaces a socket on which nobody listens, as a killed process leaves one, but no other file.
fn bind_unix(path: &Path) -> io::Result<socket2::Socket> {
    let (socket, address) = (sys::new_socket(Domain::UNIX)?, socket2::SockAddr::unix(path)?);
    if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
        && sys::new_socket(Domain::UNIX)?
            .connect(&address)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    socket.bind(&address).map(|()| socket)
}

#[derive(Debug)]
pub struct BindError(pub Listen, pub io::Error);

impl BindError {
    pub fn is_taken(&self) -> bool {
        self.1.kind() == io::ErrorKind::AddrInUse
    }
}

impl fmt::Display for BindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BindError(address, error) = self;
        match self.is_taken() && address.address().is_some() {
            true => write!(f, "cannot listen on {address}: port {} is already in use", address.port()),
            false => write!(f, "cannot listen on {address}: {error}"),
        }
    }
}

/// What happens to a connect.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Accept,
    Refuse,
    Ignore,
}

pub struct Acceptor {
    holding: Holding,
    state: State,
    /// Where our own connection came from. It is not a caller.
    plug_address: Option<SocketAddr>,
}

enum State {
    Accepting(AsyncFd<socket2::Socket>),
    /// The accept queue holds one connection, and `_plug` is it.
    Ignoring {
        socket: socket2::Socket,
        _plug: socket2::Socket,
    },
    /// Bound, so that the port stays ours, but not listening.
    Refusing(socket2::Socket),
    /// A change of state failed halfway.
    Unbound,
}

/// A new connection that is not yet tied to a thread.
pub struct Accepted {
    socket: socket2::Socket,
    descriptor: Descriptor,
    pub peer: SocketAddr,
}

impl Accepted {
    /// Where the connection was going, if netfilter has redirected it here.
    pub fn original_destination(&self) -> Option<SocketAddr> {
        let (original, here) =
            (sys::original_destination(&self.socket, self.peer.ip())?, self.socket.local_addr().ok()?.as_socket()?);
        Some(original).filter(|original| (original.ip(), original.port()) != (here.ip().to_canonical(), here.port()))
    }

    /// The inode of the caller's socket, while the caller has it open.
    #[cfg(target_os = "linux")]
    pub fn inode_of_peer(&self) -> Option<u64> {
        sys::inode_of_peer(&self.socket)
    }
    pub fn into_socket(self) -> io::Result<Socket> {
        Ok(Socket::new(Rc::new(Tcp::new(self.socket, self.descriptor)?)))
    }
}

impl Acceptor {
    pub fn new(port: Port) -> io::Result<Acceptor> {
        let state = State::Accepting(sys::register(port.socket, Interest::READABLE)?);
        Ok(Acceptor { holding: port.holding, state, plug_address: None })
    }

    /// One that needs no runtime until it is told to accept.
    pub fn refusing(port: Port) -> io::Result<Acceptor> {
        let mut acceptor = Acceptor { holding: port.holding, state: State::Refusing(port.socket), plug_address: None };
        acceptor.refuse().map(|()| acceptor)
    }

    pub fn address(&self) -> SocketAddr {
        self.holding.address()
    }

    /// Never resolves while connects are refused or ignored.
    pub async fn accept(&mut self, account: &Account) -> io::Result<Accepted> {
        let State::Accepting(listener) = &self.state else { return std::future::pending().await };
        loop {
            let mut readiness = listener.readable().await?;
            let descriptor = Descriptor::for_caller(account)?;
            let (socket, peer) = match readiness.try_io(|listener| sys::accept(listener.get_ref())) {
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Ok(result) => result?,
                Err(_would_block) => continue,
            };
            let peer = peer.as_socket().unwrap_or(self.holding.address());
            if self.plug_address.take_if(|plug| *plug == peer).is_none() {
                return Ok(Accepted {
                    socket,
                    descriptor,
                    peer: SocketAddr::new(peer.ip().to_canonical(), peer.port()),
                });
            }
        }
    }

    pub fn set_mode(&mut self, mode: Mode) -> io::Result<()> {
        match (mode, &self.state) {
            (Mode::Accept, State::Accepting(_))
            | (Mode::Refuse, State::Refusing(_))
            | (Mode::Ignore, State::Ignoring { .. }) => Ok(()),
            (Mode::Accept, _) => self.resume(),
            (Mode::Refuse, _) => self.refuse(),
            (Mode::Ignore, _) => self.ignore(),
        }
    }

    fn resume(&mut self) -> io::Result<()> {
        let socket = self.take_listening(BACKLOG)?;
        self.state = State::Accepting(sys::register(socket, Interest::READABLE)?);
        Ok(())
    }

    fn refuse(&mut self) -> io::Result<()> {
        self.state = State::Unbound;
        let socket = bind(&self.holding.place)?;
        // Otherwise another process could bind the port while nobody listens on it.
        socket.set_reuse_address(false)?;
        self.state = State::Refusing(socket);
        Ok(())
    }

    /// Lets connects time out, by shrinking the accept queue to one place and filling it.
    fn ignore(&mut self) -> io::Result<()> {
        let socket = self.take_listening(0)?;
        let target = match &self.holding.place {
            Listen::Unix(path) => socket2::SockAddr::unix(path)?,
            _ => from_here(self.address()).into(),
        };
        let plug = sys::new_socket(target.domain())?;
        // Left in progress if a caller took the place first, which fills the queue just as well.
        let _ = plug.connect(&target);
        self.plug_address = plug.local_addr()?.as_socket();
        self.state = State::Ignoring { socket, _plug: plug };
        Ok(())
    }

    fn take_listening(&mut self, backlog: i32) -> io::Result<socket2::Socket> {
        let socket = match std::mem::replace(&mut self.state, State::Unbound) {
            State::Accepting(listener) => listener.into_inner(),
            State::Ignoring { socket, .. } | State::Refusing(socket) => socket,
            State::Unbound => bind(&self.holding.place)?,
        };
        socket.set_reuse_address(true)?;
        socket.listen(backlog)?;
        Ok(socket)
    }
}
