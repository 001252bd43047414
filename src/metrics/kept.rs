//! Meters that outlive their proxy or rule, so that a scrape can still see how it ended.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::net::Instant;

/// How long a removed proxy is still reported, and a removed rule with `rule_armed` at 0.
pub const RETENTION: Duration = Duration::from_secs(3_600);

/// Each with when it was first seen out of use.
pub struct Kept<K, T>(BTreeMap<K, (T, Option<Instant>)>);

impl<K: Ord, T> Kept<K, T> {
    pub fn new() -> Self {
        Kept(BTreeMap::new())
    }

    pub fn take_up(&mut self, key: K, create: impl FnOnce(&K) -> T) -> &mut T {
        let (meter, unused_since) = self.0.entry(key).or_insert_with_key(|key| (create(key), None));
        *unused_since = None;
        meter
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&T>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map(|(meter, _)| meter)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|(meter, _)| meter)
    }

    /// Returns the keys of those that have been out of use for too long.
    pub fn expire(&mut self, now: Instant, is_in_use: impl Fn(&T) -> bool) -> BTreeSet<K> {
        let is_old = |_: &K, (meter, unused_since): &mut (T, Option<Instant>)| {
            *unused_since = unused_since.or(Some(now)).filter(|_| !is_in_use(meter));
            unused_since.is_some_and(|since| now - since >= RETENTION)
        };
        self.0.extract_if(.., is_old).map(|(key, _)| key).collect()
    }
}
