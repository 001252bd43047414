//! Every metric's name, labels and help text.

use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    Result,
};

pub const DURATION_BUCKETS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.125, 0.175, 0.25, 0.35, 0.5, 0.75, 1.0, 1.25,
    1.75, 2.5, 3.5, 5.0, 7.5, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0,
];
/// Each bound lies just above a common timeout, since a caller leaves a moment before or after its own.
const GAVE_UP_BUCKETS: &[f64] =
    &[0.055, 0.11, 0.22, 0.275, 0.55, 1.1, 2.2, 3.3, 5.5, 11.0, 16.5, 22.0, 33.0, 66.0, 132.0, 330.0, 660.0];
const LATENESS_BUCKETS: &[f64] = &[0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1.0];

pub struct Families {
    pub registry: Registry,
    pub requests: IntCounterVec,
    pub request_duration: HistogramVec,
    pub upstream_duration: HistogramVec,
    pub gave_up: HistogramVec,
    pub in_flight: IntGaugeVec,
    pub in_flight_peak: IntGaugeVec,
    pub oldest: GaugeVec,
    pub blocked: CounterVec,
    pub faults: IntCounterVec,
    pub faults_active: IntGaugeVec,
    pub rule_armed: IntGaugeVec,
    pub guard_actions: IntCounterVec,
    pub breaker_state: IntGaugeVec,

    pub connections: IntGaugeVec,
    pub bytes: IntCounterVec,
    pub errors: IntCounterVec,
    pub buffered: IntGauge,
    pub timer_lateness: Histogram,
    pub reloads: IntCounterVec,
    pub config: IntGaugeVec,
}

impl Families {
    pub fn new() -> Result<Families> {
        let registry = Registry::new_custom(Some("tarpit".into()), None)?;
        let (route, rule) = (&["proxy", "route"], &["proxy", "rule", "fault"]);
        let counter = |name, help, labels: &[&str]| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help, labels: &[&str]| add(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let buckets = |name, help, bounds: &[f64]| HistogramOpts::new(name, help).buckets(bounds.to_vec());
        let histogram = |name, help, bounds| add(&registry, HistogramVec::new(buckets(name, help, bounds), route));

        let oldest = Opts::new("oldest_in_flight_seconds", "Age of the longest-stuck exchange.");
        let blocked =
            Opts::new("blocked_seconds_total", "Time that callers have waited. Its rate is the number waiting.");
        let lateness = buckets("timer_lateness_seconds", "How late timers fired.", LATENESS_BUCKETS);
        let families = Families {
            requests: counter("requests_total", "Exchanges that have ended.", &["proxy", "route", "outcome", "code"])?,
            request_duration: histogram(
                "request_duration_seconds",
                "Duration as the caller saw it.",
                DURATION_BUCKETS,
            )?,
            upstream_duration: histogram(
                "upstream_duration_seconds",
                "Duration without injected time.",
                DURATION_BUCKETS,
            )?,
            gave_up: histogram("caller_gave_up_seconds", "How long callers waited before leaving.", GAVE_UP_BUCKETS)?,
            in_flight: gauge("in_flight", "Exchanges in flight now.", route)?,
            in_flight_peak: gauge("in_flight_peak", "Most exchanges in flight during the last minute.", route)?,
            oldest: add(&registry, GaugeVec::new(oldest, route))?,
            blocked: add(&registry, CounterVec::new(blocked, &["proxy", "route", "cause"]))?,
            faults: counter("faults_total", "Times that a rule's fault took effect.", rule)?,
            faults_active: gauge("faults_active", "Exchanges or connections that a rule is acting on now.", rule)?,
            rule_armed: gauge("rule_armed", "1 while a rule can fire.", rule)?,
            guard_actions: counter(
                "guard_actions_total",
                "Times that a guard stepped in.",
                &["proxy", "guard", "action"],
            )?,
            breaker_state: gauge(
                "breaker_state",
                "1 for the state that a breaker is in.",
                &["proxy", "guard", "state"],
            )?,

            connections: gauge("connections_open", "Open connections from callers.", &["proxy"])?,
            bytes: counter("bytes_total", "Bytes read from callers and written to them.", &["proxy", "direction"])?,
            errors: counter("connection_errors_total", "Failures that no rule asked for.", &["proxy", "cause"])?,
            buffered: add(&registry, IntGauge::new("buffered_bytes", "Bytes held against --max-buffer."))?,
            timer_lateness: add(&registry, Histogram::with_opts(lateness))?,
            reloads: counter("config_reloads_total", "Attempts to apply changed files.", &["result"])?,
            config: gauge("config_info", "A hash of the configuration in force.", &["hash"])?,
            registry,
        };
        // A counter that appears with its first event hides that event from `increase()`.
        for result in ["success", "failure"] {
            families.reloads.with_label_values(&[result]);
        }
        Ok(families)
    }
}

pub fn add<C: Collector + Clone + 'static>(registry: &Registry, collector: Result<C>) -> Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}
