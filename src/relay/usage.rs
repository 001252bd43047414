//! Who has called an intercepted destination, and in which protocols.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::net::Caller;
use crate::spec::{Protocol, Protocols};

/// Beyond this many callers, the oldest are counted under the names that they have by then.
const MAX_FOLLOWED: usize = 256;
const MAX_NAMES: usize = 1_000;

#[derive(Default)]
pub struct Usage {
    /// How many database connections were relayed as raw TCP, by the reason.
    pub unread: BTreeMap<&'static str, u64>,
    protocols: BTreeMap<&'static str, Protocol>,
    /// Each caller with its number of connections.
    followed: Vec<(Arc<Caller>, u64)>,
    by_name: BTreeMap<String, u64>,
}

impl Usage {
    /// `label` is more exact than `protocol`, which is what the rules go by.
    pub fn note_protocol(&mut self, label: &'static str, protocol: Protocol) {
        self.protocols.insert(label, protocol);
    }

    /// Returns whether the reason is a new one.
    pub fn note_unread(&mut self, why: &'static str) -> bool {
        *self.unread.entry(why).and_modify(|count| *count += 1).or_insert(1) == 1
    }

    pub fn note_connection(&mut self, caller: &Arc<Caller>) {
        match self.followed.iter_mut().rfind(|(known, _)| Arc::ptr_eq(known, caller)) {
            Some((_, connections)) => *connections += 1,
            None => self.followed.push((caller.clone(), 1)),
        }
        if self.followed.len() > MAX_FOLLOWED {
            let (oldest, connections) = self.followed.remove(0);
            let name =
                Some(oldest.name()).filter(|name| self.by_name.len() < MAX_NAMES || self.by_name.contains_key(name));
            *self.by_name.entry(name.unwrap_or("other".into())).or_default() += connections;
        }
    }

    /// The connection has turned out to belong to another destination.
    pub fn forget_connection(&mut self, caller: &Arc<Caller>) {
        self.followed.retain_mut(|(known, connections)| {
            *connections -= u64::from(Arc::ptr_eq(known, caller));
            *connections > 0
        });
    }

    /// The number of connections, by the caller's name.
    pub fn callers(&self) -> BTreeMap<String, u64> {
        let mut callers = self.by_name.clone();
        self.followed
            .iter()
            .for_each(|(caller, connections)| *callers.entry(caller.name()).or_default() += connections);
        callers
    }

    pub fn has_spoken(&self, protocol: Protocol) -> bool {
        self.protocols.values().any(|spoken| *spoken == protocol)
    }

    pub fn labels(&self) -> Vec<String> {
        self.protocols.keys().map(|label| label.to_string()).collect()
    }

    /// Whether every connection so far has skipped a rule or guard that suits only these protocols.
    pub fn skips(&self, suited: Protocols) -> bool {
        !self.protocols.is_empty() && self.protocols.values().all(|protocol| !suited.contains(*protocol))
    }
}
