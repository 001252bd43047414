//! Where a proxy sends its traffic.

use std::fmt;
use std::sync::Arc;

use http::uri::Authority;

use super::files::Files;
use super::protocol::Protocol;
use super::tls;
use super::yaml::{ConfigError, Fields, Node, unknown};
use crate::net::Endpoint;
use crate::net::tls::{Trust, UpstreamTls};
use crate::net::unix_path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Http,
    Https,
    H2c,
    Tcp,
    Tls,
    Postgres,
    Mysql,
    Redis,
    Rediss,
    Dns,
    Udp,
    /// Recognised for each intercepted connection. No URL has it.
    Any,
}

const SCHEMES: [(&str, Scheme); 11] = [
    ("http", Scheme::Http),
    ("https", Scheme::Https),
    ("h2c", Scheme::H2c),
    ("tcp", Scheme::Tcp),
    ("tls", Scheme::Tls),
    ("postgres", Scheme::Postgres),
    ("mysql", Scheme::Mysql),
    ("redis", Scheme::Redis),
    ("rediss", Scheme::Rediss),
    ("dns", Scheme::Dns),
    ("udp", Scheme::Udp),
];

const OTHER_PORTS: [(u16, &str); 12] = [
    (1433, "SQL Server"),
    (1521, "Oracle"),
    (1883, "MQTT"),
    (3306, "MySQL"),
    (4222, "NATS"),
    (5432, "PostgreSQL"),
    (5672, "RabbitMQ"),
    (6379, "Redis"),
    (9042, "Cassandra"),
    (9092, "Kafka"),
    (11211, "Memcached"),
    (27017, "MongoDB"),
];

#[derive(Clone)]
pub struct UpstreamConfig {
    pub scheme: Scheme,
    pub endpoint: Endpoint,
    /// The host and port as they were written, which Toxiproxy's clients expect back.
    pub written: Arc<str>,
    /// Sent in place of the caller's `Host`.
    pub host: Option<Authority>,
    pub tls: Option<Arc<UpstreamTls>>,
    /// For a protocol that begins TLS itself, after some plain bytes.
    pub inner_tls: Option<Arc<UpstreamTls>>,
    /// On TCP: the upstream answers every message, so a caller without a reply is known to be waiting.
    pub always_replies: bool,
    /// Whether the scheme was left out, so that HTTP is only assumed.
    pub is_scheme_assumed: bool,
    /// A hash of the TLS settings and their files, to tell whether a reload changed them.
    pub(super) tls_hash: u64,
}

impl Scheme {
    pub fn protocol(self) -> Protocol {
        match self {
            Scheme::Http | Scheme::Https | Scheme::H2c => Protocol::Http,
            Scheme::Tcp | Scheme::Tls => Protocol::Tcp,
            Scheme::Postgres => Protocol::Postgres,
            Scheme::Mysql => Protocol::Mysql,
            Scheme::Redis | Scheme::Rediss => Protocol::Redis,
            Scheme::Dns => Protocol::Dns,
            Scheme::Udp => Protocol::Udp,
            Scheme::Any => Protocol::Any,
        }
    }

    pub fn uses_tls(self) -> bool {
        matches!(self, Scheme::Https | Scheme::Tls | Scheme::Rediss)
    }

    /// Whether the protocol begins TLS itself, after some plain bytes.
    pub fn has_inner_tls(self) -> bool {
        matches!(self, Scheme::Postgres | Scheme::Mysql)
    }

    pub fn default_port(self) -> Option<u16> {
        match self {
            Scheme::Http | Scheme::H2c => Some(80),
            Scheme::Https => Some(443),
            Scheme::Postgres => Some(5432),
            Scheme::Mysql => Some(3306),
            Scheme::Redis | Scheme::Rediss => Some(6379),
            Scheme::Dns => Some(53),
            Scheme::Tcp | Scheme::Tls | Scheme::Udp | Scheme::Any => None,
        }
    }
}

impl UpstreamConfig {
    pub fn from_url(text: &str) -> Result<UpstreamConfig, String> {
        let upstream = UpstreamConfig::before_tls(text)?;
        let tls = upstream
            .scheme
            .uses_tls()
            .then(|| UpstreamTls::new(Some(upstream.endpoint.name()), Trust::System, None, &[]));
        Ok(UpstreamConfig { tls: tls.transpose()?.map(Arc::new), ..upstream })
    }

    fn before_tls(text: &str) -> Result<UpstreamConfig, String> {
        let (scheme, endpoint) = read_url(text)?;
        let upstream = UpstreamConfig::plain(scheme, endpoint.clone(), &endpoint.to_string());
        let host = upstream.authority().filter(|_| scheme == Scheme::Https);
        Ok(UpstreamConfig { host, is_scheme_assumed: !text.contains("://"), ..upstream })
    }

    pub(super) fn read(proxy: &Fields, files: &mut Files) -> Result<UpstreamConfig, ConfigError> {
        let node = proxy.require("upstream", "localhost:8080")?;
        let mut upstream = node.read(UpstreamConfig::before_tls)?;
        let (scheme, protocol) = (upstream.scheme, upstream.scheme.protocol());
        // MySQL's logins differ with and without TLS, so a caller's TLS has to go on to the server.
        let has_inner_tls = scheme.has_inner_tls()
            && (proxy.get("upstream_tls").is_some() || (scheme == Scheme::Mysql && proxy.get("tls").is_some()));
        if scheme.uses_tls() || has_inner_tls {
            let (tls, hash) = tls::read_client_tls(
                proxy.get("upstream_tls"),
                node,
                Some(upstream.endpoint.name()),
                Trust::System,
                files,
            )?;
            *(if has_inner_tls { &mut upstream.inner_tls } else { &mut upstream.tls }) = Some(Arc::new(tls));
            upstream.tls_hash = hash;
        } else {
            proxy.forbid(
                &["upstream_tls"],
                "needs an upstream that starts with `https://` or `tls://`, or a database's",
            )?;
        }
        if protocol != Protocol::Http {
            proxy.forbid(&["host"], &protocol.is_not("an HTTP"))?;
        }
        if protocol != Protocol::Tcp {
            proxy.forbid(
                &["always_replies"],
                &format!("is for raw TCP: on {protocol}, tarpit knows what has an answer"),
            )?;
        }
        if protocol.is_datagram() {
            proxy.forbid(&["tls"], &protocol.is_not("a connection to the"))?;
        }
        upstream.always_replies = proxy.with("always_replies", Node::flag)?.unwrap_or(false);
        let host = proxy.read("host", |text| match text.trim().to_lowercase().as_str() {
            "keep" => Ok(None),
            "upstream" => Ok(upstream.authority()),
            _ => {
                text.trim().parse().map(Some).map_err(|_| format!("`{text}` is not `keep`, `upstream` or a host name"))
            }
        })?;
        upstream.host = host.unwrap_or(upstream.host);
        Ok(upstream)
    }

    pub fn plain(scheme: Scheme, endpoint: Endpoint, written: &str) -> UpstreamConfig {
        UpstreamConfig {
            scheme,
            endpoint,
            written: written.into(),
            host: None,
            tls: None,
            inner_tls: None,
            tls_hash: 0,
            always_replies: false,
            is_scheme_assumed: false,
        }
    }

    /// Whether it stands for wherever each intercepted connection was going.
    pub fn is_chosen_by_caller(&self) -> bool {
        self.endpoint.host.is_empty()
    }

    /// What to write for an upstream that does not speak HTTP.
    pub fn tcp_advice(&self) -> String {
        if self.is_chosen_by_caller() {
            return "to relay it as it is, give its proxy `protocol: tcp`".into();
        }
        let scheme = if self.tls.is_some() { "tls" } else { "tcp" };
        format!(
            "if this is a database or another protocol than HTTP, write the upstream as `{scheme}://{}`",
            self.endpoint
        )
    }

    /// A warning for an upstream that is taken for HTTP, although its port is known for another protocol.
    pub fn doubt(&self) -> Option<String> {
        let (_, name) = OTHER_PORTS.iter().find(|(port, _)| self.is_scheme_assumed && *port == self.endpoint.port)?;
        Some(format!("an upstream without a scheme is taken for HTTP, but its port is {name}'s: {}", self.tcp_advice()))
    }

    /// Stored messages record this, so it is part of the spool's format.
    pub fn identity(&self) -> String {
        match self.host.as_ref().filter(|host| Some(*host) != self.authority().as_ref()) {
            Some(host) => format!("{self} as {host}"),
            None => self.to_string(),
        }
    }

    /// The upstream's own name, as a `Host` header gives it.
    pub fn authority(&self) -> Option<Authority> {
        let full = if self.endpoint.path().is_some() { self.endpoint.name().into() } else { self.endpoint.to_string() };
        let short = self.scheme.default_port().and_then(|port| full.strip_suffix(&format!(":{port}")));
        short.unwrap_or(&full).parse().ok()
    }
}

impl PartialEq for UpstreamConfig {
    fn eq(&self, other: &Self) -> bool {
        (self.scheme, &self.endpoint, &self.written, &self.host, self.tls_hash, self.always_replies)
            == (other.scheme, &other.endpoint, &other.written, &other.host, other.tls_hash, other.always_replies)
    }
}

pub fn read_url(text: &str) -> Result<(Scheme, Endpoint), String> {
    let (scheme, address) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
    let scheme = scheme.to_ascii_lowercase();
    let (scheme, address) = match (scheme.as_str(), scheme.strip_suffix("+unix")) {
        ("unix", _) => ("http", format!("unix:{address}")),
        (_, Some(scheme)) => (scheme, format!("unix:{address}")),
        ("postgresql", _) => ("postgres", address.to_owned()),
        ("mariadb", _) => ("mysql", address.to_owned()),
        (scheme, None) => (scheme, address.to_owned()),
    };
    let Some((_, scheme)) = SCHEMES.into_iter().find(|(name, _)| *name == scheme) else {
        return Err(match scheme {
            "ws" => "WebSocket starts as HTTP: write `http://`".into(),
            "wss" | "grpcs" => format!("`{scheme}` is HTTP over TLS: write `https://`"),
            "amqp" | "mongodb" => {
                format!("tarpit relays `{scheme}` as raw TCP: write `tcp://HOST:PORT`")
            }
            "grpc" => "gRPC is HTTP/2: write `h2c://`, or `https://` with TLS".into(),
            _ => unknown("scheme", scheme, SCHEMES.iter().map(|(name, _)| *name)),
        });
    };
    match unix_path(&address) {
        Some(_) if scheme.protocol().is_datagram() => {
            return Err(format!("`{scheme}://` takes a host and port, not a Unix socket"));
        }
        Some(path) => return Ok((scheme, Endpoint::unix(&path?))),
        None => {}
    }
    let address = address.strip_suffix('/').unwrap_or(&address);
    if address.contains('@') {
        return Err(
            "an upstream takes no credentials, since callers' own pass through: give only the host and port".into()
        );
    }
    if address.contains(['/', '?', '#']) {
        return Err("an upstream takes no path, since callers' own pass through: give only the host and port".into());
    }
    match Endpoint::parse(address, scheme.default_port())? {
        Endpoint { port: 0, .. } => Err("nothing listens on port 0: give the upstream's real port".into()),
        endpoint => Ok((scheme, endpoint)),
    }
}

/// Splits `http://host/path?query` or `name/path` where the path begins.
pub fn split_path(text: &str) -> (&str, &str) {
    let start = text.find("://").filter(|at| !text[..*at].contains('/')).map_or(0, |at| at + 3);
    text.split_at(text[start..].find(['/', '?']).map_or(text.len(), |at| start + at))
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(SCHEMES.get(*self as usize).map_or("auto", |(name, _)| name))
    }
}

impl fmt::Display for UpstreamConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_chosen_by_caller() {
            true => f.write_str("as the caller chose"),
            false => write!(f, "{}://{}", self.scheme, self.endpoint),
        }
    }
}
