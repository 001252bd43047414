//! What is armed and what is stuck, as plain data. The API gives these as they are.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::lease::{Lease, Leaseholder};
use super::running::Running;
use super::{ControlError, Engine};
use crate::metrics::Outcome;
use crate::net::Instant;
use crate::rule::Armed;
use crate::spec::Toxic;
use crate::spec::yaml::hide_secrets;

#[derive(Serialize, Deserialize)]
pub struct ProxyStatus {
    pub name: String,
    /// `None` if it intercepts.
    pub listen: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intercept: Option<InterceptStatus>,
    pub upstream: String,
    pub listening: bool,
    pub source: String,
    pub connections_open: i64,
    /// How many of a database's connections were relayed as raw TCP, by the reason why they could not be read.
    #[serde(default)]
    pub unread: BTreeMap<String, u64>,
    pub in_flight: u64,
    /// Exchanges in flight for over a second.
    #[serde(default)]
    pub stuck: u64,
    pub oldest_in_flight_seconds: f64,
    /// The latency of all ended exchanges, as their callers saw it.
    #[serde(default)]
    pub latency: Sum,
    /// The latency of the exchanges that were sent upstream, without injected time.
    #[serde(default)]
    pub upstream_latency: Sum,
    /// Exchanges that have ended, by outcome.
    pub requests: BTreeMap<String, u64>,
    pub rules: Vec<RuleStatus>,
    pub guards: Vec<GuardStatus>,
    /// Upstream toxics first, and then in order of creation.
    #[serde(skip)]
    pub toxics: Vec<Toxic>,
    #[serde(skip)]
    pub listen_as_written: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct InterceptStatus {
    pub patterns: String,
    /// Those that its connections have spoken.
    pub protocols: Vec<String>,
    /// The number of connections, by caller.
    pub callers: BTreeMap<String, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sum {
    count: u64,
    seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct RuleStatus {
    pub name: String,
    /// The rule's own keys.
    #[serde(flatten)]
    pub written: Map<String, Value>,
    pub description: String,
    pub source: String,
    /// False outside the times that its time keys allow.
    pub armed: bool,
    /// It makes no sense for the protocol that the intercepted destination speaks.
    #[serde(default)]
    pub skipped: bool,
    pub matched: u64,
    pub fired: u64,
    pub active: u64,
    pub expires_in_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct GuardStatus {
    pub name: String,
    pub description: String,
    pub actions: u64,
    #[serde(default)]
    pub skipped: bool,
}

/// For a client that steers many sidecars and adds them up. The counters count from the start of the process.
#[derive(Default, Serialize, Deserialize)]
pub struct Readings {
    pub instance: u32,
    pub requests: u64,
    pub ok: u64,
    pub wrongly_aborted: u64,
    /// The most calls in flight since readings were last taken.
    pub in_flight_peak: u64,
    /// Calls that a fault has stopped, or that have been in flight for unusually long.
    pub stuck: u64,
    pub fired: BTreeMap<String, u64>,
    pub actions: BTreeMap<String, u64>,
}

impl RuleStatus {
    /// The keys that a status adds to the rule's own.
    pub const READ_ONLY: [&str; 8] =
        ["description", "skipped", "source", "armed", "matched", "fired", "active", "expires_in_seconds"];

    fn of(armed: &Armed, lease: Option<&Lease>, running: &Running) -> RuleStatus {
        let (state, now) = (&armed.state, Instant::now());
        let mut written = armed.rule.written();
        hide_secrets(&mut written);
        let mut written: Map<_, _> = serde_json::from_value(written).unwrap_or_default();
        // An experiment sends its rules with their variables filled in, and those may be secret.
        let is_private = lease.is_some_and(|lease| matches!(lease.holder, Leaseholder::Client(_)));
        written.retain(|key, _| !is_private && !key.eq_ignore_ascii_case("name"));
        RuleStatus {
            name: armed.rule.name.to_string(),
            written,
            description: armed.rule.to_string(),
            source: lease.map_or(&running.source, |lease| &lease.source).to_string(),
            armed: armed.is_open(now),
            skipped: running.destination.usage.lock().skips(armed.rule.protocols),
            matched: armed.matched(),
            fired: state.fired(),
            active: state.active(),
            expires_in_seconds: lease.and_then(|lease| lease.expires).map(|at| (at - now).as_millis() as f64 / 1e3),
        }
    }
}

impl Engine {
    pub async fn status(&self) -> Vec<ProxyStatus> {
        self.state.lock().await.by_name.values().map(|running| self.describe(running)).collect()
    }

    pub async fn status_of(&self, proxy: &str) -> Result<ProxyStatus, ControlError> {
        Ok(self.describe(self.state.lock().await.running(proxy)?))
    }

    pub async fn status_of_rule(&self, proxy: &str, name: &str) -> Result<RuleStatus, ControlError> {
        let mut state = self.state.lock().await;
        let running = state.running(proxy)?;
        let lease = running.leases.iter().find(|lease| lease.has_rule(name));
        Ok(RuleStatus::of(
            running.destination.snapshot().rules.named(name).map_err(ControlError::NotFound)?,
            lease,
            running,
        ))
    }

    fn describe(&self, running: &Running) -> ProxyStatus {
        let (proxy, snapshot) = (&running.destination, running.destination.snapshot());
        let leases: HashMap<_, _> = running
            .leases
            .iter()
            .flat_map(|lease| lease.rules.iter().map(move |armed| (Arc::as_ptr(armed), lease)))
            .collect();
        let totals = self.metrics.totals(&proxy.name);
        let guards = snapshot.guards.iter().map(|guard| GuardStatus {
            name: guard.spec.name.to_string(),
            description: guard.spec.to_string(),
            actions: guard.meter.total(),
            skipped: proxy.usage.lock().skips(guard.spec.protocols),
        });
        let mut toxics: Vec<_> = running.leases.iter().filter_map(|lease| lease.toxic.clone()).collect();
        toxics.sort_by_key(|toxic| !toxic.is_upstream());
        let unread = proxy.usage.lock().unread.iter().map(|(why, count)| (why.to_string(), *count)).collect();
        let intercept = running.selection.as_ref().map(|selection| {
            let (usage, patterns) = (proxy.usage.lock(), &selection.settings.patterns);
            let patterns = if running.is_from_template { proxy.name.clone() } else { patterns.to_string() };
            InterceptStatus { patterns, protocols: usage.labels(), callers: usage.callers() }
        });
        ProxyStatus {
            name: proxy.name.clone(),
            listen: running.place().map(|place| place.to_string()),
            unread,
            intercept,
            upstream: snapshot.upstream().to_string(),
            listening: running.listener.is_some() || (running.selection.is_some() && running.is_enabled),
            source: running.source.to_string(),
            connections_open: proxy.meter.connections.get(),
            in_flight: totals.in_flight,
            stuck: totals.stuck,
            latency: Sum { count: totals.caller.0, seconds: totals.caller.1 },
            upstream_latency: Sum { count: totals.upstream.0, seconds: totals.upstream.1 },
            oldest_in_flight_seconds: totals.oldest.as_millis() as f64 / 1e3,
            requests: Outcome::ALL
                .map(|outcome| (outcome.label().to_owned(), totals.by_outcome.get(&outcome).copied().unwrap_or(0)))
                .into(),
            rules: snapshot
                .rules
                .all()
                .iter()
                .map(|armed| RuleStatus::of(armed, leases.get(&Arc::as_ptr(armed)).copied(), running))
                .collect(),
            guards: guards.collect(),
            toxics,
            listen_as_written: running.listen_as_written.clone(),
        }
    }

    /// The readings for the holder of `lease`, which has been removed from `running` in favour of `successor`.
    pub(super) fn readings(&self, running: &mut Running, lease: Option<&Lease>, successor: Option<&Lease>) -> Readings {
        let mut readings = Readings { instance: self.instance, ..Readings::default() };
        let leases = || lease.into_iter().chain(successor);
        if !leases().any(|lease| matches!(lease.holder, Leaseholder::Client(_))) {
            return readings;
        }
        let rules = leases().flat_map(|lease| &lease.rules);
        readings.fired = rules.map(|armed| (armed.rule.name.to_string(), armed.state.meter.fired.get())).collect();
        readings.actions = lease.map(|lease| lease.past_actions.clone()).unwrap_or_default();
        for guard in lease.iter().flat_map(|lease| lease.guards.iter()) {
            *readings.actions.entry(guard.spec.name.to_string()).or_default() += guard.meter.own_total();
        }
        for guard in successor.iter().flat_map(|lease| lease.guards.iter()) {
            readings.actions.entry(guard.spec.name.to_string()).or_default();
        }
        let (meter, totals) = (&running.destination.meter, self.metrics.totals(&running.destination.name));
        (readings.requests, readings.ok, readings.stuck) =
            (totals.by_outcome.values().sum(), totals.good, totals.overdue);
        readings.wrongly_aborted = meter.timed_out_slow.load(Relaxed) + meter.abandoned_slow.load(Relaxed);
        // Taking the peak resets it, so the other clients keep a copy.
        let peak = self.metrics.take_peak(&running.destination.name);
        running.leases.iter_mut().for_each(|other| other.in_flight_peak = other.in_flight_peak.max(peak));
        readings.in_flight_peak = peak.max(lease.map_or(0, |lease| lease.in_flight_peak));
        readings
    }
}
