//! What an experiment found.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::finding::Finding;
use crate::analysis::{Figures, PhaseFigures, Subject, Unit};

pub struct Report {
    pub name: String,
    pub seed: u64,
    pub started: jiff::Timestamp,
    /// The variants that ran, wholly or in part.
    pub variants: Vec<Variant>,
    pub sweep: Option<Sweep>,
    pub checks: Vec<Check>,
    pub status: Status,
    /// Why the results cannot be trusted.
    pub problems: Vec<String>,
    pub was_cut_short: bool,
    /// In plain words. The last sentence gives the status.
    pub verdict: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    /// Nothing can be concluded.
    Invalid,
}

pub struct Variant {
    pub name: String,
    pub phases: Vec<PhaseFigures>,
    pub whole_run: Figures,
    /// Each name under its subject, in the order of the file.
    pub subjects: Vec<(Subject, String)>,
    /// Seconds from the start, one for each value of each series.
    pub times: Vec<f64>,
    pub series: Vec<Series>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Series {
    pub subject: Subject,
    pub name: String,
    pub measure: &'static str,
    pub values: Vec<Option<f64>>,
}

/// One point for each variant, taken in the phase that the sweep is about.
#[derive(Serialize)]
pub struct Sweep {
    pub variable: String,
    pub phase: String,
    pub variants: Vec<String>,
    pub throughput: Vec<f64>,
    pub goodput: Vec<f64>,
    /// The share of calls that were wrongly aborted, at the proxy where it is highest.
    pub wrongly_aborted: Vec<f64>,
}

/// An expectation, applied to one variant.
#[derive(Serialize)]
pub struct Check {
    pub variant: String,
    /// As in "outage: load browse success >= 99%".
    pub expected: String,
    pub measured: String,
    pub status: Status,
}

impl Variant {
    pub fn names(&self, subject: Subject) -> impl Iterator<Item = &str> {
        self.subjects.iter().filter(move |(of, _)| *of == subject).map(|(_, name)| name.as_str())
    }
}

/// The figures of one thing in one phase of one variant.
pub struct Row<'a> {
    pub variant: &'a str,
    pub phase: &'a str,
    pub name: &'a str,
    pub figures: Vec<(&'static str, Unit, Option<f64>)>,
}

impl Report {
    pub fn rows(&self, subject: Subject) -> Vec<Row<'_>> {
        let mut rows = Vec::new();
        for variant in &self.variants {
            for (phase, name) in
                variant.phases.iter().flat_map(|phase| variant.names(subject).map(move |name| (phase, name)))
            {
                let figures =
                    subject.measures().map(|(measure, unit)| (measure, unit, phase.figure(subject, name, measure)));
                rows.push(Row { variant: &variant.name, phase: &phase.name, name, figures: figures.collect() });
            }
        }
        rows
    }

    /// A header and rows of text, with the variants of each phase and name next to each other.
    pub fn comparison(&self, subject: Subject, measures: &[&str]) -> Vec<Vec<String>> {
        let mut rows = self.rows(subject);
        // Only a spool has a backlog.
        let has_figures =
            |row: &Row| row.figures.iter().any(|(measure, _, value)| measures.contains(measure) && value.is_some());
        rows.retain(|row| subject != Subject::Guard || has_figures(row));
        let (mut phases, mut names) = (BTreeMap::new(), BTreeMap::new());
        for (place, row) in rows.iter().enumerate() {
            phases.entry(row.phase).or_insert(place);
            names.entry(row.name).or_insert(place);
        }
        rows.sort_by_key(|row| (phases[row.phase], names[row.name]));
        let line = |row: &Row| {
            let figure = |wanted: &&str| {
                row.figures.iter().find(|(measure, ..)| measure == wanted).map(|(_, unit, value)| unit.show(*value))
            };
            [row.phase, row.name, row.variant]
                .map(str::to_owned)
                .into_iter()
                .chain(measures.iter().filter_map(figure))
                .collect()
        };
        let header =
            ["phase", subject.word(), "variant"].iter().chain(measures).map(|word| word.replace('_', " ")).collect();
        std::iter::once(header).chain(rows.iter().map(line)).collect()
    }
}
