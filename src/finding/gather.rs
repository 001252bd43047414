//! Reads the evidence from running proxies.

use super::{Hop, Known, of_hops};
use crate::proxy::Engine;
use crate::report::Finding;

/// Every proxy, with its evidence as it is now.
pub fn hops(engine: &Engine) -> Vec<Hop> {
    let proxies = engine.proxies();
    let hops = proxies.iter().map(|proxy| Hop {
        name: proxy.name.clone(),
        evidence: engine.metrics.evidence(&proxy.name),
        guard_timer: proxy.setup().guards.iter().filter_map(|posted| posted.general_limit()).min(),
        has_fault: proxy.setup().rules.all().iter().any(|armed| armed.switch.active() > 0),
        ..Hop::default()
    });
    hops.collect()
}

/// Where nothing is known but what the proxies have seen.
pub fn of_proxies(engine: &Engine) -> Vec<Finding> {
    let stranded = engine.stranded().into_iter();
    let stranded =
        stranded.map(|held| Finding::new("stranded", &held.proxy, held.text, &[("messages", held.count as f64)]));
    let spools = engine.spools();
    let failing = spools.iter().filter_map(|spool| {
        let text = format!("The spool of `{}` refuses messages: {}", spool.proxy, spool.store.failure()?);
        Some(Finding::new("spool_failing", &spool.proxy, text, &[("bytes", spool.levels().bytes as f64)]))
    });
    let dead = spools.iter().filter_map(|spool| {
        let (count, proxy) = (spool.levels().dead, &spool.proxy);
        let text =
            format!("Messages of `{proxy}` ran out of tries or time ({count}): see `tarpit spool list --state dead`.");
        (count > 0).then(|| Finding::new("dead_messages", proxy, text, &[("messages", count as f64)]))
    });
    let refused = Some(engine.metrics.refused_reloads()).filter(|count| *count > 0).map(|count| {
        let text = "The last change to the files was refused, so the old rules keep running. The log says why.";
        Finding::new("reload_refused", "configuration", text.into(), &[("reloads", count as f64)])
    });
    refused
        .into_iter()
        .chain(failing)
        .chain(stranded)
        .chain(dead)
        .chain(of_hops(&hops(engine), Known::default()))
        .collect()
}
