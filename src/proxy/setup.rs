//! What a proxy does at one moment. It never changes: a new one takes its place.

use std::net::SocketAddr;
use std::sync::Arc;

use super::upstream::Upstream;
use crate::config::{OTHER_ROUTE, Route, UpstreamConfig};
use crate::fault::{Protocol, Stage};
use crate::guard::Posted;
use crate::metrics::{Metrics, RouteMeter};
use crate::rule::{MatchContext, RuleSet, Traffic};

#[derive(Clone)]
pub struct Setup {
    /// As bound, so never port 0.
    pub address: SocketAddr,
    pub rules: Arc<RuleSet>,
    pub guards: Arc<[Arc<Posted>]>,
    pub(super) tls: Option<Arc<rustls::ServerConfig>>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) routes: Arc<Routes>,
}

impl Setup {
    pub fn protocol(&self) -> Protocol {
        self.upstream.config.scheme.protocol()
    }

    /// Calls `read` with what a rule or guard for this proxy may refer to.
    pub fn with_context<T>(&self, read: impl FnOnce(MatchContext) -> T) -> T {
        let routes: Vec<_> =
            self.routes.named.iter().map(|(route, _)| route.name.clone()).chain([OTHER_ROUTE.into()]).collect();
        read(MatchContext { protocol: self.protocol(), stage: Stage::Request, routes: Some(&routes) })
    }

    pub fn upstream(&self) -> &UpstreamConfig {
        &self.upstream.config
    }
}

pub struct Routes {
    named: Vec<(Route, Arc<RouteMeter>)>,
    other: Arc<RouteMeter>,
}

impl Routes {
    pub fn new(proxy: &str, routes: Vec<Route>, metrics: &Metrics) -> Routes {
        let with_meter = |route: Route| {
            let meter = metrics.route(proxy, &route.name);
            (route, meter)
        };
        Routes { named: routes.into_iter().map(with_meter).collect(), other: metrics.route(proxy, OTHER_ROUTE) }
    }

    /// The first route that matches, and whether it is a streaming one.
    pub fn choose(&self, traffic: &Traffic) -> (&Arc<RouteMeter>, bool) {
        let found = self.named.iter().find(|(route, _)| route.matcher.matches(traffic));
        found.map_or((&self.other, false), |(route, meter)| (meter, route.streaming))
    }
}
