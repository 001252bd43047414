//! Rules and guards that were added while running, and that end by themselves unless renewed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::error::ControlError;
use crate::guard::ActiveGuard;
use crate::net::Instant;
use crate::rule::Armed;
use crate::spec::{Guard, MAX_GUARDS, MAX_RULES, Rule, Toxic};

#[derive(Clone, PartialEq)]
pub enum Leaseholder {
    /// A single rule. Putting it again starts the rule afresh.
    Rule(String),
    /// A client that steers a set of rules and guards, and sends them again to renew the lease.
    Client(String),
    Toxic(String),
    /// A PUT of the whole proxy. This lease has its guards, and a file's proxy is restored when it ends.
    Proxy,
}

pub struct Terms {
    pub holder: Leaseholder,
    pub rules: Vec<Rule>,
    pub guards: Vec<Guard>,
    /// `None` is forever.
    pub length: Option<Duration>,
    /// The toxic that the rule came from, which Toxiproxy's clients can read back.
    pub toxic: Option<Toxic>,
}

pub struct Lease {
    pub holder: Leaseholder,
    pub rules: Vec<Arc<Armed>>,
    pub guards: Arc<[Arc<ActiveGuard>]>,
    pub expires: Option<Instant>,
    pub source: Arc<str>,
    pub toxic: Option<Toxic>,
    /// The most calls in flight since its client last took readings.
    pub in_flight_peak: u64,
    /// The action counts of guards that have left this lease, by name.
    pub past_actions: BTreeMap<String, u64>,
    /// The lease was cleared. It stays, empty, so that its client's next renewal is refused and cannot bring it back.
    pub is_revoked: bool,
}

impl Terms {
    pub fn for_rule(rule: Rule, length: Option<Duration>) -> Terms {
        Terms {
            holder: Leaseholder::Rule(rule.name.to_string()),
            rules: vec![rule],
            guards: Vec::new(),
            length,
            toxic: None,
        }
    }

    pub fn for_toxic(toxic: Toxic) -> Terms {
        let (holder, rules) = (Leaseholder::Toxic(toxic.name.clone()), toxic.rule().into_iter().collect());
        Terms { holder, rules, guards: Vec::new(), length: None, toxic: Some(toxic) }
    }

    pub fn for_proxy(guards: Vec<Guard>, length: Option<Duration>) -> Terms {
        Terms { holder: Leaseholder::Proxy, rules: Vec::new(), guards, length, toxic: None }
    }
}

impl Lease {
    pub fn has_rule(&self, name: &str) -> bool {
        self.rules.iter().any(|armed| &*armed.rule.name == name)
    }

    /// Empties the lease. Returns whether it must be kept, to refuse its client's next renewal.
    pub fn revoke(&mut self) -> bool {
        (self.rules, self.guards, self.is_revoked) = (Vec::new(), Arc::default(), true);
        matches!(self.holder, Leaseholder::Client(_))
    }
}

pub fn check_counts(rules: usize, guards: usize) -> Result<(), ControlError> {
    match rules <= MAX_RULES && guards <= MAX_GUARDS {
        true => Ok(()),
        false => Err(ControlError::Conflict(format!(
            "a proxy takes at most {MAX_RULES} rules and {MAX_GUARDS} guards, with those added while running"
        ))),
    }
}
