//! What a destination does at one moment. It never changes: a new one takes its place.

use std::sync::Arc;

use super::upstream::Upstream;
use crate::guard::ActiveGuard;
use crate::metrics::{Code, Metrics, Outcome, RouteMeter};
use crate::rule::{Index, RuleSet};
use crate::spec::upstream::UpstreamConfig;
use crate::spec::{MatchContext, OTHER_ROUTE, Protocol, Route, Traffic};
use crate::spool::Spool;

/// The series of `requests_total` that exist from the start. One that appears with its first exchange hides from
/// `rate()` all that came before its first scrape, which may be a whole short fault.
const USUAL_ON_HTTP: [(Outcome, Code); 7] = [
    (Outcome::Forwarded, Code::Http(200)),
    (Outcome::Injected, Code::None),
    (Outcome::Injected, Code::Http(503)),
    (Outcome::Guarded, Code::Http(503)),
    (Outcome::Guarded, Code::Http(504)),
    (Outcome::UpstreamError, Code::Http(502)),
    (Outcome::Abandoned, Code::None),
];

#[derive(Clone)]
pub struct Snapshot {
    pub rules: Arc<RuleSet>,
    pub guards: Arc<[Arc<ActiveGuard>]>,
    /// One for each spool among the guards.
    pub spools: Arc<[Spool]>,
    pub upstream: Arc<Upstream>,
    pub routes: Arc<Routes>,
    pub is_intercepted: bool,
}

impl Snapshot {
    pub fn protocol(&self) -> Protocol {
        self.upstream.config.scheme.protocol()
    }

    /// Calls `read` with what a rule or guard for this proxy may refer to.
    pub fn with_context<T>(&self, read: impl FnOnce(MatchContext) -> T) -> T {
        let routes: Vec<_> =
            self.routes.named.iter().map(|(route, _)| route.name.clone()).chain([OTHER_ROUTE.into()]).collect();
        read(MatchContext {
            routes: Some(&routes),
            knows_callers: self.is_intercepted,
            ..MatchContext::new(self.protocol())
        })
    }

    pub fn upstream(&self) -> &UpstreamConfig {
        &self.upstream.config
    }
}

pub struct Routes {
    named: Vec<(Route, Arc<RouteMeter>)>,
    index: Index,
    other: Arc<RouteMeter>,
}

impl Routes {
    pub fn new(destination: &str, protocol: Protocol, routes: Vec<Route>, metrics: &Metrics) -> Routes {
        let index = Index::new(routes.iter().map(|route| &route.matcher).enumerate());
        let on_tcp = Outcome::ALL.map(|outcome| (outcome, Code::None));
        let usual: &[_] = match protocol {
            Protocol::Http => &USUAL_ON_HTTP,
            Protocol::Tcp | Protocol::Udp => &on_tcp,
            Protocol::Postgres | Protocol::Mysql | Protocol::Redis | Protocol::Dns => {
                &[&on_tcp[1..], &[(Outcome::Forwarded, Code::Ok)]].concat()
            }
            Protocol::Any => &[&USUAL_ON_HTTP[..], &on_tcp].concat(),
        };
        let meter = |route: &str| metrics.route(destination, route).expecting(usual);
        let with_meter = |route: Route| {
            let meter = meter(&route.name);
            (route, meter)
        };
        Routes { named: routes.into_iter().map(with_meter).collect(), index, other: meter(OTHER_ROUTE) }
    }

    /// The first route that matches, and whether it is a streaming one.
    pub fn choose(&self, traffic: &Traffic) -> (&Arc<RouteMeter>, bool) {
        let candidates = self.index.candidates(traffic);
        let found = candidates.iter().map(|at| &self.named[*at]).find(|(route, _)| route.matcher.matches(traffic));
        found.map_or((&self.other, false), |(route, meter)| (meter, route.streaming))
    }
}
