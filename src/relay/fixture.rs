//! A destination with one downstream connection and no sockets, for tests on paused time.

use std::rc::Rc;
use std::sync::Arc;

use super::destination::{Destination, Readers};
use super::downstream::{Downstream, Frontend};
use super::snapshot::Snapshot;
use crate::guard::ActiveGuard;
use crate::metrics::{Metrics, Outcome, Totals};
use crate::rule::RuleSet;
use crate::spec::yaml::{Node, parse_inline};
use crate::spec::{Files, ProxyConfig};

pub struct Fixture {
    pub metrics: Metrics,
    pub downstream: Rc<Downstream>,
}

impl Fixture {
    /// `keys` are those of a proxy, without `listen`.
    pub fn new(keys: &str) -> Fixture {
        let node = parse_inline("", &format!("listen: 0, {keys}")).unwrap();
        let config = ProxyConfig::read(&Node::literal("", "p"), &node, &mut Files::forbidden()).unwrap();
        let metrics = Metrics::new(1).unwrap();
        let destination = Destination::new("p", config.upstream, &metrics, Readers::default());
        let rules = Arc::new(RuleSet::new(RuleSet::arm(config.rules, &[], "p", 1, &metrics)));
        let guards = ActiveGuard::all(config.guards, &[], "p", &metrics);
        destination.snapshot.store(Arc::new(Snapshot { rules, guards, ..Snapshot::clone(&destination.snapshot()) }));
        let frontend = Arc::new(Frontend { address: config.listen.clone(), tls: None });
        Fixture { metrics, downstream: Downstream::new(frontend, destination, ([127, 0, 0, 1], 0).into(), None) }
    }

    pub fn totals(&self) -> Totals {
        self.metrics.totals("p")
    }

    /// The outcome of each exchange that has ended.
    pub fn outcomes(&self) -> Vec<Outcome> {
        self.totals().by_outcome.into_iter().flat_map(|(outcome, count)| vec![outcome; count as usize]).collect()
    }
}
