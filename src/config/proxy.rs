//! One proxy.

use std::net::SocketAddr;

use super::{Files, ListenerTls, Toxic, UpstreamConfig};
use crate::fault::{Protocol, Stage};
use crate::guard::Guard;
use crate::net;
use crate::rule::{self, MatchContext, Matcher, Rule};
use crate::syntax::{Mistake, Node};

/// The `route` label of traffic that no route matches.
pub const OTHER_ROUTE: &str = "other";
const MAX_ROUTES: usize = 1_000;
const KEYS: [&str; 10] = [
    "listen",
    "upstream",
    "routes",
    "rules",
    "guards",
    "host",
    "tls",
    "upstream_tls",
    "envoy_headers",
    "always_replies",
];

#[derive(Clone)]
pub struct ProxyConfig {
    pub name: String,
    pub listen: SocketAddr,
    pub is_listening: bool,
    /// `listen` as a Toxiproxy client wrote it, which that client expects back until the proxy has listened.
    pub listen_as_written: Option<String>,
    pub tls: Option<ListenerTls>,
    pub upstream: UpstreamConfig,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub guards: Vec<Guard>,
    /// Those of a Toxiproxy file.
    pub toxics: Vec<Toxic>,
    /// A hash of the file that it stands in.
    pub text: u64,
}

#[derive(Clone)]
pub struct Route {
    pub name: String,
    pub matcher: Matcher,
    /// Long-lived on purpose, so not counted as stuck.
    pub streaming: bool,
}

impl ProxyConfig {
    pub(super) fn read(name: &Node, node: &Node, files: &mut Files) -> Result<ProxyConfig, Mistake> {
        let name = name.read(rule::read_name)?;
        let fields = node.fields(&KEYS)?;
        let listen = fields.require("listen", "8081")?.read(net::listen_address)?;
        let upstream = UpstreamConfig::read(&fields, files)?;
        let protocol = upstream.scheme.protocol();
        let routes = fields.with("routes", |routes| read_routes(routes, protocol))?.unwrap_or_default();

        let route_names: Vec<String> =
            routes.iter().map(|route| route.name.clone()).chain([OTHER_ROUTE.into()]).collect();
        let context = MatchContext { protocol, stage: Stage::Request, routes: Some(&route_names) };
        let mut rules = Rule::read_all(fields.with("rules", Node::list)?.unwrap_or_default(), context)?;
        rules.extend(fields.with("envoy_headers", |node| rule::read_envoy_rules(node, context))?.unwrap_or_default());

        let guards =
            Guard::read_all(fields.with("guards", Node::list)?.unwrap_or_default(), context, !files.are_forbidden)?;

        let known_as = [name.clone(), upstream.endpoint.host.clone(), listen.ip().to_string()];
        let tls = fields.with("tls", |node| ListenerTls::read(node, protocol, &known_as, files))?.flatten();
        Ok(ProxyConfig {
            name,
            listen,
            tls,
            upstream,
            routes,
            rules,
            guards,
            is_listening: true,
            listen_as_written: None,
            toxics: Vec::new(),
            text: node.source_hash(),
        })
    }
}

fn read_routes(node: &Node, protocol: Protocol) -> Result<Vec<Route>, Mistake> {
    if let Some((extra, _)) = node.entries()?.get(MAX_ROUTES) {
        return Err(extra.mistake(format!("a proxy takes at most {MAX_ROUTES} routes")));
    }
    let read = |(name, node): &(Node, Node)| {
        let fields = Matcher::filled(node)?.fields(&[&Matcher::KEYS[..], &["streaming"]].concat())?;
        fields.forbid(&["route", "status"], "cannot select a route, which is chosen from the request alone")?;
        Ok(Route {
            name: name.read(rule::read_name)?,
            matcher: Matcher::from_fields(&fields, MatchContext { protocol, stage: Stage::Request, routes: None })?,
            streaming: fields.with("streaming", Node::flag)?.unwrap_or(false),
        })
    };
    node.entries()?.iter().map(read).collect()
}
