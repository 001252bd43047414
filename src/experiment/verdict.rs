//! Judges what was measured, and says it in plain words. Nothing passes for lack of evidence.

use std::collections::BTreeSet;

use super::expect::Condition;
use super::plan::Plan;
use crate::report::{Check, Phase, Report, Status, Subject, Sweep, Unit, Variant};

/// A load is mentioned if it ever succeeded less often than this.
const WORTH_MENTIONING: f64 = 0.99;
/// Failing that, if its mean latency differed by this factor, and by at least this many milliseconds.
const SLOWER: (f64, f64) = (1.25, 10.0);
/// With more variants than this, a sentence names only the worst and the best.
const MAX_LISTED: usize = 4;

pub struct Results {
    pub seed: u64,
    started: jiff::Timestamp,
    pub variants: Vec<Variant>,
    /// For each variant, the proxy and name of the rules that fired.
    pub fired: Vec<BTreeSet<(String, String)>>,
    invalid: Vec<String>,
    pub notes: Vec<String>,
    /// The variant in which the run ended early, and why.
    pub cut: Option<(String, Cut)>,
}

pub enum Cut {
    Interrupted,
    Aborted(String),
    Broke(String),
}

impl<E: std::fmt::Display> From<E> for Cut {
    fn from(cause: E) -> Cut {
        Cut::Broke(cause.to_string())
    }
}

impl Results {
    pub fn new(seed: u64) -> Results {
        Results {
            seed,
            started: jiff::Timestamp::now(),
            variants: Vec::new(),
            fired: Vec::new(),
            invalid: Vec::new(),
            notes: Vec::new(),
            cut: None,
        }
    }

    pub fn invalid(&mut self, variant: &str, why: &str) {
        self.invalid.push(format!("In {variant}, {why}."));
    }
}

pub fn judge(plan: &Plan, results: Results) -> Report {
    let Results { seed, started, variants, fired, invalid: mut problems, notes, cut } = results;
    let complete =
        variants.iter().zip(&plan.variants).filter(|(ran, _)| cut.as_ref().is_none_or(|(name, _)| *name != ran.name));
    let checks: Vec<_> =
        complete.flat_map(|(ran, planned)| planned.expect.iter().map(|condition| check(condition, ran))).collect();
    let count = |status| checks.iter().filter(|check| check.status == status).count();
    if cut.is_none() {
        problems.extend(lack_of_evidence(plan, &variants, &fired));
    }
    let expectations: usize = plan.variants.iter().map(|planned| planned.expect.len()).sum();
    if checks.len() < expectations {
        problems.push(format!("{} of {expectations} expectations were not judged.", expectations - checks.len()));
    }

    let (status, conclusion) = match (&cut, count(Status::Failed), count(Status::Invalid)) {
        (Some((name, Cut::Aborted(why))), ..) => {
            (Status::Failed, format!("ABORTED in {name}, and every fault lifted: {why}."))
        }
        (Some((name, Cut::Interrupted)), ..) => {
            (Status::Invalid, format!("INTERRUPTED in {name}: this covers only what ran."))
        }
        (Some((name, Cut::Broke(why))), ..) => (Status::Invalid, format!("COULD NOT RUN {name}: {why}.")),
        _ if !problems.is_empty() => (Status::Invalid, "INVALID: this run proves nothing.".into()),
        (_, _, without @ 1..) => {
            (Status::Invalid, format!("INVALID: {without} of {} expectations had no samples.", checks.len()))
        }
        (_, failed @ 1.., _) => {
            (Status::Failed, format!("FAILED: {failed} of {} expectations did not hold.", checks.len()))
        }
        _ if checks.is_empty() => (Status::Passed, "DONE: the file has no expectations to judge.".into()),
        _ => (Status::Passed, format!("PASSED: {0} of {0} expectations held.", checks.len())),
    };
    let sweep = plan.swept.as_ref().and_then(|variable| sweep(variable, &variants));
    let story = sweep.as_ref().map_or_else(|| story(&variants), sweep_story);
    let verdict = story.into_iter().chain(notes).chain([conclusion]).collect();
    Report {
        name: plan.name.clone(),
        seed,
        started,
        variants,
        sweep,
        checks,
        status,
        problems,
        was_cut_short: cut.is_some(),
        verdict,
    }
}

fn check(condition: &Condition, ran: &Variant) -> Check {
    let figures = condition
        .phase
        .as_ref()
        .map_or(Some(&ran.whole_run), |(index, _)| ran.phases.get(*index).map(|phase| &phase.figures));
    let figure = |measure| figures?.get(&condition.key.subject.key(&condition.key.name, measure)).copied();
    // "No failures" says nothing where there was no traffic, unless the amount of traffic is itself what is expected.
    let traffic: &[&str] = match condition.key.subject {
        Subject::Load => &["sent", "throughput"],
        Subject::Proxy => &["requests", "in_flight_peak"],
        Subject::Service => &["messages", "busy_peak"],
        _ => &[condition.key.measure],
    };
    let is_idle =
        !traffic.contains(&condition.key.measure) && traffic.iter().all(|measure| figure(measure) == Some(0.0));
    let is_vacuous = is_idle && condition.holds(0.0);
    let value = figure(condition.key.measure).filter(|_| !is_vacuous);
    let status =
        value.map_or(Status::Invalid, |value| if condition.holds(value) { Status::Passed } else { Status::Failed });
    let measured = if value.is_some() { condition.unit.show(value) } else { "nothing".into() };
    Check { variant: ran.name.clone(), expected: condition.to_string(), measured, status }
}

fn lack_of_evidence(plan: &Plan, variants: &[Variant], fired: &[BTreeSet<(String, String)>]) -> Vec<String> {
    let is_seen = |ran: &Variant, subject: Subject, name: &str, measure| {
        ran.whole_run.get(&subject.key(name, measure)).is_some_and(|count| *count > 0.0)
    };
    let mut silent = Vec::new();
    for ((planned, ran), fired_here) in plan.variants.iter().zip(variants).zip(fired) {
        for rule @ (hop, name) in planned.scenario.rules.difference(fired_here) {
            // A variant may go round a hop altogether, or say that the rule is to stay silent.
            let is_bypassed =
                !is_seen(ran, Subject::Proxy, hop, "in_flight_peak") && fired.iter().any(|other| other.contains(rule));
            let is_meant = planned.expect.iter().any(|condition| {
                condition.key == Subject::Rule.key(name, "fired")
                    && condition.phase.is_none()
                    && condition.holds(0.0)
                    && !condition.holds(1.0)
            });
            silent.extend(
                (!is_bypassed && !is_meant)
                    .then(|| format!("In {}, the rule `{name}` never fired on {hop}.", ran.name)),
            );
        }
    }
    let has_traffic = |ran: &&Variant| {
        ran.subjects.iter().any(|(subject, name)| {
            ["sent", "in_flight_peak"].iter().any(|measure| is_seen(ran, *subject, name, measure))
        })
    };
    let idle = variants.iter().filter(|ran| !has_traffic(ran));
    let idle =
        idle.map(|ran| format!("In {}, there was no traffic: add a `load`, or a load driver after `--`.", ran.name));
    silent.into_iter().chain(idle).collect()
}

/// Who the figures are about: the built-in loads, or else the proxies.
fn callers(variants: &[Variant]) -> Subject {
    if variants.iter().any(|variant| variant.names(Subject::Load).next().is_some()) {
        Subject::Load
    } else {
        Subject::Proxy
    }
}

/// For each load that suffered: its worst phase, and how each variant fared then.
fn story(variants: &[Variant]) -> Vec<String> {
    let (subject, mut told) = (callers(variants), BTreeSet::new());
    let names = variants.iter().flat_map(|variant| variant.names(subject)).filter(|name| told.insert(*name));
    let sentences = names.flat_map(|name| {
        let [success, mean] = ["success", "mean"].map(|measure| ranked(variants, subject, name, measure));
        let failing = success.first().filter(|lowest| lowest.value < WORTH_MENTIONING).map(|worst| {
            let shares = compared(variants, &success, worst.phase, Unit::Share);
            format!("During {}, the share of `{name}` requests that succeeded was {shares}.", worst.phase)
        });
        let is_slower =
            |(best, worst): &(&Seen, &Seen)| worst.value > (best.value * SLOWER.0).max(best.value + SLOWER.1);
        let is_told_by_failures = success.first().is_some_and(|lowest| lowest.value < 0.9);
        let slow = mean.first().zip(mean.last()).filter(|pair| is_slower(pair) && !is_told_by_failures);
        let slow = slow.map(|(_, worst)| {
            let means = compared(variants, &mean, worst.phase, Unit::Milliseconds);
            format!("During {}, the mean latency of `{name}` was {means}.", worst.phase)
        });
        failing.into_iter().chain(slow)
    });
    sentences.collect()
}

struct Seen<'a> {
    value: f64,
    variant: usize,
    phase: &'a str,
}

/// A measure in every phase of every variant, lowest first.
fn ranked<'a>(variants: &'a [Variant], subject: Subject, name: &str, measure: &'static str) -> Vec<Seen<'a>> {
    let phases = variants.iter().enumerate().flat_map(|(at, ran)| ran.phases.iter().map(move |phase| (at, phase)));
    let mut seen: Vec<_> = phases
        .filter_map(|(variant, phase)| {
            Some(Seen { value: phase.figure(subject, name, measure)?, variant, phase: &phase.name })
        })
        .collect();
    seen.sort_by(|a, b| a.value.total_cmp(&b.value));
    seen
}

fn compared(variants: &[Variant], ranked: &[Seen], phase: &str, unit: Unit) -> String {
    let mut in_phase: Vec<_> = ranked.iter().filter(|seen| seen.phase == phase).collect();
    if in_phase.len() > MAX_LISTED {
        in_phase.drain(1..in_phase.len() - 1);
    }
    in_phase.sort_by_key(|seen| seen.variant);
    let with = |at: usize| if variants.len() > 1 { format!(" with {}", variants[at].name) } else { String::new() };
    in_phase.iter().map(|seen| unit.show(Some(seen.value)) + &with(seen.variant)).collect::<Vec<_>>().join(", ")
}

/// Taken in the longest phase that has a fault, or in the longest of all. Of equals, the later is the more settled.
fn sweep(variable: &str, variants: &[Variant]) -> Option<Sweep> {
    let weight = |phase: &Phase| (!phase.faults.is_empty(), ((phase.end - phase.start) * 1e3).round() as u64);
    let (index, about) = variants.first()?.phases.iter().enumerate().max_by_key(|(_, phase)| weight(phase))?;
    let (variable, phase) = (variable.to_owned(), about.name.clone());
    let mut sweep = Sweep {
        variable,
        phase,
        variants: Vec::new(),
        throughput: Vec::new(),
        goodput: Vec::new(),
        wrongly_aborted: Vec::new(),
    };
    for (variant, phase) in variants.iter().filter_map(|variant| Some((variant, variant.phases.get(index)?))) {
        let of_each = |subject, measure| {
            variant.names(subject).map(move |name| phase.figure(subject, name, measure).unwrap_or(0.0))
        };
        let (throughput, goodput) = match callers(variants) {
            Subject::Load => (of_each(Subject::Load, "throughput").sum(), of_each(Subject::Load, "goodput").sum()),
            _ => ["requests", "ok"]
                .map(|measure| of_each(Subject::Proxy, measure).fold(0.0, f64::max) / (phase.end - phase.start))
                .into(),
        };
        let shares = of_each(Subject::Proxy, "wrongly_aborted")
            .zip(of_each(Subject::Proxy, "requests"))
            .map(|(aborted, all)| aborted / all.max(aborted).max(1.0));
        sweep.variants.push(variant.name.clone());
        sweep.throughput.push(throughput);
        sweep.goodput.push(goodput);
        sweep.wrongly_aborted.push(shares.fold(0.0, f64::max));
    }
    Some(sweep)
}

fn sweep_story(sweep: &Sweep) -> Vec<String> {
    let by_goodput = |a: &usize, b: &usize| sweep.goodput[*a].total_cmp(&sweep.goodput[*b]);
    let points = 0..sweep.variants.len();
    let extremes = [("highest", points.clone().max_by(by_goodput)), ("lowest", points.min_by(by_goodput))];
    let sentence = |(word, at): (&str, Option<usize>)| {
        let at = at?;
        let (goodput, aborted) =
            (Unit::PerSecond.show(Some(sweep.goodput[at])), Unit::Share.show(Some(sweep.wrongly_aborted[at])));
        Some(format!(
            "During {}, goodput was {word} with {}: {goodput}, with {aborted} of calls wrongly aborted.",
            sweep.phase, sweep.variants[at]
        ))
    };
    extremes.into_iter().filter_map(sentence).collect()
}
