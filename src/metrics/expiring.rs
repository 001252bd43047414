//! Meters that outlive their proxy, route, rule or guard, so that a scrape can still see how it ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::net::Instant;

/// How long an unused meter is still reported.
pub const RETENTION: Duration = Duration::from_secs(3_600);

/// A meter is in use while anything but this map holds it.
pub struct ExpiringMap<T> {
    /// The meters by labels, each with the time when it was first seen unused.
    meters: BTreeMap<Vec<String>, (Arc<T>, Option<Instant>)>,
    /// Beyond this many unused meters, the oldest go early.
    max_unused: usize,
    added_since_sweep: usize,
}

impl<T> ExpiringMap<T> {
    pub fn new(max_unused: usize) -> Self {
        ExpiringMap { meters: BTreeMap::new(), max_unused, added_since_sweep: 0 }
    }

    pub fn get_or_insert(&mut self, labels: &[&str], create: impl FnOnce() -> T) -> Arc<T> {
        let entry = self.meters.entry(labels.iter().map(|&label| label.to_owned()).collect());
        let (meter, unused_since) = entry.or_insert_with(|| (Arc::new(create()), None));
        *unused_since = None;
        let meter = meter.clone();
        // Memory stays bounded where nobody scrapes, and each addition pays for a few steps of the sweep.
        self.added_since_sweep += 1;
        if self.added_since_sweep > self.meters.len() / 4 {
            self.sweep();
        }
        meter
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<T>> {
        self.meters.values().map(|(meter, _)| meter)
    }

    /// The meters whose first label is `proxy`.
    pub fn of_proxy(&self, proxy: &str) -> impl Iterator<Item = &Arc<T>> {
        let from = self.meters.range(vec![proxy.to_owned()]..);
        from.take_while(move |(labels, _)| labels[0] == proxy).map(|(_, (meter, _))| meter)
    }

    pub fn sweep(&mut self) {
        let (now, mut unused) = (Instant::now(), Vec::new());
        self.added_since_sweep = 0;
        for (labels, (meter, unused_since)) in &mut self.meters {
            *unused_since = unused_since.or(Some(now)).filter(|_| Arc::strong_count(meter) == 1);
            unused.extend(unused_since.map(|since| (since, labels)));
        }
        unused.sort_unstable();
        let expired = unused.partition_point(|(since, _)| now - *since >= RETENTION);
        unused.truncate(expired.max(unused.len().saturating_sub(self.max_unused)));
        for labels in unused.into_iter().map(|(_, labels)| labels.clone()).collect::<Vec<_>>() {
            self.meters.remove(&labels);
        }
    }
}
