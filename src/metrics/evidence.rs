//! What findings are drawn from: how long good calls take, and what became of the others.

use std::time::Duration;

use super::flow::Concurrency;
use super::record::{Outcome, Record, Silence};
use super::times::Times;
use crate::net::Instant;

/// A call that has waited this long is stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(1);

/// The evidence of one proxy.
#[derive(Clone, Default)]
pub struct Evidence {
    /// The latency of good calls as callers saw it, without those that a fault made stuck.
    pub good: Times,
    pub failures: FailureCounts,
    /// For each route that no fault has touched, how many of its calls were lost.
    pub unfaulted_losses: Vec<(String, u64)>,
    pub concurrency: Concurrency,
}

#[derive(Clone, Default)]
pub struct FailureCounts {
    /// Calls that a fault held or ended.
    pub faulted: u64,
    /// The waits of calls that were given up on or got stuck. Some may be waiting still.
    pub lost: Times,
    pub lost_to_faults: u64,
    /// The waits of calls that the caller abandoned.
    pub gave_up: Times,
    /// The waits of calls that a timeout guard ended.
    pub timed_out: Times,
    /// The abandoned or timed-out calls that the upstream was working on.
    pub left_behind: u64,
    pub retries: u64,
    /// The range of call numbers from the first retried call to the newest call at the last retry.
    pub retrying: Span<u64>,
    /// The numbers of the first and last lost calls.
    pub losing: Span<u64>,
    pub giving_up: Span<Instant>,
    pub last_fault: Option<Instant>,
    pub last_loss: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Span<T>(pub Option<(T, T)>);

/// What findings need to know of a [`Record`], or of a call that is still waiting.
#[derive(Default)]
pub struct Assessment {
    pub number: u64,
    pub wait: Duration,
    pub is_good: bool,
    pub is_faulted: bool,
    pub is_stuck: bool,
    pub gave_up: bool,
    pub timed_out: bool,
    pub was_with_upstream: bool,
}

impl Assessment {
    pub fn of(record: &Record) -> Assessment {
        let Record { id, duration, upstream_time, outcome, code, was_held, .. } = *record;
        if record.silence == Silence::Streaming {
            return Assessment::default();
        }
        let (is_stuck, was_stopped) =
            (was_held && duration.saturating_sub(upstream_time) > STUCK_AFTER, record.stopped_at.is_some());
        Assessment {
            number: id,
            wait: duration,
            is_good: outcome == Outcome::Forwarded && outcome.has_served(code) && !is_stuck && !was_stopped,
            is_faulted: was_held || outcome == Outcome::Injected,
            is_stuck,
            gave_up: outcome == Outcome::Abandoned,
            timed_out: outcome == Outcome::Guarded && record.timed_out,
            was_with_upstream: record.reached_upstream && !was_stopped,
        }
    }
    pub fn is_lost(&self) -> bool {
        self.is_stuck || self.gave_up || self.timed_out
    }

    pub fn is_affected(&self) -> bool {
        self.is_faulted || self.is_lost()
    }
}

impl FailureCounts {
    pub fn add(&mut self, call: &Assessment, now: Instant) {
        if call.is_faulted {
            (self.faulted, self.last_fault) = (self.faulted + 1, Some(now));
        }
        if call.is_lost() {
            self.lost.add(call.wait);
            self.losing.include(call.number);
            self.lost_to_faults += u64::from(call.is_faulted);
            self.last_loss = Some(now);
        }
        if call.gave_up {
            self.gave_up.add(call.wait);
            self.giving_up.include(now);
        }
        if call.timed_out {
            self.timed_out.add(call.wait);
        }
        self.left_behind += u64::from((call.gave_up || call.timed_out) && call.was_with_upstream);
    }

    pub fn merge(&mut self, other: &FailureCounts) {
        self.faulted += other.faulted;
        self.lost.merge(&other.lost);
        self.lost_to_faults += other.lost_to_faults;
        self.gave_up.merge(&other.gave_up);
        self.timed_out.merge(&other.timed_out);
        self.left_behind += other.left_behind;
        self.retries += other.retries;
        self.retrying.merge(other.retrying);
        self.losing.merge(other.losing);
        self.giving_up.merge(other.giving_up);
        self.last_fault = self.last_fault.max(other.last_fault);
        self.last_loss = self.last_loss.max(other.last_loss);
    }

    /// Counts a retry at once, since its call may not end for a long time.
    pub fn add_retry(&mut self, call: u64, latest_call: u64) {
        self.retries += 1;
        self.retrying.merge(Span(Some((call, latest_call.max(call)))));
    }

    /// The share of calls that were lost. The first loss only marks the start: counting it would inflate the share.
    pub fn share_lost(&self) -> f64 {
        (self.lost.count().saturating_sub(1) as f64 / self.losing.count().saturating_sub(1).max(1) as f64).min(1.0)
    }
}

impl Span<u64> {
    pub fn count(&self) -> u64 {
        self.0.map_or(0, |(lowest, highest)| highest - lowest + 1)
    }
}

impl<T: Ord + Copy> Span<T> {
    fn include(&mut self, value: T) {
        self.merge(Span(Some((value, value))));
    }

    fn merge(&mut self, other: Span<T>) {
        self.0 = self.0.into_iter().chain(other.0).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }
}

impl<T> Default for Span<T> {
    fn default() -> Self {
        Span(None)
    }
}
