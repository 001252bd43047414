//! The exchanges of one route. Those in flight are listed, so that a scrape can see how long they have waited.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{Histogram, IntCounter};
use slab::Slab;

use super::evidence::{Assessment, FailureCounts, STUCK_AFTER};
use super::flow::Flow;
use super::peak::Peak;
use super::record::{Record, Silence};
use super::series::Series;
use super::times::Times;
use super::{Cause, Code, Outcome, Totals};
use crate::net::Instant;

const MAX_CODES: usize = 100;

pub struct RouteMeter {
    series: Series,
    /// One for each worker, so that only a scrape ever contends for the lock.
    shards: Box<[Mutex<Shard>]>,
    in_flight: Peak,
    /// Shared by the routes of a proxy.
    pub(super) flow: Arc<Flow>,
    request_duration: Histogram,
    upstream_duration: Histogram,
    gave_up: Histogram,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    waits: Slab<Wait>,
    /// The time spent waiting since the last scrape, by cause.
    blocked: [Duration; Cause::ALL.len()],
    counters: Vec<(Outcome, Code, IntCounter)>,
    good: Times,
    /// The longest exchange that was served without a fault stopping it.
    slowest_served: Duration,
    /// The longest that a timer has let a stopped exchange wait.
    longest_timer: Duration,
    failures: Option<Box<FailureCounts>>,
}

pub(super) struct Wait {
    pub id: u64,
    pub began: Instant,
    pub is_stopped: bool,
    /// `None` for an exchange that is long-lived on purpose.
    pub cause: Option<Cause>,
    pub counted_until: Instant,
}

impl Wait {
    /// Never counts a moment twice or takes one back, in whatever order a worker and a scrape read the clock.
    fn count_into(&mut self, blocked: &mut [Duration], now: Instant) {
        if let Some(cause) = self.cause {
            blocked[cause as usize] += now.saturating_duration_since(self.counted_until);
        }
        self.counted_until = self.counted_until.max(now);
    }
}

impl RouteMeter {
    pub(super) fn new(series: Series, workers: usize, flow: Arc<Flow>) -> RouteMeter {
        RouteMeter {
            shards: (0..workers).map(|_| Mutex::default()).collect(),
            in_flight: Peak::new(),
            request_duration: series.get(&series.families.request_duration, &[]),
            upstream_duration: series.get(&series.families.upstream_duration, &[]),
            gave_up: series.get(&series.families.gave_up, &[]),
            series,
            flow,
        }
    }

    pub fn name(&self) -> &str {
        &self.series.labels[1]
    }

    /// Creates the series for these results at zero.
    pub fn expecting(self: Arc<Self>, results: &[(Outcome, Code)]) -> Arc<Self> {
        results.iter().for_each(|(outcome, code)| drop(self.requests(*outcome, *code)));
        self
    }

    fn requests(&self, outcome: Outcome, code: Code) -> IntCounter {
        self.series.get(&self.series.families.requests, &[outcome.label(), &code.to_string()])
    }

    pub(super) fn enter(&self, worker: usize, wait: Wait) -> usize {
        self.in_flight.raise();
        self.flow.in_flight.raise();
        self.shards[worker].lock().waits.insert(wait)
    }

    pub(super) fn update(&self, worker: usize, slot: usize, wait: Wait) {
        let Shard { waits, blocked, .. } = &mut *self.shards[worker].lock();
        waits[slot].count_into(blocked, wait.counted_until);
        waits[slot] = Wait { counted_until: waits[slot].counted_until, ..wait };
    }

    pub(super) fn count_retry(&self, worker: usize, call: u64) {
        self.shards[worker].lock().failures.get_or_insert_default().add_retry(call, self.flow.latest_call());
    }

    /// Counts the exchange if it has `ended`, and returns whether it was affected.
    pub(super) fn leave(&self, worker: usize, slot: usize, ended: Option<&Record>, now: Instant) -> bool {
        let Shard { waits, blocked, counters, good, slowest_served, longest_timer, failures } =
            &mut *self.shards[worker].lock();
        waits.remove(slot).count_into(blocked, now);
        self.in_flight.lower(now);
        self.flow.in_flight.lower();
        let Some(record @ &Record { outcome, code, duration, upstream_time, .. }) = ended else { return false };
        self.request_duration.observe(duration.as_secs_f64());
        if record.reached_upstream {
            self.upstream_duration.observe(upstream_time.as_secs_f64());
        }
        if outcome == Outcome::Abandoned {
            self.gave_up.observe(duration.as_secs_f64());
        }
        if record.silence == Silence::Unclear {
            blocked[Cause::Upstream as usize] += upstream_time;
        }
        if outcome.has_served(code) && record.stopped_at.is_none() && record.silence == Silence::Waiting {
            *slowest_served = duration.max(*slowest_served);
        }
        if record.stopped_at.is_some() && matches!(outcome, Outcome::Guarded | Outcome::Abandoned) {
            *longest_timer = duration.max(*longest_timer);
        }
        self.count(counters, record, 1);
        let call = Assessment::of(record);
        if call.is_good {
            good.add(duration);
        }
        if call.is_affected() {
            failures.get_or_insert_default().add(&call, now);
        }
        call.is_affected()
    }

    /// Counts exchanges that were never listed as in flight.
    pub(super) fn count_alike(&self, worker: usize, record: &Record, count: u64) {
        let Shard { counters, good, .. } = &mut *self.shards[worker].lock();
        for histogram in [&self.request_duration, &self.upstream_duration] {
            // It adds to the shared histogram once, when it is dropped.
            let local = histogram.local();
            (0..count).for_each(|_| local.observe(record.duration.as_secs_f64()));
        }
        self.count(counters, record, count);
        if Assessment::of(record).is_good {
            good.add_many(record.duration, count);
        }
    }

    fn count(
        &self,
        counters: &mut Vec<(Outcome, Code, IntCounter)>,
        &Record { outcome, code, .. }: &Record,
        count: u64,
    ) {
        // A database's procedures can make up any number of codes.
        let is_known = |code| counters.iter().position(|(o, c, _)| (*o, *c) == (outcome, code));
        let is_made_up = counters.len() >= MAX_CODES
            && matches!(code, Code::SqlState(_) | Code::Mysql(_))
            && is_known(code).is_none();
        let code = if is_made_up { Code::Named("other") } else { code };
        match is_known(code) {
            Some(at) => counters[at].2.inc_by(count),
            None => counters.push_mut((outcome, code, self.requests(outcome, code))).2.inc_by(count),
        }
    }

    pub(super) fn add_to(&self, totals: &mut Totals) {
        // Shards share the counter of a series.
        let (mut series, now) = (BTreeMap::new(), Instant::now());
        let timer = self.shards.iter().map(|shard| shard.lock().longest_timer).max().unwrap_or_default();
        let slowest = self.shards.iter().map(|shard| shard.lock().slowest_served).max().unwrap_or_default();
        for shard in &self.shards {
            let Shard { waits, counters, .. } = &*shard.lock();
            series.extend(counters.iter().map(|(outcome, code, counter)| ((*outcome, *code), counter.get())));
            for (_, wait) in waits.iter().filter(|(_, wait)| wait.cause.is_some()) {
                let age = now - wait.began;
                totals.oldest = totals.oldest.max(age);
                totals.stuck += u64::from(age > STUCK_AFTER);
                totals.overdue +=
                    u64::from((wait.is_stopped && age >= timer * 2) || age > STUCK_AFTER.max(slowest * 2));
            }
            totals.in_flight += waits.len() as u64;
        }
        for (sum, histogram) in
            [(&mut totals.caller, &self.request_duration), (&mut totals.upstream, &self.upstream_duration)]
        {
            *sum = (sum.0 + histogram.get_sample_count(), sum.1 + histogram.get_sample_sum());
        }
        for ((outcome, code), count) in series {
            *totals.by_outcome.entry(outcome).or_default() += count;
            totals.good += if outcome.has_served(code) { count } else { 0 };
        }
    }

    pub(super) fn add_good(&self, times: &mut Times) {
        self.shards.iter().for_each(|shard| times.merge(&shard.lock().good));
    }

    /// Includes the calls that are waiting now. A call that no fault holds is stuck only after `timeout`.
    pub(super) fn failures(&self, timeout: Duration, now: Instant) -> FailureCounts {
        let mut all = FailureCounts::default();
        for shard in &self.shards {
            let Shard { waits, failures, .. } = &*shard.lock();
            failures.iter().for_each(|failures| all.merge(failures));
            for (_, Wait { id, began, cause, .. }) in waits {
                let (wait, is_faulted) = (now - *began, *cause == Some(Cause::Injected));
                let is_stuck = cause.is_some() && wait > if is_faulted { STUCK_AFTER } else { timeout };
                let call = Assessment { number: *id, wait, is_faulted, is_stuck, ..Assessment::default() };
                if call.is_affected() {
                    all.add(&call, now);
                }
            }
        }
        all
    }

    pub(super) fn forget_failures(&self) {
        self.shards.iter().for_each(|shard| shard.lock().failures = None);
        self.flow.forget_plateau();
    }

    pub(super) fn forget_good_calls(&self) {
        for mut shard in self.shards.iter().map(Mutex::lock) {
            (shard.good, shard.slowest_served, shard.longest_timer) = Default::default();
        }
        self.flow.forget_pace();
    }

    /// Brings the series that move with time up to date.
    pub(super) fn publish(&self) {
        let now = Instant::now();
        let mut total = [Duration::ZERO; Cause::ALL.len()];
        let mut oldest = now;
        for shard in &self.shards {
            let Shard { waits, blocked, .. } = &mut *shard.lock();
            for (_, wait) in waits.iter_mut().filter(|(_, wait)| wait.cause.is_some()) {
                wait.count_into(blocked, now);
                oldest = oldest.min(wait.began);
            }
            total.iter_mut().zip(std::mem::take(blocked)).for_each(|(total, blocked)| *total += blocked);
        }
        let (series, families) = (&self.series, &self.series.families);
        for cause in Cause::ALL {
            series.get(&families.blocked, &[cause.label()]).inc_by(total[cause as usize].as_secs_f64());
        }
        let (current, peak) = self.in_flight.read(now);
        series.get(&families.in_flight, &[]).set(current.into());
        series.get(&families.in_flight_peak, &[]).set(peak.into());
        series.get(&families.oldest, &[]).set((now - oldest).as_secs_f64());
    }
}

impl Drop for RouteMeter {
    fn drop(&mut self) {
        self.add_to(&mut self.flow.of_expired_routes.lock());
    }
}
