//! The keys of a proxy that has `intercept` in place of `listen` and `upstream`.

use std::sync::Arc;

use super::address_pattern::AddressPatterns;
use super::files::Files;
use super::protocol::Protocol;
use super::tls::read_client_tls;
use super::upstream::{Scheme, UpstreamConfig};
use super::yaml::{ConfigError, Fields, Node};
use crate::net::Endpoint;
use crate::net::tls::{Trust, UpstreamTls};

#[derive(Clone)]
pub struct Intercept {
    pub patterns: AddressPatterns,
    /// How upstreams are verified, if TLS is to be opened.
    pub tls: Option<Arc<UpstreamTls>>,
    pub has_upstream_tls: bool,
}

impl Intercept {
    /// Also returns the proxy's upstream. That is a real one only where a spool has to deliver to it.
    pub(super) fn read(
        node: &Node,
        proxy: &Fields,
        files: &mut Files,
    ) -> Result<(Intercept, UpstreamConfig), ConfigError> {
        proxy.forbid(
            &["listen", "upstream", "host"],
            "cannot go with `intercept`, which passes each connection on to where the program sent it: remove one",
        )?;
        let patterns = AddressPatterns::read(node)?;
        let tls =
            match proxy.with("tls", |tls| tls.flag().or_else(|_| tls.choice(&[("auto", true), ("off", false)])))? {
                Some(true) => Some(read_client_tls(proxy.get("upstream_tls"), node, None, Trust::AsPrograms, files)?),
                _ => proxy
                    .forbid(&["upstream_tls"], "needs `tls: auto`, since TLS is otherwise relayed unopened")
                    .map(|()| None)?,
            };
        let schemes = [
            ("http", Scheme::Http),
            ("tcp", Scheme::Tcp),
            ("postgres", Scheme::Postgres),
            ("mysql", Scheme::Mysql),
            ("redis", Scheme::Redis),
            ("dns", Scheme::Dns),
            ("auto", Scheme::Any),
        ];
        let scheme = proxy.with("protocol", |protocol| protocol.choice(&schemes))?.unwrap_or(Scheme::Any);
        let mut upstream = UpstreamConfig::plain(scheme, Endpoint { host: String::new(), port: 0 }, "");
        upstream.always_replies = proxy.with("always_replies", Node::flag)?.unwrap_or(false);
        let guards = proxy.with("guards", Node::list)?.unwrap_or_default();
        if let Some(spool) =
            guards.iter().find_map(|guard| guard.get("spool")).filter(|_| matches!(scheme, Scheme::Http | Scheme::Any))
        {
            let endpoint = patterns.only_endpoint().ok_or_else(|| {
                spool.error("a spool delivers to one upstream, so its proxy must intercept exactly one `HOST:PORT`")
            })?;
            upstream = UpstreamConfig::plain(if tls.is_some() { Scheme::Https } else { Scheme::Http }, endpoint, "");
            if let Some((tls, hash)) = &tls {
                upstream.tls = Some(Arc::new(node.read(|_| tls.toward(&upstream.endpoint.host, &[]))?));
                upstream.tls_hash = *hash;
            }
        }
        if upstream.scheme.protocol() == Protocol::Http {
            proxy.forbid(&["always_replies"], "is for raw TCP: on HTTP every request has an answer")?;
        }
        Ok((
            Intercept {
                patterns,
                has_upstream_tls: proxy.get("upstream_tls").is_some(),
                tls: tls.map(|(tls, _)| Arc::new(tls)),
            },
            upstream,
        ))
    }
}
