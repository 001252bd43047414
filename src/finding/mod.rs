//! Says what happened and what to change. Each finding gives its figures, and is left out where the evidence is thin.
//! This file gathers the evidence, and the others are pure.

mod across;
mod hop;
mod recommend;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use hop::Hop;

use crate::proxy::Engine;
use crate::report::{Finding, Unit};

/// What else is known of a run, so that it need not be guessed from the hops.
#[derive(Clone, Copy, Default)]
pub struct Known {
    /// Whoever sends the traffic was still doing so when the evidence was taken, and reports on it by itself.
    pub load: bool,
    /// Full pools are seen directly.
    pub pools: bool,
}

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
    let failing = engine.spools().into_iter().filter_map(|spool| {
        let text = format!("The spool of `{}` refuses messages: {}", spool.proxy, spool.store.failure()?);
        Some(Finding::new("spool_failing", &spool.proxy, text, &[("bytes", spool.levels().bytes as f64)]))
    });
    failing.chain(stranded).chain(of_hops(&hops(engine), Known::default())).collect()
}

pub fn of_hops(hops: &[Hop], known: Known) -> Vec<Finding> {
    if !hops.iter().any(Hop::is_troubled) {
        return Vec::new();
    }
    let mut found = Vec::new();
    found.extend(across::saturation(hops).filter(|_| !known.pools));
    if !known.load {
        found.extend(across::hurt_routes(hops));
    }
    for hop in hops {
        found
            .extend([hop.pool_size(known.load), hop.timeout(), hop.retries(), hop.left_behind()].into_iter().flatten());
    }
    found.extend(hops.iter().filter_map(|outer| across::inner_timer(outer, hops)));
    found.extend(across::recovery(hops).filter(|_| !known.load));
    found.extend(hops.iter().filter_map(recommend::timer));
    found
}

pub fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

pub fn show(time: Duration) -> String {
    Unit::Milliseconds.show(Some(millis(time)))
}
