//! What became of a load's requests. Its size does not depend on how many there were.
//!
//! Counts and latency belong to the phase in which a request was due. Throughput goes by when it ended.

use std::time::Duration;

use hdrhistogram::Histogram;
use slab::Slab;

use super::{Load, Pattern};
use crate::net::Instant;
use crate::report::{Figures, Subject};

/// A request that starts this much after it was due is late, and a phase with this share of them was not kept up.
const LATE: Duration = Duration::from_millis(100);
const MAX_LATE_SHARE: f64 = 0.05;
/// A failure that takes less is a quick rejection, which would flatter the latency.
const QUICK: Duration = Duration::from_millis(100);
/// A load has recovered once its share of successes stays this close to that of the first phase.
const RECOVERED: f64 = 0.9;
const MAX_SLICES: u32 = 400;

#[derive(Clone, Copy, PartialEq)]
pub enum Result {
    Ok,
    TimedOut,
    Failed,
}

impl Result {
    pub fn counts_in_latency(self, latency: Duration) -> bool {
        self != Result::Failed || latency >= QUICK
    }

    pub fn label(self) -> &'static str {
        ["ok", "timed_out", "failed"][self as usize]
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    pub ok: u64,
    /// With those that timed out.
    pub failed: u64,
    timed_out: u64,
    /// In microseconds.
    latency: Option<Histogram<u64>>,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        (self.ok, self.failed, self.timed_out) =
            (self.ok + other.ok, self.failed + other.failed, self.timed_out + other.timed_out);
        if let Some((own, other)) = other.latency.as_ref().and_then(|other| Some((self.latency()?, other))) {
            // It grows as needed, so this cannot fail.
            let _ = own.add(other);
        }
    }

    pub fn percentile(&self, share: f64) -> Option<f64> {
        Some(self.latency.as_ref()?.value_at_quantile(share) as f64 / 1e3)
    }

    pub fn success(&self) -> Option<f64> {
        (self.ok + self.failed > 0).then(|| self.ok as f64 / (self.ok + self.failed) as f64)
    }

    /// The figures that are about how requests fared, not about how many there were.
    pub fn quality(&self) -> [(&'static str, Option<f64>); 5] {
        let mean = self.latency.as_ref().map(|latency| latency.mean().round() / 1e3);
        [
            ("success", self.success()),
            ("mean", mean),
            ("p50", self.percentile(0.5)),
            ("p99", self.percentile(0.99)),
            ("max", self.percentile(1.0)),
        ]
    }

    fn count(&mut self, result: Result, latency: Duration) {
        self.ok += u64::from(result == Result::Ok);
        self.failed += u64::from(result != Result::Ok);
        self.timed_out += u64::from(result == Result::TimedOut);
        if result.counts_in_latency(latency) {
            let _ = self.latency().map(|own| own.record(latency.as_micros() as u64));
        }
    }

    fn latency(&mut self) -> Option<&mut Histogram<u64>> {
        if self.latency.is_none() {
            self.latency = Histogram::new(3).ok();
        }
        self.latency.as_mut()
    }
}

pub struct Ledger {
    name: String,
    pages: Vec<Page>,
    /// Of the requests that ended since it was last taken.
    recent: Tally,
    /// When each request in flight was due.
    in_flight: Slab<Instant>,
    slowest_success: Option<Duration>,
    has_sent_all: bool,
    unsent: u64,
}

/// One phase.
struct Page {
    start: Instant,
    end: Instant,
    sent: u64,
    late: u64,
    tally: Tally,
    ended: u64,
    ended_ok: u64,
    slice_length: Duration,
    /// By when they were due: how many have ended, and how many of those well.
    slices: Vec<(u32, u32)>,
}

impl Ledger {
    /// `bounds` has the start of each phase, and the end of the last.
    pub fn new(load: &Load, bounds: &[Instant]) -> Ledger {
        let rate = if let Pattern::Open { rate, .. } = load.pattern { Some(rate) } else { None };
        // Enough requests in a slice that one stray failure does not undo a recovery.
        let shortest = Duration::from_secs_f64(rate.map_or(0.0, |rate| 10.0 / rate).max(0.1));
        let page = |bounds: &[Instant]| {
            let (start, end) = (bounds[0], bounds[1]);
            let slice_length = shortest.max((end - start) / MAX_SLICES);
            let slices = vec![(0, 0); (end - start).div_duration_f64(slice_length).ceil() as usize];
            Page { start, end, sent: 0, late: 0, tally: Tally::default(), ended: 0, ended_ok: 0, slice_length, slices }
        };
        let (name, pages, has_sent_all) = (load.name.clone(), bounds.windows(2).map(page).collect(), rate.is_none());
        Ledger {
            name,
            pages,
            recent: Tally::default(),
            in_flight: Slab::new(),
            slowest_success: None,
            has_sent_all,
            unsent: 0,
        }
    }

    pub fn span(&self) -> (Instant, Instant) {
        (self.pages[0].start, self.pages[self.pages.len() - 1].end)
    }

    pub fn in_flight(&self) -> u64 {
        self.in_flight.len() as u64
    }

    /// Whether every request has been sent and has ended. Only meaningful after the last phase.
    pub fn is_settled(&self) -> bool {
        self.has_sent_all && self.in_flight.is_empty()
    }

    pub fn take_recent(&mut self) -> Tally {
        std::mem::take(&mut self.recent)
    }

    /// Counts as timed out the requests that have already waited far longer than any that succeeded.
    pub fn add_overdue(&self, now: Instant, tally: &mut Tally) {
        self.overdue(now).for_each(|due| tally.count(Result::TimedOut, now - due));
    }

    /// The run is over, perhaps early. What is overdue has timed out, and the fate of the rest stays unknown.
    pub fn close(&mut self, now: Instant) {
        for due in self.overdue(now).collect::<Vec<_>>() {
            self.page_at(due).into_iter().for_each(|page| page.tally.count(Result::TimedOut, now - due));
        }
    }

    fn overdue(&self, now: Instant) -> impl Iterator<Item = Instant> {
        let limit =
            self.slowest_success.map_or(Duration::from_secs(2), |slowest| (slowest * 3).max(Duration::from_secs(1)));
        self.in_flight.iter().map(|(_, due)| *due).filter(move |due| now - *due > limit)
    }

    /// Returns a ticket for [`Ledger::note_ended`].
    pub(super) fn note_sent(&mut self, due: Instant) -> usize {
        self.page_at(due).into_iter().for_each(|page| page.sent += 1);
        self.in_flight.insert(due)
    }

    pub(super) fn note_unsent(&mut self) {
        self.unsent += 1;
    }

    pub(super) fn note_all_sent(&mut self) {
        self.has_sent_all = true;
    }

    pub(super) fn note_ended(&mut self, ticket: usize, lag: Duration, now: Instant, result: Result) {
        let (due, is_ok) = (self.in_flight.remove(ticket), result == Result::Ok);
        self.slowest_success = self.slowest_success.max(is_ok.then(|| now - due));
        self.recent.count(result, now - due);
        if let Some(page) = self.page_at(due) {
            page.tally.count(result, now - due);
            page.late += u64::from(lag > LATE);
            if let Some((ended, ok)) =
                page.slices.get_mut((due - page.start).div_duration_f64(page.slice_length) as usize)
            {
                (*ended, *ok) = (ended.saturating_add(1), ok.saturating_add(is_ok.into()));
            }
        }
        if let Some(page) = self.page_at(now) {
            (page.ended, page.ended_ok) = (page.ended + 1, page.ended_ok + u64::from(is_ok));
        }
    }

    /// Why the figures would be about the generator and not about the service, if they would. `now` is the end of the run.
    pub fn shortfall(&self, now: Instant) -> Option<String> {
        let sent: u64 = self.pages.iter().map(|page| page.sent).sum();
        let how = if self.unsent > 0 {
            format!("{} requests could not be sent, for lack of ports or with too many in flight", self.unsent)
        } else if let Some(page) =
            self.pages.iter().find(|page| page.late as f64 > (page.sent as f64 * MAX_LATE_SHARE).max(2.0))
        {
            format!("{} of a phase's {} requests started over {} ms late", page.late, page.sent, LATE.as_millis())
        } else if !self.has_sent_all && now > self.span().1 + LATE {
            format!("only {sent} requests were sent in time")
        } else {
            return None;
        };
        Some(format!("the generator could not keep up the load `{}`: {how}", self.name))
    }

    /// Adds the figures of one phase, or of all, as far as they had run at `now`.
    pub fn add_figures(&self, phase: Option<usize>, now: Instant, figures: &mut Figures) {
        let pages = phase.map_or(&self.pages[..], |phase| &self.pages[phase..=phase]);
        let mut tally = Tally::default();
        pages.iter().for_each(|page| tally.add(&page.tally));
        let sum = |of: fn(&Page) -> u64| pages.iter().map(of).sum::<u64>() as f64;
        let seconds: f64 = pages.iter().map(|page| (page.end.min(now) - page.start).as_secs_f64()).sum();
        let per_second = |count: f64| (seconds > 0.0).then(|| count / seconds);
        let counts = [
            ("sent", Some(sum(|page| page.sent))),
            ("ok", Some(tally.ok as f64)),
            ("failed", Some(tally.failed as f64)),
            ("timed_out", Some(tally.timed_out as f64)),
            ("throughput", per_second(sum(|page| page.ended))),
            ("goodput", per_second(sum(|page| page.ended_ok))),
            ("recovered_in", pages.last().and_then(|page| self.recovery(page))),
        ];
        let known = counts.into_iter().chain(tally.quality()).filter_map(|(measure, value)| Some((measure, value?)));
        figures.extend(known.map(|(measure, value)| (Subject::Load.key(&self.name, measure), value)));
    }

    /// Milliseconds into the phase from which requests succeeded again for good. Infinite if they never did.
    fn recovery(&self, page: &Page) -> Option<f64> {
        let last_used = page.slices.iter().rposition(|(ended, _)| *ended > 0)?;
        let is_first = page.start == self.pages[0].start;
        let normal = self.pages[0].tally.success().filter(|share| !is_first && *share >= 0.5).unwrap_or(1.0);
        let is_bad = |(ended, ok): &(u32, u32)| f64::from(*ok) < f64::from(*ended) * normal * RECOVERED;
        let first_success = page.slices.iter().position(|(_, ok)| *ok > 0).unwrap_or(usize::MAX);
        let good_from = page.slices.iter().rposition(is_bad).map_or(0, |bad| bad + 1).max(first_success);
        Some(if good_from > last_used {
            f64::INFINITY
        } else {
            (page.slice_length * good_from as u32).as_micros() as f64 / 1e3
        })
    }

    fn page_at(&mut self, at: Instant) -> Option<&mut Page> {
        let index = self.pages.partition_point(|page| page.end <= at);
        self.pages.get_mut(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Files;
    use crate::experiment::target::Known;
    use crate::syntax::{Node, parse_inline};

    /// Two phases of ten seconds at 100/s. `fate` gets a request's due time in ms, and gives its result and latency.
    fn figures(fate: impl Fn(u64) -> (Result, u64)) -> impl Fn(usize, &'static str) -> Option<f64> {
        let node = parse_inline("", "to: 'http://a/', rate: 100/s").unwrap();
        let load = Load::read(&Node::literal("", "l"), &node, &Known::default(), &mut Files::default()).unwrap();
        let start = Instant::now();
        let at = move |ms| start + Duration::from_millis(ms);
        let mut ledger = Ledger::new(&load, &[at(0), at(10_000), at(20_000)]);
        for due in (0..20_000).step_by(10) {
            let (result, latency) = fate(due);
            let ticket = ledger.note_sent(at(due));
            ledger.note_ended(ticket, Duration::ZERO, at(due + latency), result);
        }
        move |phase, measure| {
            let mut figures = Figures::new();
            ledger.add_figures(Some(phase), at(99_000), &mut figures);
            figures.get(&Subject::Load.key("l", measure)).copied()
        }
    }

    #[test]
    fn counts_go_by_when_a_request_was_due_and_throughput_by_when_it_ended() {
        let figure = figures(|due| if due < 10_000 { (Result::TimedOut, 2_000) } else { (Result::Ok, 0) });
        let of = |phase| ["sent", "timed_out", "throughput", "goodput"].map(|measure| figure(phase, measure).unwrap());
        assert_eq!([of(0), of(1)], [[1_000.0, 1_000.0, 80.0, 0.0], [1_000.0, 0.0, 120.0, 100.0]]);
        assert!((figure(0, "p50").unwrap() - 2_000.0).abs() < 2.0);
    }

    #[test]
    fn quick_rejections_do_not_flatter_the_percentiles() {
        let figure = figures(|due| if due == 0 { (Result::Ok, 1) } else { (Result::Failed, 0) });
        assert_eq!((figure(0, "p50"), figure(1, "p50")), (Some(1.0), None));
        assert!(figures(|_| (Result::Failed, 500))(0, "p50") >= Some(500.0));
    }

    #[test]
    fn recovery_is_when_failures_stop_for_good() {
        let failing = |is_down: fn(u64) -> bool| {
            figures(|due| (if is_down(due) { Result::Failed } else { Result::Ok }, 1))(1, "recovered_in")
        };
        assert_eq!(failing(|_| false), Some(0.0));
        assert_eq!(failing(|due| (10_000..11_000).contains(&due) || (12_000..13_000).contains(&due)), Some(3_000.0));
        assert_eq!(failing(|due| due >= 19_000), Some(f64::INFINITY));
        assert_eq!(failing(|due| due % 1_000 == 0), Some(0.0));
    }
}
