//! What became of a load's requests. Its size does not depend on how many there were.
//!
//! Counts and latency belong to the phase in which a request was due. Throughput goes by when it ended. A request that
//! is stuck when its phase ends has timed out in that phase, even if lifting the fault then lets it succeed.

use std::time::Duration;

use slab::Slab;

use super::{Load, Pattern};
use crate::analysis::{Figures, Subject, millis};
use crate::metrics::{STUCK_AFTER, Times};
use crate::net::Instant;

/// A request that starts this long after it was due is late. Too many late requests make a run invalid.
const LATE: Duration = Duration::from_millis(100);
const MAX_LATE_SHARE: f64 = 0.05;
/// A faster failure is a quick rejection. It is left out of the latency, which it would flatter.
const QUICK: Duration = Duration::from_millis(100);
/// A load has recovered once its share of successes stays this close to that of the first phase.
const RECOVERED: f64 = 0.9;
const MAX_SLICES: u32 = 400;
/// A request is stuck once it has waited this many times as long as the slowest success.
const OVERDUE: u32 = 3;
/// The shortest wait that counts as stuck in a phase with a fault. In other phases it is [`STUCK_AFTER`].
const STUCK_UNDER_FAULT: Duration = Duration::from_millis(250);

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
    /// Includes the requests that timed out.
    pub failed: u64,
    timed_out: u64,
    latency: Times<3>,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        (self.ok, self.failed, self.timed_out) =
            (self.ok + other.ok, self.failed + other.failed, self.timed_out + other.timed_out);
        self.latency.merge(&other.latency);
    }

    pub fn percentile(&self, share: f64) -> Option<f64> {
        (self.latency.count() > 0).then(|| millis(self.latency.quantile(share)))
    }

    pub fn success(&self) -> Option<f64> {
        (self.ok + self.failed > 0).then(|| self.ok as f64 / (self.ok + self.failed) as f64)
    }

    /// The figures that are about how requests fared, not about how many there were.
    pub fn quality(&self) -> [(&'static str, Option<f64>); 5] {
        let mean = (self.latency.count() > 0).then(|| millis(self.latency.mean()));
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
            self.latency.add(latency);
        }
    }
}

pub struct Ledger {
    name: String,
    pages: Vec<Page>,
    /// The requests that ended since the last [`Ledger::take_recent`].
    recent: Tally,
    /// When each request in flight was due, and whether it was stuck when a phase ended.
    in_flight: Slab<(Instant, bool)>,
    /// How many phases have been looked at for stuck requests.
    ended_pages: usize,
    slowest_success: Option<Duration>,
    has_sent_all: bool,
    unsent: u64,
}

/// One phase.
struct Page {
    start: Instant,
    end: Instant,
    has_fault: bool,
    sent: u64,
    late: u64,
    stuck: u64,
    /// Among requests that were due and succeeded in this phase: when the first ended, and the longest latency.
    successes: Option<(Instant, Duration)>,
    fastest: Option<Duration>,
    tally: Tally,
    ended: u64,
    ended_ok: u64,
    slice_length: Duration,
    slices: Vec<Slice>,
}

#[derive(Clone, Copy, Default)]
struct Slice {
    /// The requests due in this slice: all of them, those that have ended, and those that succeeded.
    sent: u32,
    settled: u32,
    ok: u32,
    /// The requests that ended in this slice, whenever they were due.
    ended: u32,
}

impl Page {
    fn slice_at(&mut self, at: Instant) -> Option<&mut Slice> {
        self.slices.get_mut((at - self.start).div_duration_f64(self.slice_length) as usize)
    }

    /// How long a success takes at most, apart from outliers such as a cold start.
    fn usual_success(&self) -> Option<Duration> {
        Some(self.successes?.1.min(Duration::from_secs_f64(self.tally.percentile(0.9)? / 1e3)))
    }

    /// Whether, late in the phase, requests ended at less than half the rate at which they were sent.
    fn has_fallen_behind(&self) -> bool {
        let (first, slowest) = self.successes.unwrap_or((self.start, Duration::ZERO));
        let span = slowest.max(STUCK_AFTER).min(self.end - first);
        let last = self.slices.iter().rev().take(span.div_duration_f64(self.slice_length).ceil() as usize);
        let (sent, ended) =
            last.fold((0, 0), |(sent, ended), slice| (sent + u64::from(slice.sent), ended + u64::from(slice.ended)));
        ended == 0 || ended * 2 < sent
    }
}

impl Ledger {
    /// `bounds` has the start of each phase, and the end of the last. `has_fault` is asked about each phase's index.
    pub fn new(load: &Load, bounds: &[Instant], has_fault: impl Fn(usize) -> bool) -> Ledger {
        let rate = if let Pattern::Open { rate, .. } = load.pattern { Some(rate) } else { None };
        // Enough requests in a slice that one stray failure does not undo a recovery.
        let shortest = Duration::from_secs_f64(rate.map_or(0.0, |rate| 10.0 / rate).max(0.1));
        let page = |(index, bounds): (usize, &[Instant])| {
            let (start, end) = (bounds[0], bounds[1]);
            let slice_length = shortest.max((end - start) / MAX_SLICES);
            let slices = vec![Slice::default(); (end - start).div_duration_f64(slice_length).ceil() as usize];
            Page {
                start,
                end,
                has_fault: has_fault(index),
                stuck: 0,
                successes: None,
                fastest: None,
                sent: 0,
                late: 0,
                tally: Tally::default(),
                ended: 0,
                ended_ok: 0,
                slice_length,
                slices,
            }
        };
        let (name, pages, has_sent_all) =
            (load.name.clone(), bounds.windows(2).enumerate().map(page).collect(), rate.is_none());
        Ledger {
            name,
            pages,
            recent: Tally::default(),
            in_flight: Slab::new(),
            ended_pages: 0,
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

    /// Ends the run, perhaps early. Overdue requests count as timed out, and the rest in flight get no result.
    pub fn close(&mut self, now: Instant) {
        self.end_pages(now);
        for due in self.overdue(now).collect::<Vec<_>>() {
            self.page_at(due).into_iter().for_each(|page| page.tally.count(Result::TimedOut, now - due));
        }
    }

    fn overdue(&self, now: Instant) -> impl Iterator<Item = Instant> {
        let limit = overdue_after(self.slowest_success, STUCK_AFTER);
        self.in_flight
            .iter()
            .filter(move |(_, (due, is_stuck))| *is_stuck || now - *due > limit)
            .map(|(_, (due, _))| *due)
    }

    /// Marks what was stuck at the end of each phase that is over. The last phase keeps its faults, so its requests
    /// meet their real fate.
    fn end_pages(&mut self, now: Instant) {
        while let Some([page, _, ..]) = self.pages.get(self.ended_pages..).filter(|pages| pages[0].end <= now) {
            let (so_far, least) =
                (&self.pages[..=self.ended_pages], if page.has_fault { STUCK_UNDER_FAULT } else { STUCK_AFTER });
            // What an earlier fault made slow says nothing about a phase in which nothing has succeeded.
            let comparable = so_far.iter().filter(|other| page.successes.is_some() || !other.has_fault);
            // A delay makes every request slow, and the first ones to pass it show that it does end.
            let usual = comparable.filter_map(Page::usual_success).min().max(page.fastest.map(|time| time / 2));
            let longest_wait = self.in_flight.iter().map(|(_, (due, _))| page.end - *due).max().unwrap_or_default();
            // In a stall, even the newest requests count as stuck, since they wait behind those that are.
            let is_stalled = page.has_fallen_behind() && longest_wait > overdue_after(usual, least);
            let slowest = so_far.iter().rev().find_map(|page| Some(page.successes?.1));
            let (span, limit) =
                (page.start..page.end, if is_stalled { Duration::ZERO } else { overdue_after(slowest, least) });
            let own = self.in_flight.iter_mut().filter(|(_, (due, _))| span.contains(due));
            for (_, (_, is_stuck)) in own.filter(|(_, (due, _))| span.end - *due > limit) {
                *is_stuck = true;
                self.pages[self.ended_pages].stuck += 1;
            }
            self.ended_pages += 1;
        }
    }

    /// Returns a ticket for [`Ledger::note_ended`].
    pub(super) fn note_sent(&mut self, due: Instant) -> usize {
        if let Some(page) = self.page_at(due) {
            page.sent += 1;
            page.slice_at(due).into_iter().for_each(|slice| slice.sent = slice.sent.saturating_add(1));
        }
        self.in_flight.insert((due, false))
    }

    pub(super) fn note_unsent(&mut self) {
        self.unsent += 1;
    }

    pub(super) fn note_all_sent(&mut self) {
        self.has_sent_all = true;
    }

    pub(super) fn note_ended(&mut self, ticket: usize, lag: Duration, now: Instant, result: Result) {
        self.end_pages(now);
        let ((due, was_stuck), is_ok) = (self.in_flight.remove(ticket), result == Result::Ok);
        let in_its_phase = if was_stuck { Result::TimedOut } else { result };
        self.slowest_success = self.slowest_success.max((in_its_phase == Result::Ok).then(|| now - due));
        self.recent.count(result, now - due);
        if let Some(page) = self.page_at(due) {
            page.tally.count(in_its_phase, now - due);
            page.late += u64::from(lag > LATE);
            if is_ok && now < page.end {
                let (_, slowest) = page.successes.get_or_insert((now, Duration::ZERO));
                *slowest = (now - due).max(*slowest);
                page.fastest = page.fastest.into_iter().chain([now - due]).min();
            }
            if let Some(Slice { settled, ok, .. }) = page.slice_at(due) {
                (*settled, *ok) = (settled.saturating_add(1), ok.saturating_add((in_its_phase == Result::Ok).into()));
            }
        }
        if let Some(page) = self.page_at(now) {
            page.slice_at(now).into_iter().for_each(|slice| slice.ended = slice.ended.saturating_add(1));
            (page.ended, page.ended_ok) = (page.ended + 1, page.ended_ok + u64::from(is_ok));
        }
    }

    /// Says why the generator could not keep up, if it could not. `now` is the end of the run.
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
            ("stuck", Some(sum(|page| page.stuck))),
            ("throughput", per_second(sum(|page| page.ended))),
            ("goodput", per_second(sum(|page| page.ended_ok))),
            ("recovered_in", pages.last().and_then(|page| self.recovery(page))),
        ];
        let known = counts.into_iter().chain(tally.quality()).filter_map(|(measure, value)| Some((measure, value?)));
        figures.extend(known.map(|(measure, value)| (Subject::Load.key(&self.name, measure), value)));
    }

    /// Milliseconds into the phase from which requests succeeded again for good. Infinite if they never did.
    fn recovery(&self, page: &Page) -> Option<f64> {
        let last_used = page.slices.iter().rposition(|slice| slice.settled > 0)?;
        let is_first = page.start == self.pages[0].start;
        let normal = self.pages[0].tally.success().filter(|share| !is_first && *share >= 0.5).unwrap_or(1.0);
        let is_bad = |slice: &Slice| f64::from(slice.ok) < f64::from(slice.settled) * normal * RECOVERED;
        let first_success = page.slices.iter().position(|slice| slice.ok > 0).unwrap_or(usize::MAX);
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

/// Without any success to go by, a slow service gets the benefit of the doubt for a while.
fn overdue_after(slowest_success: Option<Duration>, least: Duration) -> Duration {
    slowest_success.map_or(least * 2, |slowest| (slowest * OVERDUE).max(least))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experiment::target::Known;
    use crate::spec::Files;
    use crate::spec::yaml::{Node, parse_inline};

    /// Three phases of ten seconds at 100/s. `fate` gets a request's due time in ms, and gives its result and latency.
    fn figures(fate: impl Fn(u64) -> (Result, u64)) -> impl Fn(usize, &'static str) -> Option<f64> {
        let node = parse_inline("", "to: 'http://a/', rate: 100/s").unwrap();
        let load = Load::read(&Node::literal("", "l"), &node, &Known::default(), &mut Files::default()).unwrap();
        let start = Instant::now();
        let at = move |ms| start + Duration::from_millis(ms);
        let mut ledger = Ledger::new(&load, &[at(0), at(10_000), at(20_000), at(30_000)], |_| true);
        let mut events: Vec<_> =
            (0..30_000).step_by(10).flat_map(|due| [(due, false, due), (due + fate(due).1, true, due)]).collect();
        events.sort_unstable();
        let mut tickets = std::collections::HashMap::new();
        for (now, is_end, due) in events {
            match is_end {
                false => drop(tickets.insert(due, ledger.note_sent(at(due)))),
                true => ledger.note_ended(tickets[&due], Duration::ZERO, at(now), fate(due).0),
            }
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
    fn what_is_stuck_when_its_phase_ends_did_not_succeed_in_it() {
        // Everything succeeds in the end. `latency` is about the middle phase, and the others take 5 ms.
        let success = |latency: fn(u64) -> u64| {
            let figure = figures(|due| (Result::Ok, if (10_000..20_000).contains(&due) { latency(due) } else { 5 }));
            assert_eq!([figure(0, "success"), figure(2, "success")], [Some(1.0); 2]);
            assert_eq!([figure(1, "stuck"), figure(1, "timed_out")], [figure(1, "failed"); 2]);
            figure(1, "success").unwrap()
        };
        assert_eq!(success(|due| 20_001 - due), 0.0, "a hang");
        assert_eq!(success(|due| if due < 10_500 { 5 } else { 20_001 - due }), 0.05, "a pool that fills");
        assert!(
            (0.9..0.91).contains(&success(|due| if due % 100 == 0 { 20_001 - due } else { 5 })),
            "a hang of one in ten"
        );
        assert!(success(|due| ((due - 10_000) * 4).min(20_001 - due)) < 0.25, "a queue that grows");
        assert_eq!(success(|_| 2_000), 1.0, "slow, and moving");
        assert_eq!(success(|_| 8_000), 1.0, "a delay almost as long as its phase");
        assert_eq!(success(|due| if due % 500 == 0 { 900 } else { 80 }), 1.0, "a long tail");
    }

    #[test]
    fn other_phases_neither_excuse_a_hang_nor_take_the_blame_for_it() {
        let after = |latency: fn(u64) -> u64| {
            figures(move |due| (Result::Ok, if (10_000..20_000).contains(&due) { 20_001 - due } else { latency(due) }))
        };
        assert_eq!(after(|due| if due < 10_000 { 4_000.min(10_001 - due) } else { 5 })(1, "success"), Some(0.0));
        let caught = after(|due| if (9_900..10_000).contains(&due) { 20_001 - due } else { 100 });
        assert_eq!([caught(0, "success"), caught(1, "stuck")], [Some(1.0), Some(1_000.0)]);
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
