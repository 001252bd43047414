//! The program that opened a connection.

use std::sync::Arc;

use arc_swap::ArcSwap;

/// Its names can change, since a service often opens its database connections before it listens.
pub struct Caller(ArcSwap<Vec<String>>);

impl Caller {
    /// The first name is the one to show.
    pub fn new(names: Vec<String>) -> Arc<Caller> {
        Arc::new(Caller(ArcSwap::from_pointee(names)))
    }

    pub fn rename(&self, names: Vec<String>) {
        if **self.0.load() != names {
            self.0.store(Arc::new(names));
        }
    }

    pub fn name(&self) -> String {
        self.0.load().first().cloned().unwrap_or_default()
    }

    pub fn has_name(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.0.load().iter().any(|name| is_wanted(name))
    }
}
