//! The handles that proxies, rules and guards count with.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus::{IntCounter, IntCounterVec, IntGauge};

use super::families::Families;

const ERROR_CAUSES: [&str; 11] = [
    "upstream_refused",
    "upstream_timeout",
    "upstream_unreachable",
    "upstream_dns",
    "upstream_loop",
    "upstream_tls",
    "upstream_protocol",
    "caller_tls",
    "malformed_request",
    "out_of_descriptors",
    "listener",
];

pub struct ProxyMeter {
    name: String,
    families: Arc<Families>,
    pub connections: IntGauge,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,

    /// Calls that a timeout guard gave up on, although no hang was holding them.
    pub timed_out_slow: AtomicU64,
    /// Likewise, by their caller.
    pub abandoned_slow: AtomicU64,
}

pub struct RuleMeter {
    pub fired: IntCounter,
    pub active: IntGauge,
    pub(super) armed: IntGauge,
}

pub struct GuardMeter {
    actions: Vec<(&'static str, IntCounter)>,
    /// Its own actions alone. Guards of one name share their series.
    own: AtomicU64,
}

impl GuardMeter {
    pub(super) fn new(family: &IntCounterVec, proxy: &str, guard: &str, actions: &[&'static str]) -> GuardMeter {
        let counter = |action| family.with_label_values(&[proxy, guard, action]);
        GuardMeter {
            actions: actions.iter().map(|&action| (action, counter(action))).collect(),
            own: AtomicU64::new(0),
        }
    }

    pub fn count(&self, action: &str) {
        self.own.fetch_add(1, Relaxed);
        self.actions.iter().filter(|(name, _)| *name == action).for_each(|(_, counter)| counter.inc());
    }

    pub fn own_total(&self) -> u64 {
        self.own.load(Relaxed)
    }

    /// Of all guards that have had this name.
    pub fn total(&self) -> u64 {
        self.actions.iter().map(|(_, counter)| counter.get()).sum()
    }
}

impl RuleMeter {
    pub(super) fn new(families: &Families, labels: &[String; 3]) -> RuleMeter {
        RuleMeter {
            fired: families.faults.with_label_values(labels),
            active: families.faults_active.with_label_values(labels),
            armed: families.rule_armed.with_label_values(labels),
        }
    }
}

impl ProxyMeter {
    pub(super) fn new(families: &Arc<Families>, name: &str) -> ProxyMeter {
        // A counter that appears with its first event hides that event from `rate()`.
        ERROR_CAUSES.iter().for_each(|cause| drop(families.errors.with_label_values(&[name, cause])));
        ProxyMeter {
            name: name.to_owned(),
            families: families.clone(),

            timed_out_slow: AtomicU64::new(0),
            abandoned_slow: AtomicU64::new(0),
            connections: families.connections.with_label_values(&[name]),
            request_bytes: families.bytes.with_label_values(&[name, "request"]),
            response_bytes: families.bytes.with_label_values(&[name, "response"]),
        }
    }

    /// Counts a failure that no rule asked for.
    pub fn count_error(&self, cause: &'static str) {
        self.families.errors.with_label_values(&[self.name.as_str(), cause]).inc();
    }
}
