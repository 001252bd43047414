//! One proxy as the engine keeps it: what its configuration says, what was added or cleared since, and the sum of those.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio_util::sync::DropGuard;

use super::certificates::ServerTls;
use super::control::check_counts;
use super::lease::Lease;
use super::{Engine, Refusal};
use crate::config::ProxyConfig;
use crate::fault::{Outage, Step};
use crate::guard::Posted;
use crate::net::{self, Instant};
use crate::proxy::caller::{self, Notice};
use crate::proxy::door::Door;
use crate::proxy::setup::Routes;
use crate::proxy::upstream::Upstream;
use crate::proxy::worker::Workers;
use crate::proxy::{Proxy, Setup, courier};
use crate::rule::{Armed, RuleSet};

pub struct Running {
    pub proxy: Arc<Proxy>,
    pub source: Arc<str>,
    /// As configured, so perhaps port 0.
    pub listen: SocketAddr,
    /// `None` while it does not listen.
    pub door: Option<Arc<Door>>,
    pub own_rules: Vec<Arc<Armed>>,
    own_guards: Arc<[Arc<Posted>]>,
    /// The names of own rules that stay lifted until the text with the hash `text` is edited.
    cleared: HashSet<Arc<str>>,
    text: u64,
    pub leases: Vec<Lease>,
    /// One for each spool.
    pub couriers: Vec<(Arc<Posted>, DropGuard)>,
}

impl Running {
    /// Does nothing until it is configured.
    pub fn new(config: &ProxyConfig, engine: &Engine, source: &str) -> Running {
        let (name, metrics) = (config.name.clone(), &engine.metrics);
        let (upstream, routes) = (
            Upstream::new(config.upstream.clone()),
            Arc::new(Routes::new(&name, config.upstream.scheme.protocol(), Vec::new(), metrics)),
        );
        let setup = Setup {
            address: config.listen,
            rules: Arc::default(),
            guards: Arc::default(),
            tls: None,
            upstream,
            routes,
        };
        let (meter, logs_exchanges) = (metrics.proxy(&name), engine.options.log_exchanges);
        let proxy = Arc::new(Proxy {
            name,
            meter,
            setup: ArcSwap::from_pointee(setup),
            logs_exchanges,
            tap: engine.options.tap.clone(),
            warned: Default::default(),
        });
        let (door, own_rules, own_guards, cleared, text, leases, couriers) = Default::default();
        Running {
            proxy,
            source: source.into(),
            listen: config.listen,
            door,
            own_rules,
            own_guards,
            cleared,
            text,
            leases,
            couriers,
        }
    }

    pub async fn configure(
        &mut self,
        config: ProxyConfig,
        tls: ServerTls,
        door: Option<Arc<Door>>,
        seed: u64,
        engine: &Engine,
        source: &str,
    ) {
        let (name, before) = (config.name.as_str(), self.proxy.setup());
        let is_new_door = door.as_ref().map(Arc::as_ptr) != self.door.as_ref().map(Arc::as_ptr);
        let address = door.as_ref().map_or(config.listen, |door| door.address);
        if is_new_door || before.upstream.config != config.upstream {
            let (state, over) = (
                if door.is_some() { "listening" } else { "not listening" },
                if tls.is_some() { " with TLS" } else { "" },
            );
            tracing::info!(proxy = name, source, "{state} on {address}{over}, forwarding to {}", config.upstream);
        }
        if std::mem::replace(&mut self.text, config.text) != config.text {
            self.cleared.clear();
        }
        let mut rules = config.rules;
        let leased = self.leased_names();
        rules.retain(|rule| !self.cleared.contains(&rule.name) && !leased.contains(&*rule.name));
        self.own_rules = RuleSet::arm(rules, &self.own_rules, name, seed, &engine.metrics);
        self.own_guards = Posted::all(config.guards, &self.own_guards, name, &engine.metrics);
        (self.listen, self.door) = (config.listen, door);
        if source == super::CONFIGURATION {
            self.source = source.into();
        }
        let upstream = if before.upstream.config == config.upstream {
            before.upstream.clone()
        } else {
            Upstream::new(config.upstream)
        };
        let routes = Arc::new(Routes::new(name, before.protocol(), config.routes, &engine.metrics));
        self.put_in_force(
            Setup { address, tls, upstream, routes, ..Setup::clone(&before) },
            is_new_door,
            &engine.workers,
            source,
        )
        .await;
        let mut kept = std::mem::take(&mut self.couriers);
        kept.retain(|_| Arc::ptr_eq(&before.upstream, &self.proxy.setup().upstream));
        for posted in self.own_guards.iter() {
            let meter = || engine.metrics.spool(name, &posted.guard.name, courier::RESULTS);
            let running = kept.extract_if(.., |(old, _)| Arc::ptr_eq(old, posted)).next();
            let start = || Some((posted.clone(), courier::start(&self.proxy, posted, meter, &engine.workers)?));
            self.couriers.extend(running.or_else(start));
        }
    }

    pub async fn listen_again(&mut self, workers: &Arc<Workers>) -> Result<(), String> {
        let before = self.proxy.setup();
        let address = self.door.insert(Door::open(super::doors::bind(before.address)?, workers)).address;
        self.put_in_force(Setup { address, ..Setup::clone(&before) }, true, workers, "").await;
        Ok(())
    }

    pub fn has_armed_since(&self, time: Instant) -> bool {
        self.proxy.setup().rules.all().iter().any(|armed| armed.since() >= time)
    }

    /// Its leases stay when it is configured anew, and the limits hold for the sum.
    pub fn check_room_for(&self, config: &ProxyConfig) -> Result<(), Refusal> {
        let leased = self.leased_names();
        let rules = leased.len() + config.rules.iter().filter(|rule| !leased.contains(&*rule.name)).count();
        check_counts(rules, config.guards.len() + self.leases.iter().map(|lease| lease.guards.len()).sum::<usize>())
    }

    pub fn leased_names(&self) -> HashSet<&str> {
        names(self.leases.iter().flat_map(|lease| &lease.rules))
    }

    /// Takes out the rules of chosen names, with whatever else their leases hold. Call [`Running::refresh`] next.
    pub fn clear(&mut self, is_chosen: impl Fn(&str) -> bool) {
        let own = self.own_rules.extract_if(.., |armed| is_chosen(&armed.rule.name));
        self.cleared.extend(own.map(|armed| armed.rule.name.clone()));
        self.leases.retain_mut(|lease| !lease.rules.iter().any(|armed| is_chosen(&armed.rule.name)) || lease.revoke());
    }

    /// With the leases that have no rule.
    pub fn clear_all(&mut self) {
        self.clear(|_| true);
        self.leases.retain_mut(Lease::revoke);
    }

    /// Resolves once what was added or cleared is in force.
    pub async fn refresh(&self, workers: &Workers, source: &str) {
        self.put_in_force(Setup::clone(&self.proxy.setup()), false, workers, source).await;
    }

    /// Lifts its faults, and tells its connections to finish.
    pub async fn retire(&mut self, workers: &Workers, source: &str) {
        self.door = None;
        self.couriers.clear();
        self.clear_all();
        self.refresh(workers, source).await;
        caller::notify(workers, &self.proxy, Notice::Drain).await;
    }

    /// Waits for a worker only where a worker has to act, so that a change of plain rules never queues behind traffic.
    async fn put_in_force(&self, rest: Setup, is_new_door: bool, workers: &Workers, source: &str) {
        let rules: Vec<_> =
            self.own_rules.iter().chain(self.leases.iter().flat_map(|lease| &lease.rules)).cloned().collect();
        let guards: Arc<[_]> =
            self.own_guards.iter().chain(self.leases.iter().flat_map(|lease| &*lease.guards)).cloned().collect();
        let (armed, lifted) = difference(rest.rules.all(), &rules);
        let (posted, withdrawn) = difference(&rest.guards, &guards);
        let is_same = rest.rules.all().iter().map(Arc::as_ptr).eq(rules.iter().map(Arc::as_ptr));
        let rules = if is_same { rest.rules.clone() } else { Arc::new(RuleSet::new(rules)) };
        self.proxy.setup.store(Arc::new(Setup { rules, guards, ..rest }));

        let is_outage = |armed: &Arc<Armed>| matches!(armed.rule.fault.step, Step::Outage(_));
        if let Some(door) = self.door.as_ref().filter(|_| is_new_door || armed.iter().chain(&lifted).any(is_outage)) {
            door.serve(&self.proxy).await;
        }
        if armed.iter().any(|armed| armed.rule.fault.acts_on_idle_connections()) {
            caller::notify(workers, &self.proxy, Notice::NewRules).await;
        }
        let proxy = &self.proxy.name;
        for lifted in lifted {
            lifted.switch.lift();
            tracing::info!(proxy, rule = &*lifted.rule.name, source, "lifted");
        }
        armed.iter().for_each(|armed| {
            tracing::info!(proxy, rule = &*armed.rule.name, source, "armed: {}{}", armed.rule, caveat(armed))
        });
        withdrawn.iter().for_each(|posted| tracing::info!(proxy, guard = &*posted.guard.name, source, "withdrawn"));
        posted.iter().for_each(|posted| {
            tracing::info!(proxy, guard = &*posted.guard.name, source, "guarding: {}", posted.guard)
        });
    }
}

pub fn names<'a>(rules: impl Iterator<Item = &'a Arc<Armed>>) -> HashSet<&'a str> {
    rules.map(|armed| &*armed.rule.name).collect()
}

/// What has come, and what has gone.
fn difference<T>(before: &[Arc<T>], after: &[Arc<T>]) -> (Vec<Arc<T>>, Vec<Arc<T>>) {
    let missing = |these: &[Arc<T>], from: &[Arc<T>]| {
        let from: HashSet<_> = from.iter().map(Arc::as_ptr).collect();
        these.iter().filter(|one| !from.contains(&Arc::as_ptr(one))).cloned().collect()
    };
    (missing(after, before), missing(before, after))
}

fn caveat(armed: &Armed) -> &'static str {
    match armed.rule.fault.step {
        _ if armed.rule.has_expired() => "; its `until` has passed, so it will never fire",
        Step::Outage(Outage::Blackhole) if net::can_drop_packets() => "; open connections go silent down to the ACKs",
        Step::Outage(Outage::Blackhole) => "; open connections go silent but still ACK, for lack of CAP_NET_ADMIN",
        _ => "",
    }
}
