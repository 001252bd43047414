//! An exchange while it is in flight: it is listed with its route, and its time is counted by what it waits for.

use std::sync::Arc;

use super::record::{Cause, Code, Outcome, Record, Silence};
use super::route::{RouteMeter, Wait};
use crate::net::Instant;

/// If it is dropped without [`InFlight::finish`], only its waiting time is counted.
pub struct InFlight {
    /// Filled in as things happen.
    pub record: Record,
    route: Arc<RouteMeter>,
    worker: usize,
    /// The exchange's index in the route's list.
    slot: Option<usize>,
    cause: Cause,
    cause_since: Instant,
    is_stopped: bool,
    was_attempted: bool,
}

impl InFlight {
    pub fn begin(route: Arc<RouteMeter>, worker: usize, record: Record) -> InFlight {
        let (cause, cause_since) = (Cause::Upstream, record.began);
        let mut in_flight =
            InFlight { record, route, worker, slot: None, cause, cause_since, is_stopped: false, was_attempted: false };
        in_flight.enter(cause_since);
        in_flight
    }

    /// Moves the start back, for a caller that was waiting before its exchange could be read.
    pub fn backdate(&mut self, began: Instant) {
        self.record.began = began;
        self.slot.inspect(|&slot| self.route.update(self.worker, slot, self.wait(self.cause_since)));
    }

    /// Forgets what became of an earlier attempt.
    pub fn begin_attempt(&mut self) {
        (self.record.stopped_at, self.record.timed_out) = (None, false);
        if std::mem::replace(&mut self.was_attempted, true) && self.record.silence != Silence::Streaming {
            self.route.count_retry(self.worker, self.record.id);
        }
    }

    /// Takes the exchange off the route's list, until a fault holds it or it ends.
    pub fn suspend(&mut self) {
        if self.slot.is_some() {
            self.leave(false, Instant::now());
        }
    }

    /// Records what the exchange now waits for. `is_stopped` means that a fault has stopped it, not just slowed it.
    pub fn wait_on(&mut self, cause: Cause, is_stopped: bool) {
        if (cause, is_stopped) != (self.cause, self.is_stopped) {
            let now = Instant::now();
            let slot = self.enter(now);
            self.count_upstream_time(now);
            self.record.was_held |= cause == Cause::Injected;
            self.record.stopped_at = is_stopped.then_some(now).or(self.record.stopped_at);
            (self.cause, self.is_stopped) = (cause, is_stopped);
            self.route.update(self.worker, slot, self.wait(now));
        }
    }

    /// Counts the exchange, and returns its complete record.
    pub fn finish(&mut self, outcome: Outcome, code: Code) -> &Record {
        let now = Instant::now();
        self.count_upstream_time(now);
        (self.record.duration, self.record.outcome, self.record.code) = (now - self.record.began, outcome, code);
        self.enter(now);
        self.leave(true, now);
        &self.record
    }

    /// Counts `count` exchanges that began with this one, and have ended now.
    pub fn count_alike(&mut self, outcome: Outcome, code: Code, count: u64) {
        let duration = self.record.began.elapsed();
        let record = Record { duration, upstream_time: duration, outcome, code, ..self.record.clone() };
        self.route.count_alike(self.worker, &record, count);
    }

    fn count_upstream_time(&mut self, now: Instant) {
        let since = std::mem::replace(&mut self.cause_since, now);
        if self.cause == Cause::Upstream {
            self.record.upstream_time += now - since;
        }
    }

    fn wait(&self, now: Instant) -> Wait {
        let Record { id, began, silence, .. } = self.record;
        let cause = Some(self.cause).filter(|cause| silence == Silence::Waiting || *cause != Cause::Upstream);
        Wait { id, began, cause, is_stopped: self.is_stopped, counted_until: now }
    }

    /// Adds the exchange to the route's list if it is not there, and returns its index.
    fn enter(&mut self, now: Instant) -> usize {
        if let Some(slot) = self.slot {
            return slot;
        }
        if self.record.silence != Silence::Streaming {
            self.record.id = self.route.flow.arrive(now);
        }
        *self.slot.insert(self.route.enter(self.worker, self.wait(now)))
    }

    fn leave(&mut self, is_finished: bool, now: Instant) {
        let Some(slot) = self.slot.take() else { return };
        let is_affected = self.route.leave(self.worker, slot, is_finished.then_some(&self.record), now);
        if self.record.silence != Silence::Streaming {
            self.route.flow.leave(now, is_affected);
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.suspend();
    }
}
