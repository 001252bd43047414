//! One running proxy: its configuration, what was added or cleared since, and the snapshot that results.

use std::collections::HashSet;
use std::sync::Arc;

use tokio_util::sync::{CancellationToken, DropGuard};

use super::certificates::ServerTls;
use super::lease::{Lease, Leaseholder, Terms, check_counts};
use super::{ControlError, Engine};
use crate::guard::ActiveGuard;
use crate::intercept::Selection;
use crate::net;
use crate::net::Listen;
use crate::net::{BindError, Instant};
use crate::protocol::SpoolTransport;
use crate::proxy::{Listener, bind};
use crate::relay::downstream::{Notice, set_outage};
use crate::relay::{Destination, Frontend, Routes, Snapshot, Upstream, downstream};
use crate::rule::{Armed, RuleSet};
use crate::spec::Rule;
use crate::spec::{Outage, Protocol, ProxyConfig, Step, Toxic};
use crate::spool::Spool;

pub struct Running {
    pub destination: Arc<Destination>,
    pub frontend: Arc<Frontend>,
    pub source: Arc<str>,
    /// As configured, so perhaps port 0.
    pub listen: Listen,
    /// `None` while it does not listen.
    pub listener: Option<Arc<Listener>>,
    pub listen_as_written: Option<String>,
    /// Set if it intercepts.
    pub selection: Option<Arc<Selection>>,
    /// Its place among the proxies that intercept.
    pub order: usize,
    /// Whether `--intercept` has made it.
    pub is_from_template: bool,
    /// Whether it takes the connections that it intercepts.
    pub is_enabled: bool,
    /// Without a listener, this begins and ends its outages.
    outage_timer: Option<DropGuard>,
    /// The configured rules. A leased rule of the same name overrides one.
    pub own_rules: Vec<Arc<Armed>>,
    /// The settings in its file, without the rules.
    file: Option<ProxyConfig>,
    /// The file's rules, while the API's settings stand in their place.
    set_aside: Vec<Arc<Armed>>,
    /// Whether the file's settings come back when the proxy's lease ends.
    pub restores_file: bool,
    own_guards: Arc<[Arc<ActiveGuard>]>,
    /// The configured rules that were cleared. They stay lifted until the file's hash, `text`, changes.
    cleared: HashSet<Arc<str>>,
    text: u64,
    pub leases: Vec<Lease>,
    /// Each spool, with a guard that stops its delivery on drop.
    pub deliveries: Vec<(Spool, DropGuard)>,
}

impl Running {
    /// The proxy does nothing until it is configured.
    pub fn new(config: &ProxyConfig, engine: &Engine, source: &str) -> Running {
        let destination =
            Destination::new(&config.name, config.upstream.clone(), &engine.metrics, engine.options.readers.clone());
        let (listener, own_rules, own_guards, cleared, text, leases, deliveries) = Default::default();
        Running {
            destination,
            frontend: Arc::new(Frontend { address: config.listen.clone(), tls: None }),
            source: source.into(),
            listen: config.listen.clone(),
            listener,
            listen_as_written: config.listen_as_written.clone(),
            selection: None,
            order: usize::MAX,
            is_from_template: false,
            is_enabled: true,
            outage_timer: None,
            file: None,
            set_aside: Vec::new(),
            restores_file: false,
            own_rules,
            own_guards,
            cleared,
            text,
            leases,
            deliveries,
        }
    }

    /// The rules of `config` are to count their time from `since`.
    pub fn from_template(config: &ProxyConfig, since: Instant, seed: u64, engine: &Engine) -> Running {
        let arm =
            |rule: &Rule| Arc::new(Armed::new(rule.clone(), &config.name, seed, &engine.metrics).backdated(since));
        let set_aside = config.rules.iter().map(arm).collect();
        Running { set_aside, is_from_template: true, ..Running::new(config, engine, super::CONFIGURATION) }
    }

    pub fn place(&self) -> Option<Listen> {
        self.selection.is_none().then(|| self.frontend.address.clone())
    }

    pub async fn configure(
        &mut self,
        mut config: ProxyConfig,
        tls: ServerTls,
        listener: Option<Arc<Listener>>,
        seed: u64,
        engine: &Engine,
        source: &str,
    ) {
        let (name, before) = (&config.name.clone(), self.destination.snapshot());
        let is_new_listener = listener.as_ref().map(Arc::as_ptr) != self.listener.as_ref().map(Arc::as_ptr);
        let address = listener.as_ref().map_or(&config.listen, |listener| &listener.address).clone();
        let selection = config.intercept.clone().map(|intercept| Selection::new(intercept, self.selection.as_deref()));
        let old = std::mem::replace(&mut self.selection, selection);
        if let Some(intercept) = &config.intercept {
            if old.is_none_or(|old| old.settings.patterns != intercept.patterns) {
                let what = if self.is_from_template { name.clone() } else { intercept.patterns.to_string() };
                tracing::info!(proxy = name, source, "intercepting {what}");
            }
        } else if is_new_listener || before.upstream.config != config.upstream {
            let (state, over) = (
                if listener.is_some() { "listening" } else { "not listening" },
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
        self.listen_as_written = config.listen_as_written.filter(|_| listener.is_none());
        self.own_guards = ActiveGuard::all(config.guards, &self.own_guards, name, &engine.metrics);
        (self.listen, self.listener) = (config.listen, listener);
        let is_new_frontend = is_new_listener || tls.is_some() || self.frontend.tls.is_some();
        self.frontend = Arc::new(Frontend { address, tls });

        let upstream = if before.upstream.config == config.upstream {
            before.upstream.clone()
        } else {
            Upstream::new(config.upstream, &self.destination.descriptors)
        };
        let routes = Arc::new(Routes::new(name, before.protocol(), config.routes, &engine.metrics));
        let spools = engine.stores.of_proxy(name, &self.own_guards, &upstream.config);
        self.deliveries.retain(|_| Arc::ptr_eq(&before.upstream, &upstream));
        let snapshot =
            Snapshot { spools, upstream, routes, is_intercepted: self.selection.is_some(), ..Snapshot::clone(&before) };
        self.put_in_force(snapshot, is_new_frontend, engine, source).await;
        self.start_deliveries(engine);
    }

    /// Starts delivery for new spools, and stops it for removed ones. Unchanged spools keep running.
    fn start_deliveries(&mut self, engine: &Engine) {
        let (snapshot, mut before) = (self.destination.snapshot(), std::mem::take(&mut self.deliveries));
        for spool in snapshot.spools.iter() {
            let running = before.extract_if(.., |(old, _)| old.is_same(spool)).next();
            self.deliveries.push(running.unwrap_or_else(|| {
                let stop = CancellationToken::new();
                let deliver = engine.stores.delivery(spool, &engine.metrics, stop.clone());
                let (frontend, proxy, upstream) =
                    (self.frontend.clone(), self.destination.clone(), snapshot.upstream.clone());
                engine.workers.on_next(move || deliver(SpoolTransport::new(frontend, proxy, upstream)));
                (spool.clone(), stop.drop_guard())
            }));
        }
    }

    /// Takes over the file's settings from `old`, a proxy that this one replaces because the protocol changed.
    pub fn inherit_file(&mut self, old: &mut Running, source: &str) {
        if source != super::CONFIGURATION {
            old.set_aside.append(&mut old.own_rules);
        }
        (self.file, self.text, self.source) = (old.file.take(), old.text, old.source.clone());
        (self.set_aside, self.cleared) = (std::mem::take(&mut old.set_aside), std::mem::take(&mut old.cleared));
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

    pub async fn listen_again(&mut self, engine: &Engine) -> Result<(), BindError> {
        let address =
            self.listener.insert(Listener::open(bind(&self.frontend.address)?, &engine.workers)).address.clone();
        (self.frontend, self.listen_as_written) =
            (Arc::new(Frontend { address, tls: self.frontend.tls.clone() }), None);
        self.put_in_force(Snapshot::clone(&self.destination.snapshot()), true, engine, "").await;
        Ok(())
    }

    pub fn has_armed_since(&self, time: Instant) -> bool {
        self.destination.snapshot().rules.all().iter().any(|armed| armed.since() >= time)
    }

    /// Checks the limits on rules and guards for `config` plus the leases, which survive reconfiguration.
    pub fn check_room_for(&self, config: &ProxyConfig) -> Result<(), ControlError> {
        let leased = self.leased_names();
        let rules = leased.len() + config.rules.iter().filter(|rule| !leased.contains(&*rule.name)).count();
        check_counts(rules, config.guards.len() + self.leases.iter().map(|lease| lease.guards.len()).sum::<usize>())
    }

    pub fn leased_names(&self) -> HashSet<&str> {
        names(self.leases.iter().flat_map(|lease| &lease.rules))
    }

    /// Removes the chosen configured rules until their file is edited. Call [`Running::refresh`] next.
    pub fn clear_own(&mut self, is_chosen: impl Fn(&str) -> bool) {
        for rules in [&mut self.own_rules, &mut self.set_aside] {
            self.cleared
                .extend(rules.extract_if(.., |armed| is_chosen(&armed.rule.name)).map(|armed| armed.rule.name.clone()));
        }
    }

    /// Revokes every lease that holds a chosen rule.
    pub fn clear_leased(&mut self, is_chosen: impl Fn(&str) -> bool) {
        self.leases.retain_mut(|lease| !lease.rules.iter().any(|armed| is_chosen(&armed.rule.name)) || lease.revoke());
    }

    /// Clears every rule and revokes every lease, even one without rules.
    pub fn clear_all(&mut self) {
        self.clear_own(|_| true);
        self.leases.retain_mut(Lease::revoke);
    }

    /// Resolves once what was added or cleared is in force.
    pub async fn refresh(&mut self, engine: &Engine, source: &str) {
        self.put_in_force(Snapshot::clone(&self.destination.snapshot()), false, engine, source).await;
    }

    /// Lifts its faults, and tells its connections to finish.
    pub async fn retire(&mut self, engine: &Engine, source: &str) {
        self.listener = None;
        self.deliveries.clear();
        self.clear_all();
        self.refresh(engine, source).await;
        downstream::notify(&engine.workers, &self.destination, Notice::Drain).await;
    }

    /// The configured rules that no leased rule overrides, and then the leased rules.
    fn rules_in_force(&mut self) -> Vec<Arc<Armed>> {
        let leased = || self.leases.iter().flat_map(|lease| &lease.rules);
        let taken = names(leased());
        let own = self.own_rules.iter_mut().filter(|armed| !taken.contains(&*armed.rule.name)).map(|armed| {
            if armed.state.is_lifted() {
                *armed = Arc::new(armed.revived());
            }
            armed.clone()
        });
        own.chain(leased().cloned()).collect()
    }

    /// Waits for a worker only where a worker has to act, so that a change of plain rules never queues behind traffic.
    async fn put_in_force(&mut self, rest: Snapshot, is_new_frontend: bool, engine: &Engine, source: &str) {
        let (rules, workers) = (self.rules_in_force(), &engine.workers);
        let guards: Arc<[_]> =
            self.own_guards.iter().chain(self.leases.iter().flat_map(|lease| &*lease.guards)).cloned().collect();
        let (armed, lifted) = difference(rest.rules.all(), &rules);
        let (added, withdrawn) = difference(&rest.guards, &guards);
        let is_same = rest.rules.all().iter().map(Arc::as_ptr).eq(rules.iter().map(Arc::as_ptr));
        let rules = if is_same { rest.rules.clone() } else { Arc::new(RuleSet::new(rules)) };
        self.destination.snapshot.store(Arc::new(Snapshot { rules, guards, ..rest }));

        let is_outage = |armed: &Arc<Armed>| matches!(armed.rule.fault.step, Step::Outage(_));
        if let Some(listener) =
            self.listener.as_ref().filter(|_| is_new_frontend || armed.iter().chain(&lifted).any(is_outage))
        {
            listener.serve(self.frontend.clone(), self.destination.clone()).await;
        }
        self.outage_timer = None;
        if self.selection.is_some() {
            self.outage_timer = Some(downstream::time_outages(workers, &self.destination).await);
        } else if self.listener.is_none() && lifted.iter().any(is_outage) {
            set_outage(workers, &self.destination, None).await;
        }
        // Open TCP connections draw for a rule as it is armed, ahead of any that come later.
        let is_http = self.destination.snapshot().protocol() == Protocol::Http;
        if armed.iter().any(|armed| !is_http || armed.rule.acts_on_open_connections()) {
            downstream::notify(workers, &self.destination, Notice::NewRules).await;
        }
        let proxy = &self.destination.name;
        for lifted in lifted {
            lifted.state.lift();
            engine.note_fired(proxy, &lifted);
            tracing::info!(proxy, rule = &*lifted.rule.name, source, "lifted");
        }
        armed.iter().for_each(|armed| {
            tracing::info!(proxy, rule = &*armed.rule.name, source, "armed: {}{}", armed.rule, caveat(armed))
        });
        withdrawn.iter().for_each(|guard| tracing::info!(proxy, guard = &*guard.spec.name, source, "withdrawn"));
        added
            .iter()
            .for_each(|guard| tracing::info!(proxy, guard = &*guard.spec.name, source, "guarding: {}", guard.spec));
    }
}

pub fn names<'a>(rules: impl Iterator<Item = &'a Arc<Armed>>) -> HashSet<&'a str> {
    rules.map(|armed| &*armed.rule.name).collect()
}

/// Returns the added items and the removed items.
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
