//! Judges what was measured. Nothing passes for lack of evidence.

use super::condition::Condition;
use super::plan::Plan;
use super::sampler::Fired;
use super::scenario::Arming;
use super::story::{story, sweep, sweep_story};
use crate::analysis::Subject;
use crate::report::{Check, Report, Status, Variant};

pub struct Results {
    pub seed: u64,
    started: jiff::Timestamp,
    pub variants: Vec<Variant>,
    /// One for each variant.
    pub fired: Vec<Fired>,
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
    let measured = value.map_or("nothing".into(), |value| condition.show(value));
    Check { variant: ran.name.clone(), expected: condition.to_string(), measured, status }
}

fn lack_of_evidence(plan: &Plan, variants: &[Variant], fired: &[Fired]) -> Vec<String> {
    let is_seen = |ran: &Variant, subject: Subject, name: &str, measure| {
        ran.whole_run.get(&subject.key(name, measure)).is_some_and(|count| *count > 0.0)
    };
    let mut silent = Vec::new();
    for ((planned, ran), fired_here) in plan.variants.iter().zip(variants).zip(fired) {
        for Arming { proxy, rule, phases } in &planned.scenario.armings {
            let has_fired = |fired: &Fired| {
                fired.iter().any(|(at, name, phase)| (at, name) == (proxy, rule) && phases.contains(phase))
            };
            // A variant may go round a proxy altogether, or say that the rule is to stay silent.
            let is_bypassed = !is_seen(ran, Subject::Proxy, proxy, "in_flight_peak") && fired.iter().any(has_fired);
            let is_meant = |phase: usize| {
                planned.expect.iter().any(|condition| {
                    condition.key == Subject::Rule.key(rule, "fired")
                        && condition.phase.as_ref().is_none_or(|(index, _)| *index == phase)
                        && condition.holds(0.0)
                        && !condition.holds(1.0)
                })
            };
            if !has_fired(fired_here) && !is_bypassed && !phases.clone().all(is_meant) {
                let has_fired_earlier_or_later = fired_here.iter().any(|(at, name, _)| (at, name) == (proxy, rule));
                let when = has_fired_earlier_or_later.then(|| format!(" during {}", ran.phases[phases.start].name));
                silent.push(format!(
                    "In {}, the rule `{rule}` never fired on {proxy}{}.",
                    ran.name,
                    when.unwrap_or_default()
                ));
            }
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
