//! Addresses as users write them, and which of them lead to the same socket.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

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
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Where to listen. Of a name's addresses, an IPv4 one is preferred.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let addresses =
        Endpoint::parse(text, None)?.resolve().map_err(|error| format!("cannot resolve `{text}`: {error}"))?;
    addresses.into_iter().min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("`{text}` has no address"))
}

/// Whether listeners on these two addresses would compete for a port.
pub fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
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
