//! An experiment's report for a terminal or a log.

use super::table::table;
use super::{Report, Status};
use crate::analysis::finding::Finding;
use crate::analysis::{Subject, Unit};

/// The figures that tell the story, for each kind of thing that has any.
pub(super) fn tables(report: &Report) -> Vec<(Subject, Vec<Vec<String>>)> {
    let tables = [
        (Subject::Load, &["sent", "success", "timed_out", "stuck", "throughput", "goodput", "mean", "p50", "p99"][..]),
        (Subject::Service, &["messages", "rejected", "wasted", "busy_peak", "queue_peak"]),
        (Subject::Proxy, &["requests", "stuck", "success", "in_flight_peak", "wrongly_aborted"]),
        (Subject::Guard, &["backlog_peak", "backlog", "dead"]),
        (Subject::Watch, &["min", "max", "last"]),
    ];
    let tables = tables.into_iter().map(|(subject, measures)| (subject, report.comparison(subject, measures)));
    tables.filter(|(_, rows)| rows.len() > 1).collect()
}

pub fn terminal(report: &Report, in_colour: bool) -> String {
    let paint = |code: u8, text: &str| if in_colour { format!("\x1b[1;{code}m{text}\x1b[0m") } else { text.to_owned() };
    let colour = |status| [32, 31, 33][status as usize];
    let mut text = format!("\n{} (seed {})\n", paint(39, &report.name), report.seed);

    let tables = tables(report);
    let has_load = tables.iter().any(|(subject, _)| *subject == Subject::Load);
    for (subject, mut rows) in tables {
        // With a built-in load, the tables of services and proxies are left to the other reports.
        if !has_load || matches!(subject, Subject::Load | Subject::Guard | Subject::Watch) {
            blank_repeats(&mut rows);
            text += &format!("\n{}", table(&rows, 3));
        }
    }
    if let Some(sweep) = &report.sweep {
        let mut rows =
            vec![[sweep.phase.as_str(), "throughput", "goodput", "wrongly aborted"].map(str::to_owned).to_vec()];
        for (at, variant) in sweep.variants.iter().enumerate() {
            let figures = [
                (Unit::PerSecond, &sweep.throughput),
                (Unit::PerSecond, &sweep.goodput),
                (Unit::Share, &sweep.wrongly_aborted),
            ];
            rows.push(
                [variant.clone()]
                    .into_iter()
                    .chain(figures.map(|(unit, values)| unit.show(Some(values[at]))))
                    .collect(),
            );
        }
        text += &format!("\n{}", table(&rows, 1));
    }

    for variant in &report.variants {
        let title =
            if report.variants.len() > 1 { format!("Findings with {}", variant.name) } else { "Findings".into() };
        text += &findings(&paint(39, &title), &variant.findings);
    }
    text += if report.checks.is_empty() { "" } else { "\n" };
    for check in &report.checks {
        let mark = paint(colour(check.status), ["ok     ", "FAILED ", "NO DATA"][check.status as usize]);
        text += &format!("{mark} {}, {}: measured {}\n", check.variant, check.expected, check.measured);
    }
    text += "\n";
    text.extend(report.problems.iter().map(|problem| format!("{} {problem}\n", paint(colour(Status::Invalid), "!"))));
    if let Some((last, story)) = report.verdict.split_last() {
        text.extend(story.iter().map(|sentence| format!("{sentence}\n")));
        text += &format!("{}\n", paint(colour(report.status), last));
    }
    text
}

/// Returns an empty string if there are no findings.
pub fn findings(title: &str, findings: &[Finding]) -> String {
    let items: String = findings.iter().map(|finding| paragraph(&finding.text)).collect();
    if items.is_empty() { items } else { format!("\n{title}\n{items}") }
}

/// An item of a list. It stays on one line, for grep, and a terminal wraps it.
pub(super) fn paragraph(text: &str) -> String {
    format!("- {}\n", text.replace(char::is_control, " "))
}

/// Leaves the phase and the name out of a row where they are those of the row above.
fn blank_repeats(rows: &mut [Vec<String>]) {
    for at in (2..rows.len()).rev() {
        let same = (0..2).take_while(|&column| rows[at][column] == rows[at - 1][column]).count();
        rows[at][..same].fill(String::new());
    }
}
