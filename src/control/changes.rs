//! Changes made while running. Each resolves only once it is in force, and is logged with its `source`.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use tokio::sync::watch;

use super::lease::{Lease, Leaseholder, Terms, check_counts};
use super::running::{Running, names};
use super::status::Readings;
use super::{ControlError, Engine, State};
use crate::guard::ActiveGuard;
use crate::net::Instant;
use crate::rule::RuleSet;
use crate::spec::{MAX_PROXIES, ProxyConfig};

/// What becomes of a proxy's open connections when it is replaced or removed.
#[derive(Clone, Copy, PartialEq)]
pub enum OpenConnections {
    Finish,
    Cut,
}

impl Engine {
    /// Creates or updates a proxy. Its leases stay, unless one of `leases` replaces them.
    pub async fn put_proxy(
        &self,
        config: ProxyConfig,
        leases: Vec<Terms>,
        open: OpenConnections,
        source: &str,
    ) -> Result<(), ControlError> {
        let mut state = self.lock_for_change().await?;
        let old = state.by_name.get(&config.name).map(|old| old.destination.clone());
        if old.is_none() && state.by_name.len() >= MAX_PROXIES {
            return Err(ControlError::Conflict(format!("one process takes at most {MAX_PROXIES} proxies")));
        }
        let names: HashSet<_> = leases.iter().flat_map(|terms| &terms.rules).map(|rule| rule.name.clone()).collect();
        let leased = state.by_name.get(&config.name).map(Running::leased_names).unwrap_or_default();
        let is_replaced = |old: &Lease| leases.iter().any(|terms| terms.holder == old.holder);
        let kept =
            state.by_name.get(&config.name).into_iter().flat_map(|old| &old.leases).filter(|old| !is_replaced(old));
        check_counts(
            leased.iter().filter(|name| !names.contains(**name)).count() + names.len(),
            kept.map(|lease| lease.guards.len()).chain(leases.iter().map(|terms| terms.guards.len())).sum(),
        )?;
        let (seed, name) = (self.seed(state.seed), config.name.clone());
        self.replace(&mut state, HashSet::new(), vec![config], seed, source).await?;
        let (running, now) = (state.running(&name)?, Instant::now());
        running.clear_leased(|name| names.contains(name));
        for terms in leases {
            let is_whole = terms.holder == Leaseholder::Proxy;
            let old =
                is_whole.then(|| running.leases.extract_if(.., |old| old.holder == terms.holder).next()).flatten();
            running.leases.push(self.lease(&name, terms, old.as_ref(), seed, source));
            running.restores_file |= is_whole;
        }
        self.bring_into_force(running, now, source).await;
        if let Some(old) = old.filter(|_| open == OpenConnections::Cut) {
            self.cut_connections(&old).await;
        }
        Ok(())
    }

    pub async fn remove_proxy(&self, name: &str, open: OpenConnections, source: &str) -> Result<(), ControlError> {
        let mut state = self.lock_for_change().await?;
        if open == OpenConnections::Cut {
            self.stop_listening(state.running(name)?).await;
        }
        state.running(name)?;
        self.replace(&mut state, HashSet::from([name.to_owned()]), Vec::new(), 0, source).await
    }

    /// Closes a proxy's listener and connections, or listens again on the same address. Its rules stay.
    pub async fn set_listening(&self, name: &str, listens: bool, source: &str) -> Result<(), ControlError> {
        let mut state = self.lock_for_change().await?;
        let running = state.running(name)?;
        if running.selection.is_some() {
            running.is_enabled = listens;
            let destination = running.destination.clone();
            self.publish(&state);
            if !listens {
                self.cut_connections(&destination).await;
            }
            return Ok(());
        }
        match (listens, &running.listener) {
            (true, None) => running.listen_again(self).await.map_err(ControlError::CannotListen)?,
            (false, Some(_)) => self.stop_listening(running).await,
            _ => return Ok(()),
        }
        let (doing, address) = (if listens { "listening" } else { "not listening" }, &running.frontend.address);
        tracing::info!(proxy = name, source, "{doing} on {address}");
        self.publish(&state);
        Ok(())
    }

    /// Replaces the holder's lease on this proxy with `terms`. Returns the counters from just before.
    pub async fn put_lease(&self, proxy: &str, terms: Terms, source: &str) -> Result<Readings, ControlError> {
        let mut state = self.lock_for_change().await?;
        let seed = self.seed(state.seed);
        let running = state.running(proxy)?;
        let now = Instant::now();
        if let Some(revoked) = running.leases.iter_mut().find(|lease| lease.holder == terms.holder && lease.is_revoked)
        {
            revoked.expires = terms.length.map(|length| now + length);
            return Err(ControlError::Conflict("someone has cleared this lease".into()));
        }
        check_room(running, &terms)?;
        if let Leaseholder::Rule(name) = &terms.holder {
            running.clear_leased(|known| known == name);
        }

        let place = running.leases.iter().position(|lease| lease.holder == terms.holder);
        let old = place.map(|place| running.leases.remove(place));
        let kept = old.as_ref().filter(|old| matches!(old.holder, Leaseholder::Client(_)));
        let lease = self.lease(proxy, terms, kept, seed, source);
        let readings = self.readings(running, old.as_ref(), Some(&lease));
        running.leases.insert(place.unwrap_or(running.leases.len()), lease);
        self.bring_into_force(running, now, source).await;
        Ok(readings)
    }

    /// Builds a lease. Rules and guards that are unchanged from `kept` keep their counters.
    pub(super) fn lease(&self, proxy: &str, terms: Terms, kept: Option<&Lease>, seed: u64, source: &str) -> Lease {
        let guards = ActiveGuard::all(terms.guards, kept.map_or(&[], |old| &old.guards), proxy, &self.metrics);
        let mut past_actions = kept.map(|old| old.past_actions.clone()).unwrap_or_default();
        for old in
            kept.iter().flat_map(|old| old.guards.iter()).filter(|old| guards.iter().all(|new| !Arc::ptr_eq(old, new)))
        {
            *past_actions.entry(old.spec.name.to_string()).or_default() += old.meter.own_total();
        }
        Lease {
            holder: terms.holder,
            rules: RuleSet::arm(terms.rules, kept.map_or(&[], |old| &old.rules), proxy, seed, &self.metrics),
            guards,
            past_actions,
            in_flight_peak: 0,
            expires: terms.length.map(|length| Instant::now() + length),
            source: source.into(),
            toxic: terms.toxic,
            is_revoked: false,
        }
    }

    /// Applies the leases added at or after `since`, and schedules their expiry.
    async fn bring_into_force(&self, running: &mut Running, since: Instant, source: &str) {
        running.refresh(self, source).await;
        self.note_trial(running.has_armed_since(since));
        self.next_expiry.send_if_modified(|next| {
            let sooner = running.leases.iter().filter_map(|lease| lease.expires).chain(*next).min();
            std::mem::replace(next, sooner) != sooner
        });
    }

    /// Ends the leases whose holder is chosen. Returns the counters from just before, if there were any.
    pub async fn end_leases(
        &self,
        proxy: &str,
        is_chosen: impl Fn(&Leaseholder) -> bool,
        source: &str,
    ) -> Result<Option<Readings>, ControlError> {
        let mut state = self.lock_for_change().await?;
        let running = state.running(proxy)?;
        let ended: Vec<_> = running.leases.extract_if(.., |lease| is_chosen(&lease.holder)).collect();
        let readings = ended.first().map(|lease| self.readings(running, Some(lease), None));
        running.refresh(self, source).await;
        Ok(readings)
    }

    /// Lifts one rule, all of a proxy's rules, or every rule. Returns the proxy and name of each.
    pub async fn clear(
        &self,
        proxy: Option<&str>,
        rule: Option<&str>,
        source: &str,
    ) -> Result<Vec<(String, Arc<str>)>, ControlError> {
        let mut state = self.lock_for_change().await?;
        if let Some((running, rule)) = proxy.map(|proxy| state.running(proxy)).transpose()?.zip(rule) {
            running.destination.snapshot().rules.named(rule).map_err(ControlError::NotFound)?;
        }
        if let Some(template) = state.template.as_mut().filter(|_| proxy.is_none()) {
            template.config.rules.clear();
        }
        let mut lifted = Vec::new();
        for (name, running) in state.by_name.iter_mut().filter(|(name, _)| proxy.is_none_or(|proxy| proxy == *name)) {
            let before = running.destination.snapshot();
            match rule {
                // A file's rule of that name comes back, as it does when the lease runs out.
                Some(rule) if running.leased_names().contains(rule) => running.clear_leased(|name| name == rule),
                Some(rule) => running.clear_own(|name| name == rule),
                None => running.clear_all(),
            }
            running.refresh(self, source).await;
            let gone = before.rules.all().iter().filter(|armed| armed.state.is_lifted());
            lifted.extend(gone.map(|armed| (name.clone(), armed.rule.name.clone())));
        }
        self.restore_files(&mut state).await;
        Ok(lifted)
    }

    /// Gives a file's proxy its own settings back, once the lease of a PUT on it has ended.
    async fn restore_files(&self, state: &mut State) {
        let seed = self.seed(state.seed);
        for config in state.by_name.values_mut().filter_map(Running::take_file_to_restore).collect::<Vec<_>>() {
            let proxy = config.name.clone();
            if let Err(error) = self.replace(state, HashSet::new(), vec![config], seed, super::CONFIGURATION).await {
                tracing::error!(proxy, "the file's settings cannot be restored until the next reload: {error}");
            }
        }
    }

    async fn stop_listening(&self, running: &mut Running) {
        if let Some(listener) = running.listener.take() {
            listener.close().await;
        }
        self.cut_connections(&running.destination).await;
    }

    async fn end_expired_leases(&self) {
        let (mut state, now) = (self.state.lock().await, Instant::now());
        for running in state.by_name.values_mut() {
            if running.leases.extract_if(.., |lease| lease.expires.is_some_and(|at| at <= now)).count() > 0 {
                running.refresh(self, "the end of its lease").await;
            }
        }
        self.restore_files(&mut state).await;
        self.next_expiry.send_replace(
            state.by_name.values().flat_map(|running| &running.leases).filter_map(|lease| lease.expires).min(),
        );
    }
}

pub(super) async fn end_leases(engine: Weak<Engine>, mut next_expiry: watch::Receiver<Option<Instant>>) -> Option<()> {
    loop {
        let next = *next_expiry.borrow_and_update();
        tokio::select! {
            changed = next_expiry.changed() => changed.ok()?,
            () = tokio::time::sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => engine.upgrade()?.end_expired_leases().await,
        }
    }
}

/// Checks the limits and for name clashes. Only a single rule that is put by name may replace another.
fn check_room(running: &Running, terms: &Terms) -> Result<(), ControlError> {
    let others = || running.leases.iter().filter(|lease| lease.holder != terms.holder);
    let taken: HashSet<_> = match terms.holder {
        Leaseholder::Rule(_) => HashSet::new(),
        _ => names(running.own_rules.iter().chain(others().flat_map(|lease| &lease.rules))),
    };
    if let Some(rule) = terms.rules.iter().find(|rule| taken.contains(&*rule.name)) {
        return Err(ControlError::Conflict(format!("the proxy already has a rule named `{}`", rule.name)));
    }
    let (snapshot, own) =
        (running.destination.snapshot(), running.leases.iter().find(|lease| lease.holder == terms.holder));
    let rules = snapshot.rules.all().len() + terms.rules.len() - own.map_or(0, |lease| lease.rules.len());
    let guards = snapshot.guards.len() + terms.guards.len() - own.map_or(0, |lease| lease.guards.len());
    check_counts(rules.max(others().count()), guards)
}

impl State {
    pub(super) fn running(&mut self, name: &str) -> Result<&mut Running, ControlError> {
        if !self.by_name.contains_key(name) {
            return Err(ControlError::no_proxy(name, self.by_name.keys().map(String::as_str)));
        }
        self.by_name.get_mut(name).ok_or(ControlError::Stopping)
    }
}
