//! The handles that proxies, rules and guards count with.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::{IntCounter, IntCounterVec, IntGauge};

use super::series::Series;

const ERROR_CAUSES: [&str; 12] = [
    "unread",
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
    series: Arc<Series>,
    pub connections: IntGauge,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,

    /// Calls that a timeout guard gave up on, although no hang was holding them.
    pub timed_out_slow: AtomicU64,
    /// Calls that their caller gave up on, although no hang was holding them.
    pub abandoned_slow: AtomicU64,
}

pub struct RuleMeter {
    pub fired: IntCounter,
    pub active: IntGauge,
    pub(super) armed: IntGauge,
    _series: Series,
}

pub struct GuardMeter {
    actions: Vec<(&'static str, IntCounter)>,
    /// The actions of this guard alone. The series are shared by all guards of the same name.
    own: AtomicU64,
    _series: Arc<Series>,
}

impl GuardMeter {
    pub(super) fn new(series: Arc<Series>, family: &IntCounterVec, actions: &[&'static str]) -> GuardMeter {
        GuardMeter {
            actions: actions.iter().map(|&action| (action, series.get(family, &[action]))).collect(),
            own: AtomicU64::new(0),
            _series: series,
        }
    }

    pub fn count(&self, action: &str) {
        self.own.fetch_add(1, Relaxed);
        self.actions.iter().filter(|(name, _)| *name == action).for_each(|(_, counter)| counter.inc());
    }

    pub fn own_total(&self) -> u64 {
        self.own.load(Relaxed)
    }

    /// The actions of all guards that have had this name.
    pub fn total(&self) -> u64 {
        self.actions.iter().map(|(_, counter)| counter.get()).sum()
    }
}

impl RuleMeter {
    pub(super) fn new(series: Series) -> RuleMeter {
        RuleMeter {
            fired: series.get(&series.families.faults, &[]),
            active: series.get(&series.families.faults_active, &[]),
            armed: series.get(&series.families.rule_armed, &[]),
            _series: series,
        }
    }
}

impl ProxyMeter {
    pub(super) fn new(series: Arc<Series>) -> ProxyMeter {
        let families = &series.families;
        // A counter that appears with its first event hides that event from `rate()`.
        ERROR_CAUSES.iter().for_each(|cause| drop(series.get(&families.errors, &[cause])));
        ProxyMeter {
            timed_out_slow: AtomicU64::new(0),
            abandoned_slow: AtomicU64::new(0),
            connections: series.get(&families.connections, &[]),
            request_bytes: series.get(&families.bytes, &["request"]),
            response_bytes: series.get(&families.bytes, &["response"]),
            series,
        }
    }

    /// Counts a failure that no rule asked for.
    pub fn count_error(&self, cause: &'static str) {
        self.series.get(&self.series.families.errors, &[cause]).inc();
    }
}
