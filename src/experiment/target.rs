//! Where a load, a stand-in or a probe sends its requests: `NAME/path` through a proxy, or a URL.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::uri::PathAndQuery;

use crate::net::Endpoint;
use crate::net::client::Client;
use crate::net::tls::{Trust, UpstreamTls};
use crate::spec::yaml::{ConfigError, Node, unknown};
use crate::spec::{Files, ProxyConfig, Scheme, read_client_tls, read_url, split_path};

/// Each proxy's address, as bound.
pub type Addresses = HashMap<String, SocketAddr>;

#[derive(Clone)]
pub struct Target {
    pub place: Place,
    /// The path and the query.
    pub path: String,
    pub tls: Option<Arc<UpstreamTls>>,
}

#[derive(Clone, PartialEq)]
pub enum Place {
    Proxy(String),
    Address(Endpoint),
}

/// What a target can name.
#[derive(Default)]
pub struct Known {
    /// Each proxy's name, and whether it listens for TLS.
    proxies: Vec<(String, bool)>,
    /// Each service's paths.
    pub services: Vec<(String, Vec<String>)>,
}

impl Known {
    pub fn new(proxies: &[ProxyConfig], services: &[(Node, Node)]) -> Result<Known, ConfigError> {
        let mut known = Known {
            proxies: proxies
                .iter()
                .filter(|proxy| proxy.intercept.is_none())
                .map(|proxy| (proxy.name.clone(), proxy.tls.is_some()))
                .collect(),
            services: Vec::new(),
        };
        for (name, service) in services {
            let paths = service.entries_at("routes")?.iter().map(|(path, _)| path.read(read_path));
            known.services.push((name.text()?.trim().to_owned(), paths.collect::<Result<_, _>>()?));
        }
        Ok(known)
    }

    /// The indices of a service and of one of its routes. `None` if `name` is not a service.
    pub fn route(&self, name: &str, path: &str) -> Result<Option<(usize, usize)>, String> {
        let Some(service) = self.services.iter().position(|(known, _)| known == name) else { return Ok(None) };
        let (paths, path) = (&self.services[service].1, path.split('?').next().unwrap_or_default());
        let route = paths.iter().position(|known| known == path);
        route
            .map(|route| Some((service, route)))
            .ok_or_else(|| unknown("route", path, paths.iter().map(String::as_str)))
    }
}

impl Target {
    /// `tls` has the keys of `upstream_tls`.
    pub fn read(node: &Node, tls: Option<&Node>, known: &Known, files: &mut Files) -> Result<Target, ConfigError> {
        let text = node.text()?.trim();
        let (head, path) = split_path(text);
        let path = node.read(|_| read_path(path))?;

        let (place, host, uses_tls) = if head.contains("://") {
            match node.read(|_| read_url(head))? {
                (scheme @ (Scheme::Http | Scheme::Https), endpoint) => {
                    (Place::Address(endpoint.clone()), endpoint.host, scheme == Scheme::Https)
                }
                _ => return Err(node.error("this takes an `http://` or `https://` URL")),
            }
        } else {
            let Some((name, uses_tls)) = known.proxies.iter().find(|(name, _)| name == head) else {
                return Err(node.error(match known.proxies.is_empty() || head.contains(':') {
                    true => format!("`{text}` is not a URL: start it with `http://`"),
                    false => unknown("service or proxy", head, known.proxies.iter().map(|(name, _)| name.as_str())),
                }));
            };
            node.read(|_| known.route(name, &path))?;
            (Place::Proxy(name.clone()), "localhost".to_owned(), *uses_tls)
        };
        let tls = match (uses_tls, tls, &place) {
            (false, Some(tls), _) => {
                return Err(tls.error("`tls` needs an `https://` URL, or a proxy that has `tls`"));
            }
            (false, None, _) => None,
            // The target is tarpit's own listener, so its certificate needs no check.
            (true, None, Place::Proxy(_)) => {
                Some(node.read(|_| UpstreamTls::new(Some(&host), Trust::Anyone, None, &[]))?)
            }
            (true, ..) => Some(read_client_tls(tls, node, Some(&host), Trust::System, files)?.0),
        };
        Ok(Target { place, path, tls: tls.map(Arc::new) })
    }

    pub fn client(&self, addresses: &Addresses) -> Client {
        Client::new(self.endpoint(addresses), self.tls.clone())
    }

    pub fn endpoint(&self, addresses: &Addresses) -> Endpoint {
        match &self.place {
            Place::Address(endpoint) => endpoint.clone(),
            Place::Proxy(name) => {
                let address =
                    crate::net::from_here(addresses.get(name).copied().unwrap_or((Ipv4Addr::LOCALHOST, 0).into()));
                Endpoint { host: address.ip().to_string(), port: address.port() }
            }
        }
    }
}

pub fn read_path(text: &str) -> Result<String, String> {
    let path = format!("/{}", text.trim().strip_prefix('/').unwrap_or(text.trim()));
    match path.replace(UUID, "0").parse::<PathAndQuery>() {
        Ok(_) => Ok(path),
        Err(_) => Err("the path has a space or another character that must be percent-encoded".into()),
    }
}

/// Stands for a value that is new in each request.
pub const UUID: &str = "${uuid}";
