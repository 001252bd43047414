//! The registry, the record of one exchange, and the evidence for findings.
//!
//! Label values come from configuration or fixed sets, never from traffic, and handles are resolved when rules load.

mod evidence;
mod expiring;
mod families;
mod flow;
mod in_flight;
mod level;
mod meters;
mod peak;
mod record;
mod route;
mod series;
mod times;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use evidence::{Evidence, STUCK_AFTER};
use expiring::ExpiringMap;
pub use families::DURATION_BUCKETS;
use families::Families;
pub use flow::Plateau;
pub use in_flight::InFlight;
pub use level::Level;
pub use meters::{GuardMeter, ProxyMeter, RuleMeter};
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{Histogram, IntCounterVec, TextEncoder};
pub use record::{Cause, Code, Details, Outcome, Record, Silence};
pub use route::RouteMeter;
use series::Series;
pub use times::Times;

use crate::net::{Instant, buffer};

/// A call that no fault holds is stuck only if it has also taken this many times as long as the median.
const SLOWER_THAN_USUAL: u32 = 5;
/// How many removed meters are still reported. A route takes 8 KB of a scrape, and a rule or guard about 300 bytes.
const MAX_REMOVED_ROUTES: usize = 100;
const MAX_REMOVED_RULES: usize = 1_000;

pub struct Metrics {
    families: Arc<Families>,
    workers: usize,
    proxies: Mutex<ExpiringMap<Series>>,
    routes: Mutex<ExpiringMap<RouteMeter>>,
    rules: Mutex<ExpiringMap<RuleMeter>>,
    guards: Mutex<ExpiringMap<Series>>,
    /// So that one scrape never sees another's half-done work. No change waits for it.
    scraping: Mutex<()>,
    refused_reloads: AtomicU64,
}

/// What only the owner of the rules and guards knows, at the time of a scrape.
#[derive(Default)]
pub struct InForce<'a> {
    pub armed: Vec<&'a RuleMeter>,
    /// The proxy, guard and state, and whether the breaker is in it.
    pub breakers: Vec<([&'a str; 3], bool)>,
    /// Sets the gauges of a higher layer.
    pub publish: Option<&'a dyn Fn()>,
}

/// A proxy's exchanges, over all its routes.
#[derive(Clone, Default)]
pub struct Totals {
    pub in_flight: u64,
    /// Exchanges in flight for over a second, except streaming ones.
    pub stuck: u64,
    /// Exchanges that a fault has stopped, or that are stuck and have taken twice as long as any that was served.
    pub overdue: u64,
    /// The age of the oldest exchange in flight, except streaming ones.
    pub oldest: Duration,
    pub by_outcome: BTreeMap<Outcome, u64>,
    /// Served with a status that is not an error.
    pub good: u64,
    /// The count and total seconds of the exchanges that have ended.
    pub caller: (u64, f64),
    /// The count and total seconds of the exchanges that were sent upstream, without injected time.
    pub upstream: (u64, f64),
}

impl Metrics {
    pub fn new(workers: usize) -> prometheus::Result<Metrics> {
        Ok(Metrics {
            families: Arc::new(Families::new()?),
            workers,
            proxies: ExpiringMap::new(MAX_REMOVED_ROUTES).into(),
            routes: ExpiringMap::new(MAX_REMOVED_ROUTES).into(),
            rules: ExpiringMap::new(MAX_REMOVED_RULES).into(),
            guards: ExpiringMap::new(MAX_REMOVED_RULES).into(),
            scraping: Mutex::default(),
            refused_reloads: 0.into(),
        })
    }

    pub fn proxy(&self, name: &str) -> ProxyMeter {
        ProxyMeter::new(self.series(&self.proxies, &[name]))
    }

    pub fn route(&self, proxy: &str, route: &str) -> Arc<RouteMeter> {
        let (mut routes, labels) = (self.routes.lock(), [proxy, route]);
        let flow = routes.of_proxy(proxy).next().map(|sibling| sibling.flow.clone()).unwrap_or_default();
        routes.get_or_insert(&labels, || RouteMeter::new(Series::new(&self.families, &labels), self.workers, flow))
    }

    pub fn rule(&self, proxy: &str, rule: &str, fault: &str) -> Arc<RuleMeter> {
        let labels = [proxy, rule, fault];
        self.rules.lock().get_or_insert(&labels, || RuleMeter::new(Series::new(&self.families, &labels)))
    }

    pub fn guard(&self, proxy: &str, guard: &str, actions: &[&'static str]) -> GuardMeter {
        self.guard_in(&self.families.guard_actions, proxy, guard, actions)
    }

    /// Counts a guard's `results` in a family of a higher layer, whose labels are the proxy, the guard and the result.
    pub fn guard_in(&self, family: &IntCounterVec, proxy: &str, guard: &str, results: &[&'static str]) -> GuardMeter {
        GuardMeter::new(self.series(&self.guards, &[proxy, guard]), family, results)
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
        self.refused_reloads.store(if succeeded { 0 } else { self.refused_reloads() + 1 }, Relaxed);
    }

    /// The reloads refused since the last successful one.
    pub fn refused_reloads(&self) -> u64 {
        self.refused_reloads.load(Relaxed)
    }

    pub fn set_config_hash(&self, hash: &str) {
        self.families.config.reset();
        self.families.config.with_label_values(&[hash]).set(1);
    }

    pub fn totals(&self, proxy: &str) -> Totals {
        let routes = self.routes.lock();
        let expired = routes.of_proxy(proxy).next().map(|route| route.flow.of_expired_routes.lock().clone());
        let mut totals = expired.unwrap_or_default();
        routes.of_proxy(proxy).for_each(|route| route.add_to(&mut totals));
        totals
    }

    /// The most exchanges that were in flight at a proxy since the last call.
    pub fn take_peak(&self, proxy: &str) -> u64 {
        self.routes_of(proxy).first().map_or(0, |route| route.flow.in_flight.take().1)
    }

    pub fn evidence(&self, proxy: &str) -> Evidence {
        let (mut evidence, routes, now) = (Evidence::default(), self.routes_of(proxy), Instant::now());
        routes.iter().for_each(|route| route.add_good(&mut evidence.good));
        let timeout = STUCK_AFTER.max(evidence.good.quantile(0.5) * SLOWER_THAN_USUAL);
        for route in &routes {
            let failures = route.failures(timeout, now);
            if let (0, lost @ 1..) = (failures.faulted, failures.lost.count()) {
                evidence.unfaulted_losses.push((route.name().to_owned(), lost));
            }
            evidence.failures.merge(&failures);
        }
        let is_affected_now = evidence.failures.last_fault.max(evidence.failures.last_loss) == Some(now);
        let concurrency = routes.first().map(|route| route.flow.read(now, is_affected_now));
        Evidence { concurrency: concurrency.unwrap_or_default(), ..evidence }
    }

    /// Resets the evidence about failures, and keeps the latency of good calls.
    pub fn forget_failures(&self) {
        self.all_routes().iter().for_each(|route| route.forget_failures());
    }

    pub fn forget_evidence(&self) {
        self.forget_failures();
        self.all_routes().iter().for_each(|route| route.forget_good_calls());
    }

    /// Everything, in Prometheus's text format.
    pub fn scrape(&self, in_force: InForce) -> prometheus::Result<String> {
        let _alone = self.scraping.lock();
        [&self.proxies, &self.guards].iter().for_each(|meters| meters.lock().sweep());
        self.routes.lock().sweep();
        self.rules.lock().sweep();
        self.all_routes().iter().for_each(|route| route.publish());
        self.rules.lock().all().for_each(|rule| rule.armed.set(0));
        in_force.armed.iter().for_each(|rule| rule.armed.set(1));
        self.families.breaker_state.reset();
        for (labels, is_in_state) in in_force.breakers {
            self.families.breaker_state.with_label_values(&labels).set(is_in_state.into());
        }
        in_force.publish.inspect(|publish| publish());
        self.families.buffered.set(buffer::Charge::total() as i64);
        TextEncoder::new().encode_to_string(&self.families.registry.gather())
    }

    fn series(&self, meters: &Mutex<ExpiringMap<Series>>, labels: &[&str]) -> Arc<Series> {
        meters.lock().get_or_insert(labels, || Series::new(&self.families, labels))
    }

    fn all_routes(&self) -> Vec<Arc<RouteMeter>> {
        self.routes.lock().all().cloned().collect()
    }

    fn routes_of(&self, proxy: &str) -> Vec<Arc<RouteMeter>> {
        self.routes.lock().of_proxy(proxy).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::expiring::RETENTION;
    use super::*;

    fn begin(route: Arc<RouteMeter>, worker: usize, silence: Silence) -> InFlight {
        InFlight::begin(route, worker, Record::new(([127, 0, 0, 1], 1).into(), silence, Instant::now()))
    }

    fn sample(metrics: &Metrics, series: &str) -> Option<f64> {
        let text = metrics.scrape(InForce::default()).unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.rsplit(' ').next()?.parse().ok())
    }

    #[tokio::test(start_paused = true)]
    async fn starvation_shows_while_the_exchange_is_still_stuck() {
        let metrics = Metrics::new(2).unwrap();
        let route = metrics.route("p", "r");
        let mut stuck = begin(route.clone(), 0, Silence::Waiting);
        advance(Duration::from_secs(1)).await;
        stuck.wait_on(Cause::Injected, false);
        let slow = begin(route, 1, Silence::Waiting);
        advance(Duration::from_secs(3)).await;

        assert_eq!(sample(&metrics, "tarpit_in_flight{"), Some(2.0));
        assert_eq!(sample(&metrics, "tarpit_oldest_in_flight_seconds"), Some(4.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"injected\""), Some(3.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"upstream\""), Some(4.0));

        stuck.record.reached_upstream = true;
        stuck.finish(Outcome::Abandoned, Code::None);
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
    async fn a_stopped_exchange_is_overdue_at_once_and_a_slow_one_only_when_unusually_so() {
        let metrics = Metrics::new(1).unwrap();
        let [mut served, _slow, mut hung] = [(); 3].map(|()| begin(metrics.route("p", "r"), 0, Silence::Waiting));
        hung.wait_on(Cause::Injected, true);
        assert_eq!(metrics.totals("p").overdue, 1);
        advance(Duration::from_secs(2)).await;
        served.finish(Outcome::Forwarded, Code::Http(200));
        assert_eq!((metrics.totals("p").overdue, metrics.totals("p").stuck), (1, 2));
        advance(Duration::from_secs(3)).await;
        assert_eq!(metrics.totals("p").overdue, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stopped_exchange_is_not_overdue_while_a_known_timer_will_end_it() {
        let metrics = Metrics::new(1).unwrap();
        let stopped = || {
            let mut exchange = begin(metrics.route("p", "r"), 0, Silence::Waiting);
            exchange.wait_on(Cause::Injected, true);
            exchange
        };
        let mut first = stopped();
        advance(Duration::from_millis(200)).await;
        first.finish(Outcome::Guarded, Code::Http(504));
        let _second = stopped();
        for overdue in [0, 1] {
            advance(Duration::from_millis(200)).await;
            assert_eq!(metrics.totals("p").overdue, overdue);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_streaming_exchange_is_stuck_only_while_a_fault_holds_it() {
        let metrics = Metrics::new(1).unwrap();
        let mut stream = begin(metrics.route("p", "r"), 0, Silence::Streaming);
        advance(Duration::from_secs(9)).await;
        assert_eq!(sample(&metrics, "tarpit_oldest_in_flight_seconds"), Some(0.0));
        stream.wait_on(Cause::Injected, false);
        advance(Duration::from_secs(2)).await;
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"upstream\""), Some(0.0));
        assert_eq!(sample(&metrics, "tarpit_blocked_seconds_total{cause=\"injected\""), Some(2.0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_removed_proxy_leaves_no_series_after_an_hour() {
        let metrics = Metrics::new(1).unwrap();
        let [_kept, removed] = ["kept", "removed"].map(|name| {
            let route = metrics.route(name, "r");
            let meters = (metrics.proxy(name), metrics.guard(name, "g", &["retried"]));
            meters.0.count_error("refused");
            begin(route.clone(), 0, Silence::Waiting).finish(Outcome::Abandoned, Code::None);
            (route, meters)
        });
        let series = |name| metrics.scrape(InForce::default()).unwrap().matches(&format!("\"{name}\"")).count();
        drop(removed);
        advance(RETENTION / 2).await;
        let all = series("removed");
        advance(RETENTION).await;
        assert!(all > 0 && [series("kept"), series("removed")] == [all, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn churn_leaves_a_bounded_scrape_and_whole_totals() {
        let metrics = Metrics::new(1).unwrap();
        let _other = metrics.route("p", "other");
        for name in (0..3_000).map(|n| format!("test_{n}")) {
            let _meters = (metrics.proxy(&name), metrics.rule("p", &name, "hang"), metrics.guard("p", &name, &["a"]));
            let mut record = begin(metrics.route("p", &name), 0, Silence::Waiting);
            record.finish(Outcome::Forwarded, Code::None);
            advance(Duration::from_millis(1)).await;
        }
        let scrape = metrics.scrape(InForce::default()).unwrap();
        assert!(scrape.len() < 1_500_000 && scrape.contains("route=\"test_2999\"") && !scrape.contains("\"test_9\""));
        assert_eq!(metrics.totals("p").good, 3_000);
    }

    #[tokio::test(start_paused = true)]
    async fn a_removed_rule_is_reported_for_an_hour() {
        let metrics = Metrics::new(1).unwrap();
        let rule = metrics.rule("p", "r", "hang");
        advance(RETENTION * 2).await;
        rule.fired.inc();
        drop(rule);
        assert_eq!(sample(&metrics, "tarpit_faults_total"), Some(1.0));
        advance(RETENTION).await;
        assert_eq!(sample(&metrics, "tarpit_faults_total"), None);
    }
}
