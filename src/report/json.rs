//! The report for programs.

use serde_json::{Map, Value, json};

use super::{Report, Status};
use crate::analysis::finding::Finding;
use crate::analysis::{Subject, Unit};

pub fn json(report: &Report) -> String {
    let rows = |subject: Subject| {
        let rows = report.rows(subject).into_iter().map(|row| {
            let names = [("variant", row.variant), ("phase", row.phase), (subject.word(), row.name)];
            let figures = row.figures.iter().map(|(measure, unit, value)| match unit {
                Unit::Count => (measure.to_string(), json!(value.map(|count| count as u64))),
                Unit::Milliseconds => (format!("{measure}_ms"), json!(value)),
                _ => (measure.to_string(), json!(value)),
            });
            Value::Object(
                names
                    .into_iter()
                    .map(|(key, name)| (key.to_owned(), json!(name)))
                    .chain(figures)
                    .collect::<Map<_, _>>(),
            )
        });
        rows.collect::<Vec<_>>()
    };
    let findings = report.variants.iter().flat_map(|variant| {
        variant.findings.iter().map(|Finding { kind, subject, text, evidence }| {
            json!({ "variant": variant.name, "kind": kind, "subject": subject, "text": text, "evidence": evidence })
        })
    });
    let whole = json!({
        "name": report.name,
        "seed": report.seed,
        "started": format!("{:.0}", report.started),
        "passed": report.status == Status::Passed,
        "status": report.status,
        "verdict": report.verdict,
        "problems": report.problems,
        "findings": findings.collect::<Vec<_>>(),
        "expectations": report.checks,
        "results": rows(Subject::Load),
        "services": rows(Subject::Service),
        "proxies": rows(Subject::Proxy),
        "rules": rows(Subject::Rule),
        "guards": rows(Subject::Guard),
        "watches": rows(Subject::Watch),
        "sweep": report.sweep,
    });
    format!("{whole:#}\n")
}
