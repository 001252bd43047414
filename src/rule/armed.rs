//! Rules in force, and the draw.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::index::Index;
use super::timetable::{Timetable, Window};
use crate::fault::{FaultChain, Firing, RuleState};
use crate::grpc::is_grpc;
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::pool::Pool;
use crate::spec::Protocol;
use crate::spec::yaml::unknown;
use crate::spec::{Fault, Outage, PoolSize, Rule, Stage, Statuses, Step, Traffic, Verdict, stable_hash};

/// A rule with its clock and counters, which all workers share.
pub struct Armed {
    pub rule: Rule,
    pub state: Arc<RuleState>,
    /// A hash of the seed, the proxy and the rule's name. The nth match draws from `key + n`.
    key: u64,
    matched: AtomicU64,
    timetable: Timetable,
    /// For the first of Envoy's three rules: the `max_active` that all of them share.
    shared_limit: Option<Arc<Pool>>,
}

impl Armed {
    pub fn new(rule: Rule, proxy: &str, seed: u64, metrics: &Metrics) -> Armed {
        let meter = metrics.rule(proxy, &rule.name, rule.fault.kind);
        Armed {
            state: Arc::new(RuleState::new(rule.name.clone(), meter, rule.max_active, &rule.fault.step)),
            key: key(&rule, proxy, seed),
            shared_limit: rule
                .max_active
                .filter(|_| rule.is_on_request())
                .map(|workers| Pool::new(PoolSize { workers, queue: 0 })),
            matched: AtomicU64::new(0),
            timetable: rule.schedule.arm(Instant::now(), Timestamp::now()),
            rule,
        }
    }

    /// The same rule, with its time keys counting from the earlier moment `since`.
    pub fn backdated(self, since: Instant) -> Armed {
        Armed { timetable: self.rule.schedule.arm(since, Timestamp::now() - since.elapsed()), ..self }
    }

    /// The same rule, with its counts and its clock, armed again after it was lifted.
    pub fn revived(&self) -> Armed {
        Armed {
            rule: self.rule.clone(),
            state: Arc::new(self.state.successor(&self.rule.fault.step)),
            key: self.key,
            matched: self.matched.load(Relaxed).into(),
            timetable: self.timetable.clone(),
            shared_limit: self.shared_limit.clone(),
        }
    }

    pub fn matched(&self) -> u64 {
        // An outage has no matches of its own to count.
        self.matched.load(Relaxed).max(self.state.fired())
    }

    pub fn since(&self) -> Instant {
        self.timetable.armed
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.timetable.window(now).is_some()
    }

    /// Counts a match and decides it. `asked` is the step and the chance that a request's headers chose.
    fn draw(&self, order: usize, window: Window, now: Instant, asked: Option<(Step, f64)>) -> Option<Firing> {
        let Rule { chance, every, first, fault, .. } = &self.rule;
        let n = self.matched.fetch_add(1, Relaxed) + 1;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.key.wrapping_add(n));
        let mut chance = chance.unwrap_or(1.0).min(asked.as_ref().map_or(1.0, |(_, chance)| *chance));
        // A ramp makes a delay longer, and any other fault more frequent.
        if let Some(ramp) = window.ramp.filter(|_| !matches!(fault.step, Step::Delay(_))) {
            chance *= ramp.strength(now);
        }
        let fires = rng.random::<f64>() < chance
            && every.is_none_or(|every| n.is_multiple_of(every))
            && first.is_none_or(|first| n <= first);
        fires.then(|| {
            let fault = asked.map_or_else(|| fault.clone(), |(step, _)| Arc::new(Fault { step, ..**fault }));
            Firing::new(fault, self.state.clone(), order, rng, window.ramp, window.closes)
        })
    }
}

fn key(rule: &Rule, proxy: &str, seed: u64) -> u64 {
    stable_hash(&[&seed.to_string(), proxy, &rule.name])
}

/// The faults drawn for an HTTP exchange.
#[derive(Default)]
pub struct Plan {
    pub request: FaultChain,
    response: FaultChain,
    /// Rules that match only if the answer has a certain status.
    undecided: Vec<(Arc<Armed>, usize, Box<Statuses>)>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.request.is_clear() && self.response.is_clear() && self.undecided.is_empty()
    }
    pub fn response(&mut self, status: u16) -> FaultChain {
        for (armed, order, _) in self.undecided.drain(..).filter(|(.., statuses)| statuses.contains(status)) {
            let now = Instant::now();
            let firing = armed.timetable.window(now).and_then(|window| armed.draw(order, window, now, None));
            firing.into_iter().for_each(|firing| self.response.add(firing, false));
        }
        std::mem::take(&mut self.response)
    }
}

/// The rules already drawn for a TCP connection, each with the number of the window in which it was drawn.
pub type Drawn = Vec<(Arc<RuleState>, u64)>;

/// A proxy's rules, in order.
#[derive(Default)]
pub struct RuleSet {
    all: Vec<Arc<Armed>>,
    /// Indices into `all`, by when they draw.
    at_accept: Vec<usize>,
    per_connection: Vec<usize>,
    per_turn: Vec<usize>,
    outages: Vec<usize>,
    /// Covers the rules that draw for each HTTP request.
    index: Index,
    envoy_limit: Option<Arc<Pool>>,
}

impl RuleSet {
    pub fn new(all: Vec<Arc<Armed>>) -> RuleSet {
        let (mut set, mut per_request) = (RuleSet::default(), Vec::new());
        for (index, Armed { rule, .. }) in all.iter().map(|armed| &**armed).enumerate() {
            match (&rule.fault.step, rule.fault.point.stage) {
                (Step::Outage(_), _) => set.outages.push(index),
                (_, Stage::Accept) => set.at_accept.push(index),
                (step, _) => {
                    let is_per_turn = rule.per_turn || matches!(step, Step::Starve { .. });
                    let on_tcp = if is_per_turn { &mut set.per_turn } else { &mut set.per_connection };
                    on_tcp.extend(rule.protocols.contains(Protocol::Tcp).then_some(index));
                    per_request.extend(rule.protocols.contains(Protocol::Http).then_some((index, &rule.matcher)));
                }
            }
        }
        set.index = Index::new(per_request.into_iter());
        set.envoy_limit = all.iter().find_map(|armed| armed.shared_limit.clone());
        RuleSet { all, ..set }
    }

    /// Arms `rules`. A rule that is unchanged from `previous` keeps its counters and its clock.
    pub fn arm(
        rules: Vec<Rule>,
        previous: &[Arc<Armed>],
        proxy: &str,
        seed: u64,
        metrics: &Metrics,
    ) -> Vec<Arc<Armed>> {
        let previous: HashMap<_, _> = previous.iter().map(|armed| (armed.key, armed)).collect();
        let arm = |rule: Rule| match previous.get(&key(&rule, proxy, seed)) {
            Some(&armed) if armed.rule == rule => armed.clone(),
            _ => Arc::new(Armed::new(rule, proxy, seed, metrics)),
        };
        rules.into_iter().map(arm).collect()
    }

    pub fn all(&self) -> &[Arc<Armed>] {
        &self.all
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Armed>, String> {
        let names = self.all.iter().map(|armed| &*armed.rule.name);
        self.all.iter().find(|armed| &*armed.rule.name == name).ok_or_else(|| unknown("rule", name, names))
    }

    pub fn acts_at_accept(&self, traffic: &Traffic, now: Instant) -> bool {
        self.at_accept
            .iter()
            .map(|&at| &self.all[at])
            .any(|armed| armed.is_open(now) && armed.rule.matcher.matches(traffic))
    }

    pub fn for_accept(&self, traffic: &Traffic, now: Instant) -> FaultChain {
        let mut chain = FaultChain::default();
        self.draw_each(&self.at_accept, traffic, now, |_, _| true).for_each(|firing| chain.add(firing, false));
        chain
    }

    /// Response faults draw here too, so that a rule's nth match does not depend on what other rules do.
    pub fn for_request(&self, traffic: &Traffic, now: Instant) -> Plan {
        let mut plan = Plan::default();
        let Some(request) = traffic.request else { return plan };
        // As in Envoy, a request takes one place however many of the three faults it asks for.
        let envoy_place = LazyCell::new(|| self.envoy_limit.as_ref().map(|limit| limit.admit().map(Rc::new)));
        for &order in &*self.index.candidates(traffic) {
            let armed = &self.all[order];
            let verdict = armed.rule.matcher.judge(traffic);
            if matches!(verdict, Verdict::No) || (armed.rule.fault.needs_grpc() && !is_grpc(&request.headers)) {
                continue;
            }
            let Some(window) = armed.timetable.window(now) else { continue };
            let firing = match (verdict, armed.rule.from_headers) {
                (Verdict::IfStatus(statuses), _) => {
                    plan.undecided.push((armed.clone(), order, statuses));
                    continue;
                }
                (_, Some(fault)) => {
                    let asked = fault.requested(&request.headers);
                    let mut firing = asked.and_then(|asked| armed.draw(order, window, now, Some(asked)));
                    if let Some((drawn, place)) = firing.as_mut().and_then(|drawn| Some((drawn, envoy_place.clone()?)))
                    {
                        drawn.place = place;
                        firing.take_if(|drawn| drawn.place.is_none());
                    }
                    firing
                }
                (_, None) => armed.draw(order, window, now, None),
            };
            let chain =
                if armed.rule.fault.point.stage == Stage::Request { &mut plan.request } else { &mut plan.response };
            firing.into_iter().for_each(|firing| chain.add(firing, false));
        }
        plan
    }

    /// Draws the rules that have been armed since this connection last asked.
    pub fn for_connection(&self, traffic: &Traffic, now: Instant, drawn: &mut Drawn) -> Vec<Firing> {
        let before: HashMap<_, _> = drawn.iter().map(|(state, window)| (Arc::as_ptr(state), *window)).collect();
        let _kept_alive_while_compared = std::mem::take(drawn);
        let is_new = |armed: &Armed, window: Window| {
            drawn.push((armed.state.clone(), window.number));
            before.get(&Arc::as_ptr(&armed.state)) != Some(&window.number)
        };
        self.draw_each(&self.per_connection, traffic, now, is_new).collect()
    }

    /// When [`RuleSet::for_connection`] may next have something new.
    pub fn next_change_for_connections(&self, now: Instant) -> Option<Instant> {
        self.next_change(&self.per_connection, now)
    }

    pub fn for_turn(&self, traffic: &Traffic, now: Instant) -> Vec<Firing> {
        self.draw_each(&self.per_turn, traffic, now, |_, _| true).collect()
    }

    /// The first outage that is armed now, and when that may next change.
    pub fn outage(&self, now: Instant) -> (Option<(Outage, &Arc<RuleState>)>, Option<Instant>) {
        let mut open = self.outages.iter().map(|&index| &self.all[index]).filter(|armed| armed.is_open(now));
        let current = open.find_map(|armed| match armed.rule.fault.step {
            Step::Outage(outage) => Some((outage, &armed.state)),
            _ => None,
        });
        (current, self.next_change(&self.outages, now))
    }

    fn next_change(&self, group: &[usize], now: Instant) -> Option<Instant> {
        group.iter().filter_map(|&index| self.all[index].timetable.next_change(now)).min()
    }

    fn draw_each(
        &self,
        group: &[usize],
        traffic: &Traffic,
        now: Instant,
        mut wanted: impl FnMut(&Armed, Window) -> bool,
    ) -> impl Iterator<Item = Firing> {
        group.iter().filter_map(move |&order| {
            let armed = Some(&self.all[order]).filter(|armed| armed.rule.matcher.matches(traffic))?;
            let window = armed.timetable.window(now).filter(|window| wanted(armed, *window))?;
            armed.draw(order, window, now, None)
        })
    }
}
