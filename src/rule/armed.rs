//! A rule in force, and its draw.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::timetable::{Timetable, Window};
use crate::fault::{Firing, RuleState};
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::pool::Pool;
use crate::spec::{Fault, PoolSize, Rule, Step, Traffic, stable_hash};

/// A rule with its clock and counters, which all workers share.
pub struct Armed {
    pub rule: Rule,
    pub state: Arc<RuleState>,
    /// A hash of the seed, the proxy and the rule's name. The nth match draws from `key + n`.
    pub(super) key: u64,
    matched: AtomicU64,
    pub(super) timetable: Timetable,
    /// For the first of Envoy's three rules: the `max_active` that all of them share.
    pub(super) shared_limit: Option<Arc<Pool>>,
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

    pub(super) fn window(&self, now: Instant) -> Option<Window> {
        self.timetable.window(now)
    }

    /// The window, if the rule is on for a connection of this age.
    pub(super) fn window_for(&self, traffic: &Traffic, now: Instant) -> Option<Window> {
        self.window(now).filter(|window| self.rule.matcher.tenure.holds(traffic.opened, window.opened, now))
    }

    /// Counts a match and decides it. `asked` is the step and the chance that a request's headers chose.
    pub(super) fn draw(
        &self,
        order: usize,
        window: Window,
        now: Instant,
        asked: Option<(Step, f64)>,
    ) -> Option<Firing> {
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

pub(super) fn key(rule: &Rule, proxy: &str, seed: u64) -> u64 {
    stable_hash(&[&seed.to_string(), proxy, &rule.name])
}
