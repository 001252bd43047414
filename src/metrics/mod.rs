//! The registry, and the record of one exchange.
//!
//! Label values come from configuration or fixed sets, never from traffic, and handles are resolved when rules load.

mod evidence;
mod families;
mod flow;
mod level;
mod peak;
mod record;
mod route;
mod times;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use evidence::{Evidence, STUCK_AFTER};
pub use families::DURATION_BUCKETS;
use families::Families;
pub use flow::Plateau;
pub use level::Level;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{Histogram, IntCounter, IntCounterVec, IntGauge, TextEncoder};
pub use record::{Cause, Code, GRPC_STATUSES, History, Outcome, Record};
pub use route::RouteMeter;
pub use times::Times;

use crate::net::{Instant, buffer};

/// How long a removed proxy is still reported, and a removed rule with `rule_armed` at 0.
const RETENTION: Duration = Duration::from_secs(3_600);
/// A call that no fault holds is stuck only if it has also taken this many times as long as the median.
const SLOWER_THAN_USUAL: u32 = 5;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

const ERROR_CAUSES: [&str; 11] = [
    "upstream_refused",
    "upstream_timeout",
    "upstream_unreachable",
    "upstream_dns",
    "upstream_loop",
    "upstream_tls",
    "upstream_protocol",
    "caller_tls",
    "malformed_request",
    "out_of_descriptors",
    "listener",
];

pub struct Metrics {
    families: Arc<Families>,
    workers: usize,
    routes: Mutex<Routes>,
    rules: Mutex<BTreeMap<[String; 3], RuleEntry>>,
    /// When each proxy was last seen in use.
    proxies: Mutex<BTreeMap<String, Instant>>,
    next_sweep: Mutex<Instant>,
}

type Routes = BTreeMap<[String; 2], Arc<RouteMeter>>;

/// With when it was last seen in use.
type RuleEntry = (Arc<RuleMeter>, Instant);

pub struct ProxyMeter {
    name: String,
    families: Arc<Families>,
    pub connections: IntGauge,
    pub request_bytes: IntCounter,
    pub response_bytes: IntCounter,
    /// For experiments, like the next two: all routes together, with a peak that its reader resets.
    pub in_flight: Level,
    /// Calls that a timeout guard gave up on, although no hang was holding them.
    pub timed_out_slow: AtomicU64,
    /// Likewise, by their caller.
    pub abandoned_slow: AtomicU64,
}

pub struct RuleMeter {
    pub fired: IntCounter,
    pub active: IntGauge,
    armed: IntGauge,
}

pub struct GuardMeter {
    actions: Vec<(&'static str, IntCounter)>,
}

/// What only the owner of the rules and guards knows, at the time of a scrape.
#[derive(Default)]
pub struct InForce<'a> {
    pub armed: Vec<&'a RuleMeter>,
    /// The proxy, guard and state, and whether the breaker is in it.
    pub breakers: Vec<([&'a str; 3], bool)>,
    /// The proxy and guard, and the value of each of the spool's gauges.
    pub spools: Vec<([&'a str; 2], [f64; families::SPOOL_GAUGES.len()])>,
}

/// A proxy's exchanges, over all its routes.
#[derive(Default)]
pub struct Totals {
    pub in_flight: u64,
    /// Those that have been for over a second, and not on purpose.
    pub stuck: u64,
    /// The age of the longest-stuck one.
    pub oldest: Duration,
    pub by_outcome: BTreeMap<Outcome, u64>,
    /// Served with a status that is not an error.
    pub good: u64,
    /// How many have ended, and their seconds in all.
    pub caller: (u64, f64),
    /// Likewise, without injected time, of those that were sent upstream.
    pub upstream: (u64, f64),
}

impl Metrics {
    pub fn new(workers: usize) -> prometheus::Result<Metrics> {
        let (routes, rules, proxies) = Default::default();
        let (families, next_sweep) = (Arc::new(Families::new()?), Mutex::new(Instant::now()));
        Ok(Metrics { families, workers, routes, rules, proxies, next_sweep })
    }

    pub fn proxy(&self, name: &str) -> ProxyMeter {
        self.proxies.lock().insert(name.to_owned(), Instant::now());
        self.sweep();
        // A counter that appears with its first event hides that event from `rate()`.
        ERROR_CAUSES.iter().for_each(|cause| drop(self.families.errors.with_label_values(&[name, cause])));
        ProxyMeter {
            name: name.to_owned(),
            families: self.families.clone(),
            in_flight: Level::default(),
            timed_out_slow: AtomicU64::new(0),
            abandoned_slow: AtomicU64::new(0),
            connections: self.families.connections.with_label_values(&[name]),
            request_bytes: self.families.bytes.with_label_values(&[name, "request"]),
            response_bytes: self.families.bytes.with_label_values(&[name, "response"]),
        }
    }

    pub fn route(&self, proxy: &str, route: &str) -> Arc<RouteMeter> {
        let labels = [proxy, route].map(str::to_owned);
        let mut routes = self.routes.lock();
        let flow = routes_of(&routes, proxy).next().map(|sibling| sibling.flow.clone()).unwrap_or_default();
        let create = || Arc::new(RouteMeter::new(self.families.clone(), labels.clone(), self.workers, flow));
        routes.entry(labels.clone()).or_insert_with(create).clone()
    }

    pub fn rule(&self, proxy: &str, rule: &str, fault: &str) -> Arc<RuleMeter> {
        self.sweep();
        let labels = [proxy, rule, fault];
        let create = || RuleMeter {
            fired: self.families.faults.with_label_values(&labels),
            active: self.families.faults_active.with_label_values(&labels),
            armed: self.families.rule_armed.with_label_values(&labels),
        };
        let mut rules = self.rules.lock();
        rules.entry(labels.map(str::to_owned)).or_insert_with(|| (Arc::new(create()), Instant::now())).0.clone()
    }

    pub fn guard(&self, proxy: &str, guard: &str, actions: &[&'static str]) -> GuardMeter {
        GuardMeter::new(&self.families.guard_actions, proxy, guard, actions)
    }

    pub fn spool(&self, proxy: &str, guard: &str, results: &[&'static str]) -> GuardMeter {
        GuardMeter::new(&self.families.spool_deliveries, proxy, guard, results)
    }

    /// Adds a metric of a higher layer.
    pub fn register<C: Collector + Clone + 'static>(&self, collector: prometheus::Result<C>) -> prometheus::Result<C> {
        families::add(&self.families.registry, collector)
    }

    pub fn timer_lateness(&self) -> Histogram {
        self.families.timer_lateness.clone()
    }

    pub fn count_reload(&self, succeeded: bool) {
        self.families.reloads.with_label_values(&[if succeeded { "success" } else { "failure" }]).inc();
    }

    pub fn set_config_hash(&self, hash: &str) {
        self.families.config.reset();
        self.families.config.with_label_values(&[hash]).set(1);
    }

    pub fn totals(&self, proxy: &str) -> Totals {
        let mut totals = Totals::default();
        routes_of(&self.routes.lock(), proxy).for_each(|route| route.add_to(&mut totals));
        totals
    }

    pub fn evidence(&self, proxy: &str) -> Evidence {
        let (mut evidence, routes, now) = (Evidence::default(), self.routes.lock(), Instant::now());
        routes_of(&routes, proxy).for_each(|route| route.add_good(&mut evidence.good));
        let patience = STUCK_AFTER.max(evidence.good.quantile(0.5) * SLOWER_THAN_USUAL);
        for route in routes_of(&routes, proxy) {
            let trouble = route.trouble(patience, now);
            if let (0, lost @ 1..) = (trouble.faulted, trouble.lost.count()) {
                evidence.unfaulted_losses.push((route.name().to_owned(), lost));
            }
            evidence.trouble.merge(&trouble);
        }
        let is_troubled_now = evidence.trouble.last_fault.max(evidence.trouble.last_loss) == Some(now);
        let crowd = routes_of(&routes, proxy).next().map(|route| route.flow.read(now, is_troubled_now));
        Evidence { crowd: crowd.unwrap_or_default(), ..evidence }
    }

    /// From now on, evidence is about what comes next. What is known of good calls stays.
    pub fn forget_trouble(&self) {
        self.routes.lock().values().for_each(|route| route.forget_trouble());
    }

    pub fn forget_evidence(&self) {
        self.forget_trouble();
        self.routes.lock().values().for_each(|route| route.forget_good_calls());
    }

    /// Everything, in Prometheus's text format.
    pub fn scrape(&self, in_force: InForce) -> prometheus::Result<String> {
        self.sweep();
        // Held to the end, so that one scrape never sees another's half-done work.
        let routes = self.routes.lock();
        routes.values().for_each(|route| route.publish());
        self.rules.lock().values().for_each(|(rule, _)| rule.armed.set(0));
        in_force.armed.iter().for_each(|rule| rule.armed.set(1));
        self.families.breaker_state.reset();
        for (labels, is_in_state) in in_force.breakers {
            self.families.breaker_state.with_label_values(&labels).set(is_in_state.into());
        }
        for (at, gauge) in self.families.spool_gauges.iter().enumerate() {
            gauge.reset();
            in_force.spools.iter().for_each(|(labels, values)| gauge.with_label_values(labels).set(values[at]));
        }
        self.families.buffered.set(buffer::used() as i64);
        TextEncoder::new().encode_to_string(&self.families.registry.gather())
    }

    /// Runs as things are added too, so that memory stays bounded where nobody scrapes.
    fn sweep(&self) {
        let now = Instant::now();
        if let Some(mut next) = self.next_sweep.try_lock().filter(|next| **next <= now) {
            *next = now + SWEEP_INTERVAL;
            self.forget_old_proxies(now);
            self.forget_old_rules(now);
        }
    }

    /// A proxy holds a route for as long as it, or any exchange of it, lives.
    fn forget_old_proxies(&self, now: Instant) {
        let (mut routes, mut proxies) = (self.routes.lock(), self.proxies.lock());
        let in_use = routes.iter().filter(|(_, route)| Arc::strong_count(route) > 1);
        proxies.extend(in_use.map(|([proxy, _], _)| (proxy.clone(), now)));
        let old: BTreeSet<_> =
            proxies.extract_if(.., |_, last_used| now - *last_used >= RETENTION).map(|(proxy, _)| proxy).collect();
        if !old.is_empty() {
            routes.retain(|[proxy, _], _| !old.contains(proxy));
            self.families.forget(&old);
        }
    }

    fn forget_old_rules(&self, now: Instant) {
        self.rules.lock().retain(|labels, (meter, last_used)| {
            if Arc::strong_count(meter) > 1 {
                *last_used = now;
            }
            let keep = now - *last_used < RETENTION;
            if !keep {
                let _ = self.families.faults.remove_label_values(labels);
                let _ = self.families.faults_active.remove_label_values(labels);
                let _ = self.families.rule_armed.remove_label_values(labels);
            }
            keep
        });
    }
}

fn routes_of<'a>(routes: &'a Routes, proxy: &'a str) -> impl Iterator<Item = &'a Arc<RouteMeter>> {
    let from_first = routes.range([proxy.to_owned(), String::new()]..);
    from_first.take_while(move |([name, _], _)| name == proxy).map(|(_, route)| route)
}

impl GuardMeter {
    fn new(family: &IntCounterVec, proxy: &str, guard: &str, actions: &[&'static str]) -> GuardMeter {
        let counter = |action| family.with_label_values(&[proxy, guard, action]);
        GuardMeter { actions: actions.iter().map(|&action| (action, counter(action))).collect() }
    }

    pub fn count(&self, action: &str) {
        self.actions.iter().filter(|(name, _)| *name == action).for_each(|(_, counter)| counter.inc());
    }

    pub fn total(&self) -> u64 {
        self.actions.iter().map(|(_, counter)| counter.get()).sum()
    }
}

impl ProxyMeter {
    /// Counts a failure that no rule asked for.
    pub fn count_error(&self, cause: &'static str) {
        self.families.errors.with_label_values(&[self.name.as_str(), cause]).inc();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn sample(metrics: &Metrics, series: &str) -> Option<f64> {
        let text = metrics.scrape(InForce::default()).unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.rsplit(' ').next()?.parse().ok())
    }

    #[tokio::test(start_paused = true)]
    async fn starvation_shows_while_the_exchange_is_still_stuck() {
        let metrics = Metrics::new(2).unwrap();
        let route = metrics.route("p", "r");
        let mut stuck = Record::open(route.clone(), 0, false, Instant::now());
        advance(Duration::from_secs(1)).await;
        stuck.wait_on(Cause::Injected);
        let slow = Record::open(route, 1, false, Instant::now());
        advance(Duration::from_secs(3)).await;

        assert_eq!(sample(&metrics, "tarpit_in_flight{"), Some(2.0));
        assert_eq!(sample(&metrics, "tarpit_oldest_in_flight_seconds"), Some(4.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"injected\""), Some(3.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"upstream\""), Some(4.0));

        stuck.reach_upstream();
        stuck.finish(Outcome::Abandoned, Code::None, History::default());
        drop(slow);
        assert_eq!(sample(&metrics, "tarpit_in_flight{"), Some(0.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"injected\""), Some(3.0));
        assert_eq!(sample(&metrics, "tarpit_caller_gave_up_seconds_sum"), Some(4.0));
        assert_eq!(sample(&metrics, "tarpit_upstream_duration_seconds_sum"), Some(1.0));

        advance(Duration::from_secs(55)).await;
        assert_eq!(sample(&metrics, "tarpit_in_flight_peak"), Some(2.0));
        advance(Duration::from_secs(15)).await;
        assert_eq!(sample(&metrics, "tarpit_in_flight_peak"), Some(0.0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_streaming_exchange_is_stuck_only_while_a_fault_holds_it() {
        let metrics = Metrics::new(1).unwrap();
        let mut stream = Record::open(metrics.route("p", "r"), 0, true, Instant::now());
        advance(Duration::from_secs(9)).await;
        assert_eq!(sample(&metrics, "tarpit_oldest_in_flight_seconds"), Some(0.0));
        stream.wait_on(Cause::Injected);
        advance(Duration::from_secs(2)).await;
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"upstream\""), Some(0.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"injected\""), Some(2.0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_removed_proxy_leaves_no_series_after_an_hour() {
        let metrics = Metrics::new(1).unwrap();
        let [_kept, removed] = ["kept", "removed"].map(|name| {
            let route = metrics.route(name, "r");
            metrics.proxy(name).count_error("refused");
            metrics.guard(name, "g", &["retried"]);
            Record::open(route.clone(), 0, false, Instant::now()).finish(
                Outcome::Abandoned,
                Code::None,
                History::default(),
            );
            route
        });
        let series = |name| metrics.scrape(InForce::default()).unwrap().matches(&format!("\"{name}\"")).count();
        drop(removed);
        advance(RETENTION / 2).await;
        let all = series("removed");
        advance(RETENTION / 2).await;
        assert!(all > 0 && [series("kept"), series("removed")] == [all, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_removed_rule_is_reported_for_an_hour() {
        let metrics = Metrics::new(1).unwrap();
        metrics.rule("p", "r", "hang").fired.inc();
        assert_eq!(sample(&metrics, "tarpit_faults_total"), Some(1.0));
        advance(RETENTION).await;
        assert_eq!(sample(&metrics, "tarpit_faults_total"), None);
    }
}
