//! Addresses as users write them, and which of them lead to the same socket.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};

/// A host and port. The host is resolved only when needed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// `host:port`, `[::1]:port`, a bare port on loopback, or a bare host where there is a default port.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Endpoint, String> {
        let text = text.trim();
        let (host, port) = match text.rsplit_once(':') {
            _ if text.bytes().all(|b| b.is_ascii_digit()) => ("127.0.0.1", Some(text)),
            Some((host, port)) if !text.ends_with(']') => (host, Some(port.trim())),
            _ => (text, None),
        };
        let port = match port {
            Some(port) => port.parse().map_err(|_| format!("`{text}` does not end in a port from 0 to 65535"))?,
            None => default_port.ok_or_else(|| format!("`{text}` needs a port, as in `localhost:8080`"))?,
        };
        let is_name = |host: &str| host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ip) if ip.parse::<IpAddr>().is_ok() => ip,
            None if host.is_empty() => {
                return Err(format!(
                    "`{text}` has no host: write `{port}` for loopback, or `0.0.0.0:{port}` for every interface"
                ));
            }
            None if is_name(host) => host,
            _ => return Err(format!("`{text}` is not an address such as `localhost:8080` or `[::1]:8080`")),
        };
        Ok(Endpoint { host: host.to_ascii_lowercase(), port })
    }

    pub fn unix(path: &Path) -> Endpoint {
        Endpoint { host: path.display().to_string(), port: 0 }
    }

    /// The file, if it is a Unix socket.
    pub fn path(&self) -> Option<&Path> {
        self.host.starts_with('/').then(|| Path::new(&self.host))
    }

    /// What to call the server in TLS and HTTP.
    pub fn name(&self) -> &str {
        if self.path().is_some() { "localhost" } else { &self.host }
    }

    /// Blocks on DNS.
    pub fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port).to_socket_addrs()?.collect())
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Endpoint {
        Endpoint { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            _ if self.path().is_some() => write!(f, "unix:{}", self.host),
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Where a proxy listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Listen {
    Tcp(SocketAddr),
    TcpAndUdp(SocketAddr),
    Unix(PathBuf),
}

impl Listen {
    pub fn parse(text: &str, has_udp: bool) -> Result<Listen, String> {
        match unix_path(text) {
            Some(_) if has_udp => Err("a proxy for UDP listens on a port, not on a Unix socket".into()),
            Some(path) => path.map(Listen::Unix),
            None => listen_address(text).map(if has_udp { Listen::TcpAndUdp } else { Listen::Tcp }),
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Listen::Tcp(address) | Listen::TcpAndUdp(address) => Some(*address),
            Listen::Unix(_) => None,
        }
    }

    /// Zero for a Unix socket.
    pub fn port(&self) -> u16 {
        self.address().map_or(0, |address| address.port())
    }

    /// Whether the system is to choose the port.
    pub fn is_open_choice(&self) -> bool {
        self.address().is_some_and(|address| address.port() == 0)
    }

    pub fn competes_with(&self, other: &Listen) -> bool {
        self.address().zip(other.address()).map_or(self == other, |(ours, theirs)| overlap(ours, theirs))
    }

    /// Whether a connection to `endpoint` would arrive here. Blocks on DNS.
    pub fn is_reached_by(&self, endpoint: &Endpoint) -> bool {
        match self.address() {
            Some(own) => endpoint.resolve().is_ok_and(|targets| targets.iter().any(|target| reaches(*target, own))),
            None => endpoint.path().is_some_and(|path| *self == Listen::Unix(path.into())),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Listen::Tcp(address) | Listen::TcpAndUdp(address) => address.fmt(f),
            Listen::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// The file in `unix:PATH`, made absolute. `None` if the text is not of that form.
pub fn unix_path(text: &str) -> Option<Result<PathBuf, String>> {
    let (_, path) = text.trim().split_at_checked(5).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("unix:"))?;
    // A host may be named `unix` too.
    let path = Some(path.strip_prefix("//").unwrap_or(path)).filter(|path| path.parse::<u16>().is_err())?;
    let checked = std::path::absolute(path).and_then(|path| socket2::SockAddr::unix(&path).map(|_| path));
    Some(checked.map_err(|error| format!("`{path}` cannot be a Unix socket: {error}")))
}

/// Where to listen. Of a name's addresses, an IPv4 one is preferred.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let addresses =
        Endpoint::parse(text, None)?.resolve().map_err(|error| format!("cannot resolve `{text}`: {error}"))?;
    addresses.into_iter().min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("`{text}` has no address"))
}

/// Whether listeners on these two addresses would compete for a port.
fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    a.port() != 0 && a.port() == b.port() && (covers(a.ip(), b.ip()) || covers(b.ip(), a.ip()))
}

/// Whether a connection to `target` would arrive at a listener on `listener`.
pub fn reaches(target: SocketAddr, listener: SocketAddr) -> bool {
    let ip = match target.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        ip => ip,
    };
    // Only an address of this machine can be bound.
    target.port() == listener.port() && covers(listener.ip(), ip) && UdpSocket::bind((ip, 0)).is_ok()
}

/// Where this machine reaches a listener of its own.
pub fn from_here(mut listener: SocketAddr) -> SocketAddr {
    if listener.ip().is_unspecified() {
        listener.set_ip(if listener.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    listener
}

fn covers(bound: IpAddr, ip: IpAddr) -> bool {
    bound == ip || (bound.is_unspecified() && (bound.is_ipv6() || ip.is_ipv4()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_are_normalised() {
        for (text, shown) in
            [("8081", "127.0.0.1:8081"), ("DB:5432", "db:5432"), ("[::1]", "[::1]:80"), ("a_b", "a_b:80")]
        {
            assert_eq!(Endpoint::parse(text, Some(80)).unwrap().to_string(), shown);
        }
        for text in ["", "70000", ":80", "::1:80", "a b:80", "db:http"] {
            assert!(Endpoint::parse(text, Some(80)).is_err(), "{text}");
        }
    }

    #[test]
    fn a_wildcard_listener_is_reached_through_loopback() {
        let address = |text: &str| text.parse().unwrap();
        assert!(reaches(address("127.0.0.1:80"), address("0.0.0.0:80")));
        assert!(reaches(address("0.0.0.0:80"), address("127.0.0.1:80")));
        assert!(!reaches(address("127.0.0.2:80"), address("127.0.0.1:80")));
        assert!(!reaches(address("127.0.0.1:81"), address("0.0.0.0:80")));
    }
}
