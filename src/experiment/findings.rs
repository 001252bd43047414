//! A variant's findings: those of its hops, and what the loads and the stand-ins add to them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::load::Load;
use super::scenario::Scenario;
use super::service;
use crate::analysis::finding::Finding;
use crate::analysis::{Hop, Known, PhaseFigures, Subject, Unit, millis, of_hops, show};

/// Fewer requests than this prove nothing.
const ENOUGH: f64 = 10.0;
/// A load is hurt if it keeps less than this share of its successes.
const HURT: f64 = 0.9;
/// A load is also hurt if its median grows by this factor, and by at least this many milliseconds.
const SLOWED: (f64, f64) = (5.0, 100.0);
const AMPLIFIED: f64 = 1.3;
/// Hops are compared between phases only if the loads' rates changed alike, to within this factor.
const SAME_MIX: f64 = 1.15;

/// What was noted while the variant ran.
#[derive(Default)]
pub struct Observed {
    /// The hops as they were at the end of the trial.
    pub hops: Vec<Hop>,
    /// When each stand-in's pool became full and stayed so, counted from the start of the trial.
    pub saturated: BTreeMap<String, Duration>,
}

/// The trial: from the first to the last phase with a fault that not every phase has. Without any, all phases.
pub fn trial(scenario: &Scenario) -> Range<usize> {
    let phases = &scenario.phases;
    let is_standing = |fault: &String| phases.iter().all(|phase| phase.faults.contains(fault));
    let mut faulted = (0..phases.len()).filter(|at| !phases[*at].faults.iter().all(is_standing));
    faulted.next().map_or(0..phases.len(), |first| first..faulted.next_back().unwrap_or(first) + 1)
}

/// `phases` are those that ran.
pub fn of_variant(
    scenario: &Scenario,
    phases: &[PhaseFigures],
    Observed { mut hops, saturated }: Observed,
) -> Vec<Finding> {
    let Range { start, end } = trial(scenario);
    let Some(during) = phases.get(start..end.min(phases.len())).filter(|during| !during.is_empty()) else {
        return Vec::new();
    };
    for hop in &mut hops {
        hop.callees = service::callees(&scenario.services, &hop.name);
        hop.counts_waste = scenario.names(Subject::Service).any(|name| name == hop.name);
    }
    let run = Run { scenario, before: &phases[..start], during, after: &phases[start + during.len()..], hops: &hops };
    let hurt: Vec<_> = scenario.loads.iter().filter_map(|load| Some((&**load, run.harm_to(load)?))).collect();
    if hurt.is_empty() && !hops.iter().any(Hop::is_affected) {
        return Vec::new();
    }
    let known = Known { load: !scenario.loads.is_empty(), pools: !saturated.is_empty() };
    let mut found: Vec<_> = run.saturation(saturated).into_iter().collect();
    found.extend(hurt.iter().filter_map(|(load, harm)| run.healthy_route(load, harm)));
    let of_hops = of_hops(&hops, known);
    let (advice, facts): (Vec<_>, Vec<_>) = of_hops.into_iter().partition(|found| found.kind == "recommended_timer");
    found.extend(facts);
    found.extend(scenario.names(Subject::Proxy).filter_map(|name| run.amplification(name)));
    found.extend(scenario.names(Subject::Service).filter_map(|name| wasted_work(phases, name)));
    found.extend(hurt.iter().filter(|(_, harm)| harm.measure == "success").filter_map(|(load, _)| run.recovery(load)));
    found.extend(advice);
    found
}

struct Run<'a> {
    scenario: &'a Scenario,
    before: &'a [PhaseFigures],
    during: &'a [PhaseFigures],
    after: &'a [PhaseFigures],
    hops: &'a [Hop],
}

/// A measure of a load, before the trial and at its worst.
struct Harm {
    measure: &'static str,
    unit: Unit,
    before: f64,
    during: f64,
}

impl Run<'_> {
    fn saturation(&self, saturated: BTreeMap<String, Duration>) -> Option<Finding> {
        let mut full: Vec<_> = saturated.iter().map(|(name, at)| (*at, name)).collect();
        full.sort();
        let workers = |name: &str| self.scenario.services.iter().find(|it| it.name == name).map_or(0, |it| it.workers);
        let story = full.iter().map(|(at, name)| format!("all {} of `{name}` after {}", workers(name), show(*at)));
        let story: Vec<_> = story.collect();
        let text = format!("From the start of {}, workers ran out: {}.", self.during[0].name, story.join(", then "));
        let times: Vec<_> = full.iter().map(|(at, name)| (format!("{name}_ms"), millis(*at))).collect();
        Some(Finding::new("saturation", full.first()?.1, text, &times))
    }

    fn harm_to(&self, load: &Load) -> Option<Harm> {
        let figure = |phase: &PhaseFigures, measure| {
            let figure = |measure| phase.figure(Subject::Load, &load.name, measure);
            figure(measure).filter(|_| figure("sent") >= Some(ENOUGH))
        };
        let harm = |measure, unit, worst: fn(f64, f64) -> f64| {
            let during = self.during.iter().filter_map(|phase| figure(phase, measure)).reduce(worst)?;
            Some(Harm { measure, unit, before: figure(self.before.last()?, measure)?, during })
        };
        let is_slowed = |harm: &Harm| harm.during > (harm.before * SLOWED.0).max(harm.before + SLOWED.1);
        let failing = harm("success", Unit::Share, f64::min).filter(|harm| harm.during < harm.before * HURT);
        failing.or_else(|| harm("p50", Unit::Milliseconds, f64::max).filter(is_slowed))
    }

    fn healthy_route(&self, load: &Load, Harm { measure, unit, before, during }: &Harm) -> Option<Finding> {
        let (name, mut path) = (&load.name, BTreeSet::new());
        let is_known = service::trace_calls(&self.scenario.services, &load.target, &mut path);
        // A URL may lead straight to a proxy or a sidecar that has a fault.
        let may_be_direct = path.is_empty() && (!self.scenario.remotes.is_empty() || self.is_aimed_at_a_proxy(load));
        if may_be_direct || self.hops.iter().any(|hop| hop.is_faulted() && path.contains(&hop.name)) {
            return None;
        }
        let subject = match is_known {
            true => format!("`{name}` needs nothing that had a fault"),
            false => {
                let harmed = if *measure == "success" { HURT - during / before } else { 0.5 };
                let exposed = self.most_exposed(load).filter(|exposed| *exposed < harmed)?;
                format!("At most {} of `{name}` needs what had a fault", Unit::Share.show(Some(exposed)))
            }
        };
        let [from, to] = [before, during].map(|value| unit.show(Some(*value)));
        let text = format!("{subject}, yet its {measure} went from {from} to {to}.");
        let evidence = [(format!("{measure}_before"), *before), (format!("{measure}_during"), *during)];
        Some(Finding::new("healthy_route_hurt", name, text, &evidence))
    }

    /// An upper bound on the share of a load that needs the faulted hops: it assumes that all their calls were its own.
    fn most_exposed(&self, load: &Load) -> Option<f64> {
        let is_sound = |name: &&str| self.hops.iter().any(|hop| hop.name == *name && !hop.is_faulted());
        let faulted = self.scenario.names(Subject::Proxy).filter(|name| !is_sound(name));
        let calls = faulted.map(|name| sum(self.before, Subject::Proxy, name, "requests")).reduce(|a, b| a + b)?;
        Some(calls / sum(self.before, Subject::Load, &load.name, "sent"))
    }

    fn is_aimed_at_a_proxy(&self, load: &Load) -> bool {
        let port = load.target.endpoint(&Default::default()).port;
        self.scenario.ports.contains(&port)
    }

    /// Retries that callers make by themselves, which show as more calls for the same load.
    fn amplification(&self, proxy: &str) -> Option<Finding> {
        let growth = |subject, name, measure| {
            let [before, during] = [self.before, self.during].map(|phases| sum(phases, subject, name, measure));
            (before.min(during) >= ENOUGH).then(|| during / before)
        };
        let loads = self.scenario.names(Subject::Load).map(|name| growth(Subject::Load, name, "sent"));
        let loads = loads.collect::<Option<Vec<_>>>()?;
        let (least, most) = (loads.iter().copied().reduce(f64::min)?, loads.iter().copied().reduce(f64::max)?);
        let (factor, calls) =
            (growth(Subject::Proxy, proxy, "requests")? / most, sum(self.during, Subject::Proxy, proxy, "requests"));
        let text = format!(
            "For the same load, `{proxy}` got {factor:.1} times as many calls as before the fault ({calls}): the mark \
             of retries on the way to it."
        );
        (most <= least * SAME_MIX && factor >= AMPLIFIED)
            .then(|| Finding::new("more_calls", proxy, text, &[("factor", factor), ("calls", calls)]))
    }

    fn recovery(&self, load: &Load) -> Option<Finding> {
        let (name, ended) = (&load.name, self.after.first()?.start);
        let recovered_in = |phase: &PhaseFigures| phase.figure(Subject::Load, name, "recovered_in");
        let measured = || self.after.iter().filter_map(|phase| Some((phase, recovered_in(phase)?)));
        let (last, _) = measured().next_back()?;
        let took = measured().rfind(|(_, ms)| *ms > 0.0).map_or(0.0, |(phase, ms)| {
            let is_over_by_its_end = ms.is_infinite() && phase.start < last.start;
            if is_over_by_its_end { (phase.end - ended) * 1e3 } else { (phase.start - ended) * 1e3 + ms }
        });
        let (text, evidence) = match took {
            0.0 => (format!("`{name}` succeeded again as soon as the fault was lifted."), ("recovered_in_ms", took)),
            f64::INFINITY => {
                let watched = (last.end - ended) * 1e3;
                let time = Unit::Milliseconds.show(Some(watched));
                (format!("`{name}` had not recovered {time} after the fault was lifted."), ("watched_ms", watched))
            }
            _ => {
                let time = Unit::Milliseconds.show(Some(took));
                (format!("`{name}` succeeded again {time} after the fault was lifted."), ("recovered_in_ms", took))
            }
        };
        Some(Finding::new("recovery", name, text, &[evidence]))
    }
}

fn wasted_work(phases: &[PhaseFigures], name: &str) -> Option<Finding> {
    let [wasted, all] = ["wasted", "messages"].map(|measure| sum(phases, Subject::Service, name, measure));
    let text = format!("`{name}` finished {wasted} of its {all} requests for callers who had left.");
    (wasted >= ENOUGH).then(|| Finding::new("wasted_work", name, text, &[("calls", wasted), ("of", all)]))
}

fn sum(phases: &[PhaseFigures], subject: Subject, name: &str, measure: &'static str) -> f64 {
    phases.iter().filter_map(|phase| phase.figure(subject, name, measure)).sum()
}
