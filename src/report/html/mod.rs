//! The report and the live page, each one file that loads nothing else. A script builds the page from JSON.

use serde_json::{Value, json};

use super::Report;
use super::terminal::tables;

pub fn html(report: &Report) -> String {
    let variants = report.variants.iter().map(|variant| {
        let phases = variant.phases.iter().map(|phase| {
            json!({ "name": phase.name, "start": phase.start, "end": phase.end, "faults": phase.faults, "guards": phase.guards })
        });
        json!({ "name": variant.name, "phases": phases.collect::<Vec<_>>(), "times": variant.times, "series": variant.series,
            "findings": variant.findings })
    });
    let data = json!({
        "name": report.name,
        "seed": report.seed.to_string(),
        "started": report.started.strftime("%Y-%m-%d %H:%M UTC").to_string(),
        "version": env!("CARGO_PKG_VERSION"),
        "status": report.status,
        "verdict": report.verdict,
        "problems": report.problems,
        "checks": report.checks,
        "sweep": report.sweep,
        "tables": tables(report),
        "variants": variants.collect::<Vec<_>>(),
    });
    page(&data, include_str!("report.js"))
}

/// The page gets its data from the API, so it can be served without a token.
pub fn live_page() -> String {
    page(&Value::Null, include_str!("live.js"))
}

fn page(data: &Value, script: &str) -> String {
    format!(
        include_str!("page.html"),
        styles = [include_str!("vendor/uPlot.min.css"), include_str!("page.css")].join("\n"),
        // Without a `<`, no text of the user's can end the element.
        data = data.to_string().replace('<', "\\u003c"),
        licence = include_str!("vendor/uPlot.LICENSE"),
        library = include_str!("vendor/uPlot.iife.min.js"),
        charts = include_str!("charts.js"),
        script = script,
    )
}
