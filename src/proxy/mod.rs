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
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
pub use engine::{
    Engine, Leaseholder, OpenConnections, Options, ProxyStatus, Readings, Refusal, RuleStatus, SpoolInUse, Terms,
};
use parking_lot::Mutex;
pub use setup::Setup;
pub use trace::{Event, Tap, Trace, Traced};
pub use worker::Workers;

use crate::fault::{Outage, Switch};
use crate::metrics::ProxyMeter;
use crate::net::Instant;
use crate::net::descriptors::Account;

/// Between log lines about one cause. The metric counts them all.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Proxy {
    pub name: String,
    pub meter: ProxyMeter,
    setup: ArcSwap<Setup>,
    logs_exchanges: bool,
    tap: Option<Tap>,
    warned: Mutex<Vec<(&'static str, Instant)>>,
    /// The outage that its connections have been told of, with its rule.
    outage: Mutex<Option<(Outage, Arc<Switch>)>>,
    /// Until it has, a caller who leaves without a word may have expected another protocol.
    has_seen_http: AtomicBool,
    descriptors: Account,
}

impl Proxy {
    pub fn setup(&self) -> Arc<Setup> {
        self.setup.load_full()
    }

    /// Begins or ends an outage for the open connections, whichever listener they came through.
    async fn set_outage(self: &Arc<Self>, wanted: Option<(Outage, &Arc<Switch>)>, workers: &Workers) {
        {
            let mut current = self.outage.lock();
            if wanted.map(|(_, switch)| Arc::as_ptr(switch)) == current.as_ref().map(|(_, switch)| Arc::as_ptr(switch))
            {
                return;
            }
            if let Some((outage, switch)) = current.take() {
                switch.disengage();
                tracing::info!(proxy = self.name, rule = &*switch.name, "outage ends: {outage}");
            }
            if let Some((outage, switch)) = wanted.filter(|(_, switch)| switch.engage()) {
                tracing::info!(proxy = self.name, rule = &*switch.name, "outage begins: {outage}");
                *current = Some((outage, switch.clone()));
            }
        }
        caller::notify(workers, self, caller::Notice::Outage(wanted.map(|(outage, _)| outage))).await;
    }

    /// Counts and logs a failure that no rule asked for.
    fn report(&self, cause: &'static str, what: impl std::fmt::Display) {
        self.meter.count_error(cause);
        self.warn(cause, what);
    }

    fn warn(&self, cause: &'static str, what: impl std::fmt::Display) {
        let mut warned = self.warned.lock();
        warned.retain(|(_, at)| at.elapsed() < WARNING_INTERVAL);
        if warned.iter().all(|(recent, _)| *recent != cause) {
            warned.push((cause, Instant::now()));
            tracing::warn!(proxy = self.name, cause, "{what}");
        }
    }

    /// To follow a complaint about traffic that is not HTTP. Empty once the proxy has carried some that is.
    fn tcp_advice(&self) -> String {
        if self.has_seen_http.load(Relaxed) {
            String::new()
        } else {
            format!("; {}", self.setup.load().upstream().tcp_advice())
        }
    }
}
