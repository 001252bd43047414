//! Reads every part of a running variant a few times a second, and keeps the figures of each phase.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::findings::Observed;
use super::load::{Ledger, Tally};
use super::meters::Meters;
use super::remote::News;
use super::scenario::Scenario;
use super::service::Running;
use super::target::Place;
use super::timeline::{TICK, Timeline};
use super::watch::Samples;
use crate::admin::hops_of;
use crate::analysis::{Figures, Key, Subject};
use crate::control::Engine;
use crate::fault::RuleState;
use crate::net::Instant;

/// A longer run gets wider steps in its charts, not more of them.
const MAX_POINTS: u32 = 500;
/// `abort_if` judges rates, shares and latency over this much of the recent past, and only from enough requests.
const RECENT: Duration = Duration::from_secs(2);
/// A pool that is full for less time than this is busy, not saturated.
const SATURATED_AFTER: Duration = Duration::from_millis(400);
const MIN_RECENT_REQUESTS: u64 = 5;

/// The proxy, name and phase of each rule that has fired.
pub type Fired = BTreeSet<(String, String, usize)>;

/// The running parts of a variant, in the order of its scenario.
pub struct Sources<'a> {
    pub engine: &'a Engine,
    pub meters: &'a Meters,
    pub scenario: &'a Scenario,
    pub ledgers: Vec<Arc<Mutex<Ledger>>>,
    pub services: Vec<Arc<Running>>,
    pub watches: Vec<Rc<RefCell<Samples>>>,
    pub remotes: Vec<Rc<RefCell<News>>>,
}

pub struct Sampler<'a> {
    pub sources: Sources<'a>,
    start: Instant,
    last_tick: Instant,
    /// The figures of each phase, then of the wait after the last phase, then of the whole run.
    figures: Vec<Figures>,
    /// What each counter read at the last tick, by its key and its proxy.
    counted: BTreeMap<(Key, String), u64>,
    /// Each rule's proxy, state, last `fired` count and latest phase. A rule that is armed again gets a new entry.
    rules: HashMap<*const RuleState, (String, Arc<RuleState>, u64, usize)>,
    pub fired: Fired,
    /// For each tick: when it began, its phase, and what ended during it for each load.
    recent: VecDeque<(Instant, usize, Vec<Tally>)>,
    point: Point,
    pub timeline: Timeline,
    /// Set while the phases that the findings are about are running.
    trial_began: Option<Instant>,
    pub observed: Observed,
}

/// The part of the timeline that is being gathered.
struct Point {
    since: Instant,
    loads: Vec<Tally>,
    /// The highest of each level, with its place in the charts.
    levels: BTreeMap<Key, (usize, Option<f64>)>,
    good_by_proxy: BTreeMap<String, u64>,
}

impl<'a> Sampler<'a> {
    pub fn new(sources: Sources<'a>, start: Instant) -> Self {
        let figures = || vec![Figures::new(); sources.scenario.phases.len() + 2];
        let point = || Point::new(start, sources.ledgers.len());
        let (counted, rules, recent) = Default::default();
        let mut sampler = Sampler {
            figures: figures(),
            point: point(),
            start,
            last_tick: start,
            counted,
            rules,
            fired: BTreeSet::new(),
            recent,
            timeline: Timeline::default(),
            trial_began: None,
            observed: Observed::default(),
            sources,
        };
        // The proxies' counters run on from earlier variants and from start-up, so this reading only sets their zero.
        sampler.read_proxies(0);
        sampler.sources.engine.metrics.forget_evidence();
        sampler.figures.iter_mut().for_each(Figures::clear);
        sampler.point.good_by_proxy.clear();
        sampler
    }

    /// Adds what has happened since the last tick to `phase`.
    pub fn tick(&mut self, phase: usize) {
        let now = Instant::now();
        self.read_loads(phase, now);
        self.read_services(phase);
        self.read_proxies(phase);
        self.read_rules_and_guards(phase);
        self.read_spools(phase);
        self.read_watches(phase);
        self.read_remotes();
        self.last_tick = now;

        let length = self.sources.scenario.duration();
        // Ticks jitter, and a phase may end between two, so a point is due a little before its full width.
        if now - self.point.since >= (length / MAX_POINTS).max(TICK).mul_f64(0.8)
            && self.point.since + TICK / 2 < self.start + length
        {
            self.add_point(now);
        }
    }

    pub fn begin_trial(&mut self, at: Instant) {
        self.sources.engine.metrics.forget_failures();
        self.trial_began = Some(at);
    }

    /// Call this while the trial's faults are still in force.
    pub fn end_trial(&mut self) {
        if self.trial_began.take().is_some() {
            let mut hops = hops_of(self.sources.engine);
            hops.sort_by_cached_key(|hop| {
                self.sources.scenario.names(Subject::Proxy).position(|name| name == hop.name)
            });
            hops.iter_mut().for_each(|hop| hop.has_fault = self.fired.iter().any(|(proxy, ..)| *proxy == hop.name));
            self.observed.hops = hops;
        }
    }

    /// The figures of a phase or of the whole run, as far as it had got at `now`.
    pub fn figures(&self, phase: Option<usize>, now: Instant) -> Figures {
        let mut figures = self.figures[phase.unwrap_or(self.figures.len() - 1)].clone();
        self.sources.ledgers.iter().for_each(|ledger| ledger.lock().add_figures(phase, now, &mut figures));
        for proxy in self.sources.scenario.names(Subject::Proxy) {
            let figure = |measure| figures.get(&Subject::Proxy.key(proxy, measure)).copied().unwrap_or(0.0);
            let phases = phase.map_or(0..self.sources.scenario.phases.len(), |phase| phase..phase + 1);
            let stuck_in = |phase: usize| self.figures[phase].get(&Subject::Proxy.key(proxy, "stuck")).copied();
            // What was stuck when a phase ended has not succeeded, whatever became of it later.
            let (all, stuck) = (
                figure("requests") + figure("stuck"),
                phases.clone().filter_map(stuck_in).fold(figure("stuck"), f64::max),
            );
            let ok = figure("ok").min((all - stuck).max(0.0));
            figures.insert(Subject::Proxy.key(proxy, "stuck"), stuck);
            // An outage turns calls away unseen, so the share among the others would flatter it.
            if all > 0.0
                && !self.sources.scenario.phases[phases].iter().any(|phase| phase.outages.iter().any(|at| at == proxy))
            {
                figures.insert(Subject::Proxy.key(proxy, "success"), ok / all);
            }
        }
        if phase.is_none() && now >= self.start + self.sources.scenario.duration() {
            figures.retain(|key, _| key.subject != Subject::Watch || !self.has_gap(key));
        }
        figures
    }

    /// Whether a watched service was silent for a whole phase, so that its other samples say nothing of the run.
    fn has_gap(&self, key: &Key) -> bool {
        let mut phases = self.sources.scenario.phases.iter().zip(&self.figures);
        phases.any(|(phase, figures)| phase.length >= TICK * 4 && !figures.contains_key(key))
    }

    /// Like [`Sampler::figures`], but a load's rates, share of successes and latency are those of the last seconds.
    pub fn figures_lately(&self, phase: Option<usize>) -> Figures {
        let mut figures = self.figures(phase, self.last_tick);
        let ticks = || self.recent.iter().filter(|(_, of, _)| phase.is_none_or(|phase| phase == *of));
        let span = ticks().next().map(|(since, ..)| self.last_tick - *since).filter(|span| *span >= RECENT - TICK);
        for (index, name) in self.sources.scenario.names(Subject::Load).enumerate() {
            let mut tally = Tally::default();
            ticks().for_each(|(.., loads)| tally.add(&loads[index]));
            let rates = [("goodput", tally.ok), ("throughput", tally.ok + tally.failed)];
            // Hung requests never end, so they would not show without this.
            self.sources.ledgers[index].lock().add_overdue(self.last_tick, &mut tally);
            let per_second = |count: u64| span.map(|span| count as f64 / span.as_secs_f64());
            let quality = tally
                .quality()
                .map(|(measure, value)| (measure, value.filter(|_| tally.ok + tally.failed >= MIN_RECENT_REQUESTS)));
            for (measure, value) in
                quality.into_iter().chain(rates.map(|(measure, count)| (measure, per_second(count))))
            {
                match value {
                    Some(value) => figures.insert(Subject::Load.key(name, measure), value),
                    None => figures.remove(&Subject::Load.key(name, measure)),
                };
            }
        }
        figures
    }

    fn read_loads(&mut self, phase: usize, now: Instant) {
        let mut tick = Vec::new();
        for (ledger, load) in self.sources.ledgers.iter().zip(&self.sources.scenario.loads) {
            let mut ledger = ledger.lock();
            self.sources.meters.in_flight.with_label_values(&[&load.name]).set(ledger.in_flight() as i64);
            tick.push(ledger.take_recent());
        }
        self.point.loads.iter_mut().zip(&tick).for_each(|(sum, tally)| sum.add(tally));
        self.recent.push_back((self.last_tick, phase, tick));
        while self.recent.pop_front_if(|(since, ..)| now - *since > RECENT + TICK / 2).is_some() {}
    }

    fn read_services(&mut self, phase: usize) {
        for (service, running) in self.sources.scenario.services.iter().zip(self.sources.services.clone()) {
            let (key, meters) = (|measure| Subject::Service.key(&service.name, measure), self.sources.meters);
            let [(busy, queue), (busy_peak, queue_peak)] = running.pool.take_usage();
            for (gauge, value) in [(&meters.workers, service.workers), (&meters.busy, busy), (&meters.queue, queue)] {
                gauge.with_label_values(&[&service.name]).set(value as i64);
            }
            for (level, measure, peak) in [("busy", "busy_peak", busy_peak), ("queue", "queue_peak", queue_peak)] {
                self.fold(phase, key(measure), peak as f64, f64::max);
                self.point.raise(key(level), Some(peak as f64));
            }
            self.count(phase, key("messages"), "", running.messages.load(Relaxed));
            self.count(phase, key("wasted"), "", running.wasted.load(Relaxed));
            let full_since =
                running.full_since.lock().filter(|since| busy == service.workers && since.elapsed() > SATURATED_AFTER);
            if let Some((since, began)) = full_since.zip(self.trial_began) {
                self.observed.saturated.entry(service.name.clone()).or_insert(since - began);
            }
            self.count(phase, key("rejected"), "", running.rejected.load(Relaxed));
        }
    }

    fn read_proxies(&mut self, phase: usize) {
        let (engine, scenario) = (self.sources.engine, self.sources.scenario);
        for proxy in scenario.names(Subject::Proxy).filter_map(|name| engine.proxy(name).ok()) {
            let (key, totals) =
                (|measure| Subject::Proxy.key(&proxy.name, measure), engine.metrics.totals(&proxy.name));
            self.count(phase, key("requests"), "", totals.by_outcome.values().sum());
            let good = self.count(phase, key("ok"), "", totals.good);
            *self.point.good_by_proxy.entry(proxy.name.clone()).or_default() += good;
            self.fold(phase, key("stuck"), totals.overdue as f64, |_, newer| newer);
            let peak = engine.metrics.take_peak(&proxy.name) as f64;
            self.fold(phase, key("in_flight_peak"), peak, f64::max);
            self.point.raise(key("in_flight"), Some(peak));
            // A load that gives up is the victim of the timers under test, not one of them.
            let faces_load = scenario
                .loads
                .iter()
                .any(|load| matches!(&load.target.place, Place::Proxy(name) if *name == proxy.name));
            let abandoned = if faces_load { 0 } else { proxy.meter.abandoned_slow.load(Relaxed) };
            self.count(phase, key("wrongly_aborted"), "", proxy.meter.timed_out_slow.load(Relaxed) + abandoned);
        }
    }

    /// Call this just after a change too, so that a guard's count starts before it can act.
    pub fn read_rules_and_guards(&mut self, phase: usize) {
        let scenario = self.sources.scenario;
        let nothing = scenario.names(Subject::Rule).map(|name| Subject::Rule.key(name, "fired"));
        nothing
            .chain(scenario.names(Subject::Guard).map(|name| Subject::Guard.key(name, "actions")))
            .for_each(|key| self.fold(phase, key, 0.0, f64::max));
        for proxy in self.sources.engine.proxies().iter() {
            let snapshot = proxy.snapshot();
            for armed in snapshot.rules.all() {
                let new = || (proxy.name.clone(), armed.state.clone(), 0, 0);
                self.rules.entry(Arc::as_ptr(&armed.state)).or_insert_with(new).3 =
                    phase.min(scenario.phases.len() - 1);
            }
            for guard in snapshot.guards.iter() {
                let (key, total) = (Subject::Guard.key(&guard.spec.name, "actions"), guard.meter.total());
                self.counted.entry((key.clone(), proxy.name.clone())).or_insert(total);
                self.count(phase, key, &proxy.name, total);
            }
        }
        let news = |(proxy, state, seen, latest_phase): &mut (String, Arc<RuleState>, u64, usize)| {
            let before = std::mem::replace(seen, state.fired());
            self.fired.extend((*seen > before).then(|| (proxy.clone(), state.name.to_string(), *latest_phase)));
            (Subject::Rule.key(&state.name, "fired"), (*seen - before) as f64)
        };
        for (key, fired) in self.rules.values_mut().map(news).collect::<Vec<_>>() {
            self.fold(phase, key, fired, |sum, more| sum + more);
        }
    }

    fn read_spools(&mut self, phase: usize) {
        let mut by_name = BTreeMap::<_, [f64; 2]>::new();
        for spool in self.sources.engine.spools() {
            let levels = spool.levels();
            let [backlog, dead] = by_name.entry(spool.name).or_default();
            (*backlog, *dead) = (*backlog + levels.unfinished() as f64, *dead + levels.dead as f64);
        }
        for (name, [backlog, dead]) in by_name {
            let key = |measure| Subject::Guard.key(&name, measure);
            self.fold(phase, key("backlog"), backlog, |_, newer| newer);
            self.fold(phase, key("backlog_peak"), backlog, f64::max);
            self.fold(phase, key("dead"), dead, |_, newer| newer);
            self.point.raise(key("backlog"), Some(backlog));
        }
    }

    /// Sidecars report a moment late, so each says which phase it means.
    fn read_remotes(&mut self) {
        for (remote, news) in self.sources.scenario.remotes.iter().zip(self.sources.remotes.clone()) {
            let (mut news, mut levels) = (news.borrow_mut(), BTreeMap::<usize, (u64, u64)>::new());
            for (phase, key, count) in news.counts.drain(..) {
                *self.point.good_by_proxy.entry(remote.name.clone()).or_default() +=
                    if key.measure == "ok" { count } else { 0 };
                self.fired.extend(
                    (key.subject == Subject::Rule && count > 0).then(|| (remote.name.clone(), key.name.clone(), phase)),
                );
                self.fold(phase, key, count as f64, |sum, more| sum + more);
            }
            for (phase, peak, stuck) in news.levels.values() {
                let sums = levels.entry(*phase).or_default();
                *sums = (sums.0 + peak, sums.1 + stuck);
            }
            let key = |measure| Subject::Proxy.key(&remote.name, measure);
            self.point.raise(key("in_flight"), Some(levels.values().map(|(peak, _)| *peak as f64).sum()));
            for (phase, (peak, stuck)) in levels {
                self.fold(phase, key("in_flight_peak"), peak as f64, f64::max);
                self.fold(phase, key("stuck"), stuck as f64, |_, newer| newer);
            }
        }
    }

    fn read_watches(&mut self, phase: usize) {
        for (watch, samples) in self.sources.scenario.watches.iter().zip(self.sources.watches.clone()) {
            let key = |measure| Subject::Watch.key(&watch.name, measure);
            self.point.raise(key("value"), None);
            for value in samples.borrow_mut().values.drain(..) {
                self.fold(phase, key("min"), value, f64::min);
                self.fold(phase, key("max"), value, f64::max);
                self.fold(phase, key("last"), value, |_, newer| newer);
                self.point.raise(key("value"), Some(value));
            }
        }
    }

    /// Adds how much a counter has grown, and returns that.
    fn count(&mut self, phase: usize, key: Key, proxy: &str, total: u64) -> u64 {
        let grown = total.saturating_sub(self.counted.insert((key.clone(), proxy.to_owned()), total).unwrap_or(0));
        self.fold(phase, key, grown as f64, |sum, more| sum + more);
        grown
    }

    fn fold(&mut self, phase: usize, key: Key, value: f64, with: fn(f64, f64) -> f64) {
        for at in [phase, self.figures.len() - 1] {
            self.figures[at].entry(key.clone()).and_modify(|so_far| *so_far = with(*so_far, value)).or_insert(value);
        }
    }

    fn add_point(&mut self, now: Instant) {
        let point = std::mem::replace(&mut self.point, Point::new(now, self.sources.ledgers.len()));
        let per_second = |count: u64| Some(count as f64 / (now - point.since).as_secs_f64());
        let loads = self.sources.scenario.names(Subject::Load).zip(&point.loads).flat_map(|(name, tally)| {
            [
                (Subject::Load.key(name, "goodput"), per_second(tally.ok)),
                (Subject::Load.key(name, "p99"), tally.percentile(0.99)),
            ]
        });
        let proxies =
            point.good_by_proxy.iter().map(|(name, good)| (Subject::Proxy.key(name, "goodput"), per_second(*good)));
        // Drawn at its middle, so that it lies within the phase that it describes.
        let middle = ((point.since - self.start) + (now - self.start)).as_millis() as f64 / 2e3;
        let mut levels: Vec<_> = point.levels.into_iter().collect();
        levels.sort_by_key(|(_, (place, _))| *place);
        self.timeline.add(middle, loads.chain(levels.into_iter().map(|(key, (_, value))| (key, value))).chain(proxies));
    }
}

impl Point {
    fn new(since: Instant, loads: usize) -> Point {
        Point { since, loads: vec![Tally::default(); loads], levels: BTreeMap::new(), good_by_proxy: BTreeMap::new() }
    }

    fn raise(&mut self, key: Key, value: Option<f64>) {
        let place = self.levels.len();
        let (_, highest) = self.levels.entry(key).or_insert((place, None));
        *highest = highest.iter().copied().chain(value).reduce(f64::max);
    }
}
