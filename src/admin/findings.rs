//! Reads the evidence from running proxies.

use crate::analysis::finding::Finding;
use crate::analysis::{Hop, Known, of_hops};
use crate::control::Engine;

/// Every proxy, with its evidence as it is now.
pub fn hops_of(engine: &Engine) -> Vec<Hop> {
    let proxies = engine.proxies();
    let hops = proxies.iter().map(|proxy| Hop {
        name: proxy.name.clone(),
        evidence: engine.metrics.evidence(&proxy.name),
        guard_timer: proxy.snapshot().guards.iter().filter_map(|guard| guard.general_limit()).min(),
        has_fault: proxy.snapshot().rules.all().iter().any(|armed| armed.state.active() > 0),
        ..Hop::default()
    });
    hops.collect()
}

/// The findings of a plain run, which has only the proxies' own evidence.
pub fn findings_of(engine: &Engine) -> Vec<Finding> {
    let of_spools = engine.stores.problems(&engine.spools()).into_iter().map(|problem| {
        Finding::new(problem.kind, &problem.proxy, problem.text, &[(problem.figure.0, problem.figure.1 as f64)])
    });
    let refused = Some(engine.metrics.refused_reloads()).filter(|count| *count > 0).map(|count| {
        let text = "The last change to the files was refused, so the old rules keep running. The log says why.";
        Finding::new("reload_refused", "configuration", text.into(), &[("reloads", count as f64)])
    });
    refused.into_iter().chain(of_spools).chain(of_hops(&hops_of(engine), Known::default())).collect()
}
