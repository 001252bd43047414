//! Rules and guards that were added while running, and that end by themselves unless renewed.

use std::sync::Arc;
use std::time::Duration;

use crate::guard::{Guard, Posted};
use crate::net::Instant;
use crate::rule::{Armed, Rule};

/// Whose a lease is.
#[derive(Clone, PartialEq)]
pub enum Leaseholder {
    /// One rule's own. Putting it again starts the rule afresh.
    Rule(String),
    /// A client that steers a whole set, and repeats itself to renew it.
    Client(String),
    Toxic(String),
}

pub struct Terms {
    pub holder: Leaseholder,
    pub rules: Vec<Rule>,
    pub guards: Vec<Guard>,
    /// `None` is forever.
    pub length: Option<Duration>,
    /// Kept for the holder, who may need it back.
    pub note: serde_json::Value,
}

pub struct Lease {
    pub holder: Leaseholder,
    pub rules: Vec<Arc<Armed>>,
    pub guards: Arc<[Arc<Posted>]>,
    pub expires: Option<Instant>,
    pub source: Arc<str>,
    pub note: serde_json::Value,
    /// Someone cleared it. It stays, empty, so that its client's next renewal is refused and does not undo that.
    pub is_revoked: bool,
}

impl Terms {
    pub fn for_rule(rule: Rule, length: Option<Duration>) -> Terms {
        Terms {
            holder: Leaseholder::Rule(rule.name.to_string()),
            rules: vec![rule],
            guards: Vec::new(),
            length,
            note: Default::default(),
        }
    }
}

impl Lease {
    pub fn has_rule(&self, name: &str) -> bool {
        self.rules.iter().any(|armed| &*armed.rule.name == name)
    }

    /// Returns whether it has to be remembered.
    pub fn revoke(&mut self) -> bool {
        (self.rules, self.guards, self.is_revoked) = (Vec::new(), Arc::default(), true);
        matches!(self.holder, Leaseholder::Client(_))
    }
}
