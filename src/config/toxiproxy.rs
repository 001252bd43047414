//! Proxies as Toxiproxy describes them, in its config file and through its API.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::{ProxyConfig, Scheme, UpstreamConfig};
use crate::net::{self, Endpoint};
use crate::syntax::{Mistake, Node};

impl ProxyConfig {
    /// Toxiproxy takes any text for an upstream, and fails only when it dials.
    pub fn like_toxiproxy(name: &str, listen: SocketAddr, upstream: &str, enabled: bool) -> ProxyConfig {
        let on_loopback = upstream.strip_prefix(':').unwrap_or(upstream);
        let endpoint =
            Endpoint::parse(on_loopback, None).unwrap_or_else(|_| Endpoint { host: upstream.to_owned(), port: 0 });
        let upstream = UpstreamConfig::plain(Scheme::Tcp, endpoint, upstream);
        let (tls, routes, rules, guards, text) = Default::default();
        ProxyConfig { name: name.to_owned(), listen, is_listening: enabled, tls, upstream, routes, rules, guards, text }
    }
}

/// No host, or `0.0.0.0`, means every interface, with IPv6 where there is any.
pub fn toxiproxy_address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.trim() {
        "" => (Ipv4Addr::UNSPECIFIED, 0).into(),
        text if text.starts_with(':') => net::listen_address(&format!("0.0.0.0{text}"))?,
        text => net::listen_address(text)?,
    };
    let is_dual_stack = address.ip().is_unspecified() && UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok();
    Ok(if is_dual_stack { (Ipv6Addr::UNSPECIFIED, address.port()).into() } else { address })
}

/// One entry of the file's list. Like Toxiproxy, it ignores keys that it does not know.
pub(super) fn read_entry(entry: &Node) -> Result<ProxyConfig, Mistake> {
    let field = |key| entry.get(key).filter(|value| !value.is_null());
    let required = |key| {
        field(key).ok_or_else(|| {
            entry.mistake(format!("a list is read as Toxiproxy's config, where each proxy needs `{key}`"))
        })
    };
    let listen = field("listen").unwrap_or(&Node::literal("", "")).read(toxiproxy_address)?;
    let enabled = field("enabled").map(Node::flag).transpose()?.unwrap_or(true);
    Ok(ProxyConfig::like_toxiproxy(required("name")?.text()?, listen, required("upstream")?.text()?, enabled))
}
