//! Listeners, the HTTP and TCP paths, and the live rule set.
//!
//! A connection stays on one single-threaded worker. It reads its proxy's [`Setup`] at each exchange, so a change
//! applies at once and does not queue behind traffic.

mod caller;
mod connection;
mod courier;
mod door;
mod engine;
mod exchange;
mod hold;
mod http;
mod setup;
mod tcp;
mod trace;
mod upstream;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
pub use engine::{
    Engine, Leaseholder, OpenConnections, Options, ProxyStatus, Readings, Refusal, RuleStatus, SpoolInUse, Terms,
};
use parking_lot::Mutex;
pub use setup::Setup;
pub use trace::{Event, Tap, Trace, Traced};
pub use worker::Workers;

use crate::metrics::ProxyMeter;
use crate::net::Instant;

/// Between log lines about one cause. The metric counts them all.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Proxy {
    pub name: String,
    pub meter: ProxyMeter,
    setup: ArcSwap<Setup>,
    logs_exchanges: bool,
    tap: Option<Tap>,
    warned: Mutex<Vec<(&'static str, Instant)>>,
}

impl Proxy {
    pub fn setup(&self) -> Arc<Setup> {
        self.setup.load_full()
    }

    /// Counts and logs a failure that no rule asked for.
    fn report(&self, cause: &'static str, what: impl std::fmt::Display) {
        self.meter.count_error(cause);
        let mut warned = self.warned.lock();
        warned.retain(|(_, at)| at.elapsed() < WARNING_INTERVAL);
        if warned.iter().all(|(recent, _)| *recent != cause) {
            warned.push((cause, Instant::now()));
            tracing::warn!(proxy = self.name, cause, "{what}");
        }
    }
}
