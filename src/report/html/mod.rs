//! The report as one page that works offline. The data goes in as JSON, and `report.js` builds the page from it.

use serde_json::json;

use super::Report;
use super::terminal::tables;

pub fn html(report: &Report) -> String {
    let variants = report.variants.iter().map(|variant| {
        let phases = variant.phases.iter().map(|phase| {
            json!({ "name": phase.name, "start": phase.start, "end": phase.end, "faults": phase.faults, "guards": phase.guards })
        });
        json!({ "name": variant.name, "phases": phases.collect::<Vec<_>>(), "times": variant.times, "series": variant.series })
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
    format!(
        include_str!("page.html"),
        styles = [include_str!("vendor/uPlot.min.css"), include_str!("report.css")].join("\n"),
        // Without a `<`, no text of the user's can end the element.
        data = data.to_string().replace('<', "\\u003c"),
        licence = include_str!("vendor/uPlot.LICENSE"),
        library = include_str!("vendor/uPlot.iife.min.js"),
        script = include_str!("report.js"),
    )
}
