//! Where connections lead: an upstream with its rules, guards, metric label and outage. It knows no listener.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::usage::Usage;
use arc_swap::ArcSwap;
use http::StatusCode;
use parking_lot::Mutex;

use super::snapshot::{Routes, Snapshot};
use super::trace::Tap;
use super::upstream::Upstream;
use crate::fault::{Abort, Blame, RuleState};
use crate::metrics::{Metrics, ProxyMeter};
use crate::net::descriptors::Account;
use crate::net::{End, Instant, Socket};
use crate::spec::upstream::UpstreamConfig;
use crate::spec::{Ending, LocalReply, Outage, Scope};

/// Between log lines about one cause. The metric counts them all.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub struct Destination {
    pub name: String,
    pub meter: ProxyMeter,
    pub snapshot: ArcSwap<Snapshot>,
    pub readers: Readers,
    pub descriptors: Account,
    /// Until it has, a caller who leaves without a word may have expected another protocol.
    pub has_seen_http: AtomicBool,
    /// It has been said that a caller takes this proxy for an `HTTP_PROXY`.
    pub has_warned_of_proxy_client: AtomicBool,
    pub usage: Mutex<Usage>,
    warned: Mutex<Vec<(&'static str, Instant)>>,
    /// The outage in force, with its rule.
    outage: Mutex<Option<(Outage, Arc<RuleState>)>>,
}

/// Who reads the records of exchanges, beside the metrics.
#[derive(Clone, Default)]
pub struct Readers {
    pub log: bool,
    pub tap: Option<Tap>,
}

impl Destination {
    /// One without routes, rules or guards. Any thread may make one, without waiting for the control plane.
    pub fn new(name: &str, upstream: UpstreamConfig, metrics: &Metrics, readers: Readers) -> Arc<Destination> {
        let (descriptors, (has_seen_http, has_warned_of_proxy_client, usage, warned, outage)) =
            (Account::default(), Default::default());
        let routes = Arc::new(Routes::new(name, upstream.scheme.protocol(), Vec::new(), metrics));
        let (upstream, (rules, guards, spools)) = (Upstream::new(upstream, &descriptors), Default::default());
        let snapshot =
            ArcSwap::from_pointee(Snapshot { rules, guards, spools, upstream, routes, is_intercepted: false });
        let (name, meter) = (name.to_owned(), metrics.proxy(name));
        Arc::new(Destination {
            name,
            meter,
            snapshot,
            readers,
            descriptors,
            has_seen_http,
            has_warned_of_proxy_client,
            usage,
            warned,
            outage,
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub fn outage(&self) -> Option<Outage> {
        self.outage.lock().as_ref().map(|(outage, _)| *outage)
    }

    /// Begins or ends an outage. Returns whether that was a change, of which the open connections must be told.
    pub fn set_outage(&self, wanted: Option<(Outage, &Arc<RuleState>)>) -> bool {
        let mut current = self.outage.lock();
        if wanted.map(|(_, state)| Arc::as_ptr(state)) == current.as_ref().map(|(_, state)| Arc::as_ptr(state)) {
            return false;
        }
        if let Some((outage, state)) = current.take() {
            state.disengage();
            tracing::info!(proxy = self.name, rule = &*state.name, "outage ends: {outage}");
        }
        if let Some((outage, state)) = wanted.filter(|(_, state)| state.engage()) {
            tracing::info!(proxy = self.name, rule = &*state.name, "outage begins: {outage}");
            *current = Some((outage, state.clone()));
        }
        true
    }

    /// Counts and logs a failure that no rule asked for.
    pub fn report(&self, cause: &'static str, what: impl Display) {
        self.meter.count_error(cause);
        self.warn(cause, what);
    }

    pub fn warn(&self, cause: &'static str, what: impl Display) {
        let mut warned = self.warned.lock();
        warned.retain(|(_, at)| at.elapsed() < WARNING_INTERVAL);
        if warned.iter().all(|(recent, _)| *recent != cause) {
            warned.push((cause, Instant::now()));
            tracing::warn!(proxy = self.name, cause, "{what}");
        }
    }

    /// To follow a complaint about traffic that is not HTTP. Empty once some traffic has been HTTP.
    pub fn tcp_advice(&self) -> String {
        if self.has_seen_http.load(Relaxed) {
            String::new()
        } else {
            format!("; {}", self.snapshot.load().upstream().tcp_advice())
        }
    }

    /// The upstream could not be reached or understood, which tarpit has to say in its own words.
    pub fn upstream_failed(&self, cause: &'static str, what: impl Display) -> Abort {
        let what = what.to_string();
        self.report(cause, &what);
        Abort {
            ending: Ending::Respond(LocalReply::plain(StatusCode::BAD_GATEWAY, None, &what)),
            blame: Blame::Upstream(cause),
        }
    }

    /// The upstream ended its connection early, which the caller gets to see as it happened.
    pub fn upstream_closed(&self, socket: &Socket, scope: Scope) -> Abort {
        self.tls_failed(socket).unwrap_or(Abort {
            ending: Ending::like(socket.peer_end().unwrap_or(End::Fin), scope),
            blame: Blame::Upstream("upstream_closed"),
        })
    }

    pub fn tls_failed(&self, socket: &Socket) -> Option<Abort> {
        let error = socket.take_tls_failure()?;
        Some(self.upstream_failed("upstream_tls", format_args!("TLS with the upstream failed: {error}")))
    }
}
