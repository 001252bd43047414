//! Meters that outlive their proxy or rule, so that a scrape can still see how it ended.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::net::Instant;

pub const RETENTION: Duration = Duration::from_secs(3_600);

/// Each with when it was last seen in use.
pub struct Kept<K, T>(BTreeMap<K, (T, Instant)>);

impl<K: Ord, T> Kept<K, T> {
    pub fn new() -> Self {
        Kept(BTreeMap::new())
    }

    pub fn take_up(&mut self, key: K, create: impl FnOnce(&K) -> T) -> &mut T {
        let now = Instant::now();
        let (meter, last_used) = self.0.entry(key).or_insert_with_key(|key| (create(key), now));
        *last_used = now;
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
        self.0.values_mut().filter(|(meter, _)| is_in_use(meter)).for_each(|(_, last_used)| *last_used = now);
        self.0.extract_if(.., |_, (_, last_used)| now - *last_used >= RETENTION).map(|(key, _)| key).collect()
    }
}
