//! What has not been intercepted, although it was asked for.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::table::Table;

const MAX_MISSES: usize = 20;

#[derive(Default)]
pub struct Misses {
    has_seen_connect: AtomicBool,
    /// The ways in which connections have gone round tarpit.
    known: Mutex<BTreeSet<String>>,
}

impl Misses {
    pub fn note_connect(&self) {
        self.has_seen_connect.store(true, Relaxed);
    }

    pub fn has_seen_connect(&self) -> bool {
        self.has_seen_connect.load(Relaxed)
    }

    pub fn note(&self, miss: String) {
        let mut known = self.known.lock();
        if known.len() < MAX_MISSES && known.insert(miss.clone()) {
            tracing::warn!("{miss}");
        }
    }

    /// A sentence for each, with the patterns of `table` that have matched nothing.
    pub fn describe(&self, table: &Table) -> Vec<String> {
        let mut misses: Vec<_> = self.known.lock().iter().cloned().collect();
        if table.selections().next().is_some() && !self.has_seen_connect() {
            misses.push("no connection was made that could be intercepted".into());
        }
        for claim in &table.named {
            let proxy = &claim.destination.name;
            misses.extend(
                claim
                    .selection
                    .unmatched()
                    .map(|pattern| format!("the pattern `{pattern}` of the proxy `{proxy}` matched no connection")),
            );
        }
        let of_flags = table.template.iter().flat_map(|template| template.unmatched());
        misses.extend(of_flags.map(|pattern| format!("`--intercept {pattern}` matched no connection")));
        misses
    }
}
