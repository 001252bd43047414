//! Says what happened and what to change. Each finding gives its figures, and is left out where the evidence is thin.
//! All of it is pure.

mod across;
pub mod finding;
mod measure;
mod phase;

mod hop;
mod recommend;
#[cfg(test)]
mod tests;

use std::time::Duration;

use finding::Finding;
pub use hop::Hop;
pub use measure::{Key, MEASURES, Subject, Unit};
pub use phase::{Figures, PhaseFigures};

/// What else is known of a run, so that it need not be guessed from the hops.
#[derive(Clone, Copy, Default)]
pub struct Known {
    /// A load was still running when the evidence was taken, and has its own findings.
    pub load: bool,
    /// Full pools are measured directly, and need not be inferred.
    pub pools: bool,
}

pub fn of_hops(hops: &[Hop], known: Known) -> Vec<Finding> {
    if !hops.iter().any(Hop::is_affected) {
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
