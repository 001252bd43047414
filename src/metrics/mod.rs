//! The registry, and the record of one exchange.
//!
//! Label values come from configuration or fixed sets, never from traffic, and handles are resolved when rules load.

mod evidence;
mod families;
mod flow;
mod kept;
mod level;
mod meters;
mod peak;
mod record;
mod route;
mod times;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use evidence::{Evidence, STUCK_AFTER};
pub use families::DURATION_BUCKETS;
use families::Families;
pub use flow::Plateau;
use kept::Kept;
pub use level::Level;
pub use meters::{GuardMeter, ProxyMeter, RuleMeter};
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{Histogram, TextEncoder};
pub use record::{Cause, Code, History, Outcome, Record, Silence};
pub use route::RouteMeter;
pub use times::Times;

use crate::net::{Instant, buffer};

/// A call that no fault holds is stuck only if it has also taken this many times as long as the median.
const SLOWER_THAN_USUAL: u32 = 5;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub struct Metrics {
    families: Arc<Families>,
    workers: usize,
    proxies: Mutex<Kept<String, Routes>>,
    /// By proxy, rule and fault.
    rules: Mutex<Kept<[String; 3], Arc<RuleMeter>>>,
    next_sweep: Mutex<Instant>,
    /// So that one scrape never sees another's half-done work. No change waits for it.
    scraping: Mutex<()>,
    refused_reloads: AtomicU64,
}

type Routes = BTreeMap<String, Arc<RouteMeter>>;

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
        let (proxies, rules) = (Mutex::new(Kept::new()), Mutex::new(Kept::new()));
        let (families, next_sweep) = (Arc::new(Families::new()?), Mutex::new(Instant::now()));
        Ok(Metrics {
            families,
            workers,
            proxies,
            rules,
            next_sweep,
            scraping: Mutex::default(),
            refused_reloads: 0.into(),
        })
    }

    pub fn proxy(&self, name: &str) -> ProxyMeter {
        self.proxies.lock().take_up(name.to_owned(), |_| Routes::new());
        self.sweep();
        ProxyMeter::new(&self.families, name)
    }

    pub fn route(&self, proxy: &str, route: &str) -> Arc<RouteMeter> {
        let mut proxies = self.proxies.lock();
        let routes = proxies.take_up(proxy.to_owned(), |_| Routes::new());
        let flow = routes.values().next().map(|sibling| sibling.flow.clone()).unwrap_or_default();
        let create = || RouteMeter::new(self.families.clone(), [proxy, route].map(str::to_owned), self.workers, flow);
        routes.entry(route.to_owned()).or_insert_with(|| create().into()).clone()
    }

    pub fn rule(&self, proxy: &str, rule: &str, fault: &str) -> Arc<RuleMeter> {
        self.sweep();
        let labels = [proxy, rule, fault].map(str::to_owned);
        self.rules.lock().take_up(labels, |labels| RuleMeter::new(&self.families, labels).into()).clone()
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
        self.refused_reloads.store(if succeeded { 0 } else { self.refused_reloads() + 1 }, Relaxed);
    }

    /// Since the last that was applied.
    pub fn refused_reloads(&self) -> u64 {
        self.refused_reloads.load(Relaxed)
    }

    pub fn set_config_hash(&self, hash: &str) {
        self.families.config.reset();
        self.families.config.with_label_values(&[hash]).set(1);
    }

    pub fn totals(&self, proxy: &str) -> Totals {
        let mut totals = Totals::default();
        self.routes_of(proxy).iter().for_each(|route| route.add_to(&mut totals));
        totals
    }

    /// The most exchanges that were in flight at a proxy since the last call.
    pub fn take_peak(&self, proxy: &str) -> u64 {
        self.routes_of(proxy).first().map_or(0, |route| route.flow.in_flight.take().1)
    }

    pub fn evidence(&self, proxy: &str) -> Evidence {
        let (mut evidence, routes, now) = (Evidence::default(), self.routes_of(proxy), Instant::now());
        routes.iter().for_each(|route| route.add_good(&mut evidence.good));
        let patience = STUCK_AFTER.max(evidence.good.quantile(0.5) * SLOWER_THAN_USUAL);
        for route in &routes {
            let trouble = route.trouble(patience, now);
            if let (0, lost @ 1..) = (trouble.faulted, trouble.lost.count()) {
                evidence.unfaulted_losses.push((route.name().to_owned(), lost));
            }
            evidence.trouble.merge(&trouble);
        }
        let is_troubled_now = evidence.trouble.last_fault.max(evidence.trouble.last_loss) == Some(now);
        let crowd = routes.first().map(|route| route.flow.read(now, is_troubled_now));
        Evidence { crowd: crowd.unwrap_or_default(), ..evidence }
    }

    /// From now on, evidence is about what comes next. What is known of good calls stays.
    pub fn forget_trouble(&self) {
        self.all_routes().iter().for_each(|route| route.forget_trouble());
    }

    pub fn forget_evidence(&self) {
        self.forget_trouble();
        self.all_routes().iter().for_each(|route| route.forget_good_calls());
    }

    /// Everything, in Prometheus's text format.
    pub fn scrape(&self, in_force: InForce) -> prometheus::Result<String> {
        self.sweep();
        let _alone = self.scraping.lock();
        self.all_routes().iter().for_each(|route| route.publish());
        self.rules.lock().all().for_each(|rule| rule.armed.set(0));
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
            // A proxy holds a route for as long as it, or any exchange of it, lives.
            let (mut proxies, mut rules) = (self.proxies.lock(), self.rules.lock());
            self.families.forget_proxies(&proxies.expire(now, |routes| routes.values().any(is_shared)));
            rules.expire(now, is_shared).iter().for_each(|labels| self.families.forget_rule(labels));
        }
    }

    fn all_routes(&self) -> Vec<Arc<RouteMeter>> {
        self.proxies.lock().all().flat_map(Routes::values).cloned().collect()
    }

    fn routes_of(&self, proxy: &str) -> Vec<Arc<RouteMeter>> {
        self.proxies.lock().get(proxy).into_iter().flat_map(Routes::values).cloned().collect()
    }
}

fn is_shared<T>(meter: &Arc<T>) -> bool {
    Arc::strong_count(meter) > 1
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::kept::RETENTION;
    use super::*;

    fn sample(metrics: &Metrics, series: &str) -> Option<f64> {
        let text = metrics.scrape(InForce::default()).unwrap();
        text.lines().find_map(|line| line.strip_prefix(series)?.rsplit(' ').next()?.parse().ok())
    }

    #[tokio::test(start_paused = true)]
    async fn starvation_shows_while_the_exchange_is_still_stuck() {
        let metrics = Metrics::new(2).unwrap();
        let route = metrics.route("p", "r");
        let mut stuck = Record::open(route.clone(), 0, Silence::Waiting, Instant::now());
        advance(Duration::from_secs(1)).await;
        stuck.wait_on(Cause::Injected);
        let slow = Record::open(route, 1, Silence::Waiting, Instant::now());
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
        let mut stream = Record::open(metrics.route("p", "r"), 0, Silence::Streaming, Instant::now());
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
            Record::open(route.clone(), 0, Silence::Waiting, Instant::now()).finish(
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
        advance(RETENTION).await;
        assert!(all > 0 && [series("kept"), series("removed")] == [all, 0]);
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
