//! The configuration of one proxy and its routes.

use super::intercept::Intercept;
use std::net::{Ipv4Addr, SocketAddr};

use super::files::Files;
use super::guard::Guard;
use super::rule::{MatchContext, Matcher, Rule, read_envoy_rules, read_name};
use super::tls::ListenerTls;
use super::toxic::Toxic;
use super::upstream::UpstreamConfig;
use super::yaml::{ConfigError, Fields, Node};
use crate::net::Listen;

/// The `route` label of traffic that no route matches.
pub const OTHER_ROUTE: &str = "other";
const MAX_ROUTES: usize = 1_000;
const KEYS: [&str; 12] = [
    "intercept",
    "protocol",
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
    pub listen: Listen,
    pub is_listening: bool,
    /// If this is set, the proxy has no port of its own.
    pub intercept: Option<Intercept>,
    /// `listen` as a Toxiproxy client wrote it, which that client expects back until the proxy has listened.
    pub listen_as_written: Option<String>,
    pub tls: Option<ListenerTls>,
    pub upstream: UpstreamConfig,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub guards: Vec<Guard>,
    /// Toxics from a Toxiproxy file.
    pub toxics: Vec<Toxic>,
    /// A hash of the file that defines the proxy.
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
    pub fn new(name: &str, listen: SocketAddr, upstream: UpstreamConfig) -> ProxyConfig {
        let (name, (listen_as_written, tls, routes, rules, guards, toxics, text)) = (name.into(), Default::default());
        let listen =
            if upstream.scheme.protocol().is_datagram() { Listen::TcpAndUdp(listen) } else { Listen::Tcp(listen) };
        ProxyConfig {
            name,
            listen,
            is_listening: true,
            intercept: None,
            listen_as_written,
            tls,
            upstream,
            routes,
            rules,
            guards,
            toxics,
            text,
        }
    }

    pub fn read(name: &Node, node: &Node, files: &mut Files) -> Result<ProxyConfig, ConfigError> {
        let (name, fields) = (name.read(read_name)?, node.fields(&KEYS)?);
        let mut proxy = match fields.get("intercept") {
            Some(patterns) => {
                let (intercept, upstream) = Intercept::read(patterns, &fields, files)?;
                let proxy = ProxyConfig::new(&name, (Ipv4Addr::UNSPECIFIED, 0).into(), upstream);
                ProxyConfig { intercept: Some(intercept), is_listening: false, ..proxy }
            }
            None => {
                fields.forbid(&["protocol"], "needs `intercept`: here, the scheme of `upstream` names the protocol")?;
                let (listen, upstream) = (fields.require("listen", "8081")?, UpstreamConfig::read(&fields, files)?);
                let listen = listen.read(|text| Listen::parse(text, upstream.scheme.protocol().is_datagram()))?;
                if files.are_forbidden && (listen.address().is_none() || upstream.endpoint.path().is_some()) {
                    return Err(
                        node.error("input through the API cannot name a Unix socket: define this proxy in a rule file")
                    );
                }
                let proxy =
                    ProxyConfig { listen, ..ProxyConfig::new(&name, (Ipv4Addr::LOCALHOST, 0).into(), upstream) };
                let tls = fields.with("tls", |node| ListenerTls::read(node, proxy.automatic_tls(), files))?.flatten();
                ProxyConfig { tls, ..proxy }
            }
        };
        proxy.routes = fields.with("routes", |routes| read_routes(routes, proxy.context()))?.unwrap_or_default();
        proxy.read_rules_and_guards(&fields, files)?;

        Ok(ProxyConfig { text: node.source_hash(), ..proxy })
    }

    /// Call this once the routes are set, since rules and guards may name them.
    pub fn read_rules_and_guards(&mut self, fields: &Fields, files: &Files) -> Result<(), ConfigError> {
        let routes: Vec<_> = self.routes.iter().map(|route| route.name.clone()).chain([OTHER_ROUTE.into()]).collect();
        let context = MatchContext { routes: Some(&routes), ..self.context() };
        let list = |key| fields.with(key, Node::list).map(Option::unwrap_or_default);
        self.rules = Rule::read_all(list("rules")?, context)?;
        self.rules.extend(fields.with("envoy_headers", |node| read_envoy_rules(node, context))?.unwrap_or_default());
        self.guards = Guard::read_all(list("guards")?, context, !files.are_forbidden)?;
        Ok(())
    }

    fn context(&self) -> MatchContext<'static> {
        MatchContext { knows_callers: self.intercept.is_some(), ..MatchContext::new(self.upstream.scheme.protocol()) }
    }

    /// The settings that `tls: auto` gives this proxy.
    pub fn automatic_tls(&self) -> ListenerTls {
        let known_as = [
            &self.name,
            &self.upstream.endpoint.host,
            &self.listen.address().map(|address| address.ip().to_string()).unwrap_or_default(),
        ];
        ListenerTls::automatic(self.upstream.scheme.protocol(), &known_as.map(String::as_str))
    }
}

fn read_routes(node: &Node, context: MatchContext) -> Result<Vec<Route>, ConfigError> {
    if let Some((extra, _)) = node.entries()?.get(MAX_ROUTES) {
        return Err(extra.error(format!("a proxy takes at most {MAX_ROUTES} routes")));
    }
    let read = |(name, node): &(Node, Node)| {
        let fields = Matcher::filled(node)?.fields(&[&Matcher::KEYS[..], &["streaming"]].concat())?;
        fields.forbid(&["route", "status"], "cannot select a route, which is chosen from the request alone")?;
        Ok(Route {
            name: name.read(read_name)?,
            matcher: Matcher::from_fields(&fields, context)?,
            streaming: fields.with("streaming", Node::flag)?.unwrap_or(false),
        })
    };
    node.entries()?.iter().map(read).collect()
}
