//! Proxies as Toxiproxy describes them, in its config file and through its API.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use serde_json::Value;

use super::proxy::ProxyConfig;
use super::toxic::{Toxic, ToxicError};
use super::upstream::{Scheme, UpstreamConfig};
use super::yaml::{ConfigError, Node};
use crate::net;
use crate::net::Endpoint;

impl ProxyConfig {
    /// Toxiproxy takes any text for an upstream, and fails only when it dials.
    pub fn like_toxiproxy(
        name: &str,
        (listen, written): (SocketAddr, &str),
        upstream: &str,
        enabled: bool,
    ) -> ProxyConfig {
        let on_loopback = upstream.strip_prefix(':').unwrap_or(upstream);
        let endpoint =
            Endpoint::parse(on_loopback, None).unwrap_or_else(|_| Endpoint { host: upstream.to_owned(), port: 0 });
        let upstream = UpstreamConfig::plain(Scheme::Tcp, endpoint, upstream);
        let proxy = ProxyConfig::new(name, listen, upstream);
        ProxyConfig { listen_as_written: Some(written.to_owned()), is_listening: enabled, ..proxy }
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
pub(super) fn read_entry(entry: &Node) -> Result<ProxyConfig, ConfigError> {
    let field = |key| entry.get(key).filter(|value| !value.is_null());
    let required = |key| {
        field(key)
            .ok_or_else(|| entry.error(format!("a list is read as Toxiproxy's config, where each proxy needs `{key}`")))
    };
    let every_interface = Node::literal("", "");
    let (listen, upstream) = (field("listen").unwrap_or(&every_interface), required("upstream")?);
    let enabled = field("enabled").map(Node::flag).transpose()?.unwrap_or(true);
    let listen = (listen.read(toxiproxy_address)?, listen.text()?);
    let mut proxy = ProxyConfig::like_toxiproxy(required("name")?.text()?, listen, upstream.text()?, enabled);
    // A disabled proxy may be a placeholder, whose upstream a test sets later.
    if enabled && proxy.upstream.endpoint.port == 0 {
        return Err(upstream.error("an upstream here is a host and a port without a scheme, as in `localhost:5432`"));
    }
    for node in field("toxics").map_or(Ok(&[][..]), Node::list)? {
        let toxic = read_toxic(node).map_err(|error| match error {
            ToxicError::WrongType(cause) => node.error(cause),
            ToxicError::Invalid(cause) => node.error(cause),
        })?;
        if proxy.toxics.iter().any(|known| known.name == toxic.name) {
            return Err(node.error(format!("two toxics are named `{}`: give one a `name`", toxic.name)));
        }
        proxy.toxics.push(toxic);
    }
    proxy.text = entry.source_hash();
    Ok(proxy)
}

fn read_toxic(node: &Node) -> Result<Toxic, ToxicError> {
    // The tree keeps every value as text, and a toxic's numbers have to be numbers again.
    let as_number = |value: &mut Value| {
        *value = value.as_str().and_then(|text| text.parse().ok()).map_or(value.clone(), Value::Number)
    };
    let mut keys = node.to_json();
    for (key, value) in keys.as_object_mut().into_iter().flatten() {
        match value {
            Value::Object(attributes) => attributes.values_mut().for_each(as_number),
            _ if key.eq_ignore_ascii_case("toxicity") => as_number(value),
            _ => {}
        }
    }
    let keys = serde_json::from_value(keys).map_err(|_| "a toxic is an object with a `type` and `attributes`")?;
    Toxic::new(&keys)?.updated(&keys)
}
