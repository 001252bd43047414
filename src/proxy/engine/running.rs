//! One proxy as the engine keeps it: what its configuration says, what was added or cleared since, and the sum of those.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio_util::sync::DropGuard;

use super::certificates::ServerTls;
use super::control::check_counts;
use super::lease::{Lease, Leaseholder, Terms};
use super::{Engine, Refusal};
use crate::config::{ProxyConfig, Toxic};
use crate::fault::{Outage, Protocol, Step};
use crate::guard::Posted;
use crate::net::{self, Instant};
use crate::proxy::caller::{self, Notice};
use crate::proxy::door::Door;
use crate::proxy::setup::Routes;
use crate::proxy::upstream::Upstream;

use crate::proxy::{Proxy, Setup, courier};
use crate::rule::{Armed, RuleSet};

pub struct Running {
    pub proxy: Arc<Proxy>,
    pub source: Arc<str>,
    /// As configured, so perhaps port 0.
    pub listen: SocketAddr,
    /// `None` while it does not listen.
    pub door: Option<Arc<Door>>,
    pub listen_as_written: Option<String>,
    /// One of these is out of force while a leased rule has its name.
    pub own_rules: Vec<Arc<Armed>>,
    /// The settings in its file, without the rules.
    file: Option<ProxyConfig>,
    /// The file's rules, while the API's settings stand in their place.
    set_aside: Vec<Arc<Armed>>,
    /// Whether those settings end with a lease.
    pub restores_file: bool,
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
        let descriptors = Default::default();
        let (upstream, routes) = (
            Upstream::new(config.upstream.clone(), &descriptors),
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
            outage: Default::default(),
            has_seen_http: Default::default(),
            descriptors,
        });
        let (door, own_rules, own_guards, cleared, text, leases, couriers) = Default::default();
        Running {
            proxy,
            source: source.into(),
            listen: config.listen,
            door,
            listen_as_written: config.listen_as_written.clone(),
            file: None,
            set_aside: Vec::new(),
            restores_file: false,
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
        mut config: ProxyConfig,
        tls: ServerTls,
        door: Option<Arc<Door>>,
        seed: u64,
        engine: &Engine,
        source: &str,
    ) {
        let (name, before) = (&config.name.clone(), self.proxy.setup());
        let is_new_door = door.as_ref().map(Arc::as_ptr) != self.door.as_ref().map(Arc::as_ptr);
        let address = door.as_ref().map_or(config.listen, |door| door.address);
        if is_new_door || before.upstream.config != config.upstream {
            let (state, over) = (
                if door.is_some() { "listening" } else { "not listening" },
                if tls.is_some() { " with TLS" } else { "" },
            );
            tracing::info!(proxy = name, source, "{state} on {address}{over}, forwarding to {}", config.upstream);
            config.upstream.doubt().inspect(|doubt| tracing::warn!(proxy = name, "{doubt}"));
        }
        let mut rules = std::mem::take(&mut config.rules);
        self.set_aside.append(&mut self.own_rules);
        if source == super::CONFIGURATION {
            if std::mem::replace(&mut self.text, config.text) != config.text {
                self.cleared.clear();
                self.lease_toxics(&config, seed, engine);
            }
            rules.retain(|rule| !self.cleared.contains(&rule.name));
            self.own_rules = RuleSet::arm(rules, &std::mem::take(&mut self.set_aside), name, seed, &engine.metrics);
            self.leases.retain(|lease| lease.holder != Leaseholder::Proxy);
            (self.file, self.restores_file, self.source) = (Some(config.clone()), false, source.into());
        }
        self.listen_as_written = config.listen_as_written.filter(|_| door.is_none());
        self.own_guards = Posted::all(config.guards, &self.own_guards, name, &engine.metrics);
        (self.listen, self.door) = (config.listen, door);

        let upstream = if before.upstream.config == config.upstream {
            before.upstream.clone()
        } else {
            Upstream::new(config.upstream, &self.proxy.descriptors)
        };
        let routes = Arc::new(Routes::new(name, before.protocol(), config.routes, &engine.metrics));
        self.put_in_force(
            Setup { address, tls, upstream, routes, ..Setup::clone(&before) },
            is_new_door,
            engine,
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

    /// A file's toxics are leased like the API's, so that Toxiproxy's clients can change and remove them.
    fn lease_toxics(&mut self, config: &ProxyConfig, seed: u64, engine: &Engine) {
        self.leases.retain(|lease| {
            let named = |toxic: &Toxic| config.toxics.iter().find(|wanted| wanted.name == toxic.name);
            lease.toxic.as_ref().is_none_or(|toxic| {
                named(toxic).map_or(&*lease.source != super::CONFIGURATION, |wanted| wanted == toxic)
            })
        });
        for toxic in &config.toxics {
            if self.leases.iter().all(|lease| lease.toxic.as_ref() != Some(toxic)) {
                self.leases.push(engine.lease(
                    &config.name,
                    Terms::for_toxic(toxic.clone()),
                    None,
                    seed,
                    super::CONFIGURATION,
                ));
            }
        }
    }

    /// The settings in its file, if they are due to come back.
    pub fn take_file_to_restore(&mut self) -> Option<ProxyConfig> {
        if self.leases.iter().any(|lease| lease.holder == Leaseholder::Proxy)
            || !std::mem::take(&mut self.restores_file)
        {
            return None;
        }
        Some(ProxyConfig {
            rules: self.set_aside.iter().map(|armed| armed.rule.clone()).collect(),
            ..self.file.clone()?
        })
    }

    pub async fn listen_again(&mut self, engine: &Engine) -> Result<(), String> {
        let before = self.proxy.setup();
        let address = self.door.insert(Door::open(super::doors::bind(before.address)?, &engine.workers)).address;
        self.listen_as_written = None;
        self.put_in_force(Setup { address, ..Setup::clone(&before) }, true, engine, "").await;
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

    /// Takes out the file's rules of chosen names, until it is edited. Call [`Running::refresh`] next.
    pub fn clear_own(&mut self, is_chosen: impl Fn(&str) -> bool) {
        for rules in [&mut self.own_rules, &mut self.set_aside] {
            self.cleared
                .extend(rules.extract_if(.., |armed| is_chosen(&armed.rule.name)).map(|armed| armed.rule.name.clone()));
        }
    }

    /// Takes out the leased rules of chosen names, with whatever else their leases hold.
    pub fn clear_leased(&mut self, is_chosen: impl Fn(&str) -> bool) {
        self.leases.retain_mut(|lease| !lease.rules.iter().any(|armed| is_chosen(&armed.rule.name)) || lease.revoke());
    }

    /// With the leases that have no rule.
    pub fn clear_all(&mut self) {
        self.clear_own(|_| true);
        self.leases.retain_mut(Lease::revoke);
    }

    /// Resolves once what was added or cleared is in force.
    pub async fn refresh(&mut self, engine: &Engine, source: &str) {
        self.put_in_force(Setup::clone(&self.proxy.setup()), false, engine, source).await;
    }

    /// Lifts its faults, and tells its connections to finish.
    pub async fn retire(&mut self, engine: &Engine, source: &str) {
        self.door = None;
        self.couriers.clear();
        self.clear_all();
        self.refresh(engine, source).await;
        caller::notify(&engine.workers, &self.proxy, Notice::Drain).await;
    }

    /// Its own rules that no leased rule stands in for, and then the leased ones.
    fn rules_in_force(&mut self) -> Vec<Arc<Armed>> {
        let leased = || self.leases.iter().flat_map(|lease| &lease.rules);
        let taken = names(leased());
        let own = self.own_rules.iter_mut().filter(|armed| !taken.contains(&*armed.rule.name)).map(|armed| {
            if armed.switch.is_lifted() {
                *armed = Arc::new(armed.revived());
            }
            armed.clone()
        });
        own.chain(leased().cloned()).collect()
    }

    /// Waits for a worker only where a worker has to act, so that a change of plain rules never queues behind traffic.
    async fn put_in_force(&mut self, rest: Setup, is_new_door: bool, engine: &Engine, source: &str) {
        let (rules, workers) = (self.rules_in_force(), &engine.workers);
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
        if self.door.is_none() && lifted.iter().any(is_outage) {
            self.proxy.set_outage(None, workers).await;
        }
        // Open TCP connections draw for a rule as it is armed, ahead of any that come later.
        if !armed.is_empty() && self.proxy.setup().protocol() == Protocol::Tcp {
            caller::notify(workers, &self.proxy, Notice::NewRules).await;
        }
        let proxy = &self.proxy.name;
        for lifted in lifted {
            lifted.switch.lift();
            engine.note_fired(proxy, &lifted);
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
