//! A distribution of durations, to `DIGITS` significant digits. It takes no memory until it has a value.

use std::time::Duration;

use hdrhistogram::Histogram;

#[derive(Clone, Default)]
pub struct Times<const DIGITS: u8 = 2>(Option<Box<Histogram<u64>>>);

impl<const DIGITS: u8> Times<DIGITS> {
    pub fn add(&mut self, time: Duration) {
        self.add_many(time, 1);
    }

    pub fn add_many(&mut self, time: Duration, count: u64) {
        // It grows as needed, so neither this nor a merge can fail.
        let _ = self.micros().map(|micros| micros.record_n(time.as_micros() as u64, count));
    }

    pub fn merge(&mut self, other: &Self) {
        let _ = other.0.as_deref().and_then(|other| self.micros().map(|micros| micros.add(other)));
    }

    pub fn count(&self) -> u64 {
        self.0.as_ref().map_or(0, |micros| micros.len())
    }

    /// Returns zero if there are no values.
    pub fn quantile(&self, share: f64) -> Duration {
        let middle = |micros: &Histogram<u64>| micros.median_equivalent(micros.value_at_quantile(share));
        Duration::from_micros(self.0.as_deref().map_or(0, middle))
    }

    pub fn mean(&self) -> Duration {
        Duration::from_micros(self.0.as_ref().map_or(0, |micros| micros.mean() as u64))
    }

    pub fn count_between(&self, low: Duration, high: Duration) -> u64 {
        let [low, high] = [low, high].map(|time| u64::try_from(time.as_micros()).unwrap_or(u64::MAX));
        self.0.as_ref().filter(|micros| low <= micros.max()).map_or(0, |micros| micros.count_between(low, high))
    }

    fn micros(&mut self) -> Option<&mut Histogram<u64>> {
        if self.0.is_none() {
            self.0 = Histogram::new(DIGITS).ok().map(Box::new);
        }
        self.0.as_deref_mut()
    }
}
