//! Says in plain words how the variants, or the values of a sweep, compare.

use std::collections::BTreeSet;

use crate::analysis::{PhaseFigures, Subject, Unit};
use crate::report::{Sweep, Variant};

/// A load is mentioned if it ever succeeded less often than this.
const WORTH_MENTIONING: f64 = 0.99;
/// A load is also mentioned if its mean latency differed by this factor, and by at least this many milliseconds.
const SLOWER: (f64, f64) = (1.25, 10.0);
/// With more variants than this, a sentence names only the worst and the best.
const MAX_LISTED: usize = 4;

/// Who the figures are about: the built-in loads, or else the proxies.
fn callers(variants: &[Variant]) -> Subject {
    if variants.iter().any(|variant| variant.names(Subject::Load).next().is_some()) {
        Subject::Load
    } else {
        Subject::Proxy
    }
}

/// For each load that suffered: its worst phase, and how each variant fared then.
pub fn story(variants: &[Variant]) -> Vec<String> {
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

/// Compares variants in the longest phase with a fault, or else the longest of all. A tie goes to the later phase.
pub fn sweep(variable: &str, variants: &[Variant]) -> Option<Sweep> {
    let weight = |phase: &PhaseFigures| (!phase.faults.is_empty(), ((phase.end - phase.start) * 1e3).round() as u64);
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

pub fn sweep_story(sweep: &Sweep) -> Vec<String> {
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
