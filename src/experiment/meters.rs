//! What a running experiment adds to `/metrics`.

use std::time::Duration;

use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Result};

use crate::metrics::{DURATION_BUCKETS, Metrics};

pub struct Meters {
    requests: IntCounterVec,
    duration: HistogramVec,
    pub in_flight: IntGaugeVec,
    pub workers: IntGaugeVec,
    pub busy: IntGaugeVec,
    pub queue: IntGaugeVec,
    phase: IntGaugeVec,
}

pub struct LoadMeter {
    requests: [(&'static str, IntCounter); 3],
    duration: Histogram,
}

impl Meters {
    pub fn new(metrics: &Metrics) -> Result<Meters> {
        let gauge = |name, help, labels: &[&str]| metrics.register(IntGaugeVec::new(Opts::new(name, help), labels));
        let requests = Opts::new("load_requests_total", "Requests of the built-in load that have ended.");
        let duration =
            HistogramOpts::new("load_duration_seconds", "From when a request was due, for successes and timeouts.");
        Ok(Meters {
            requests: metrics.register(IntCounterVec::new(requests, &["load", "result"]))?,
            duration: metrics.register(HistogramVec::new(duration.buckets(DURATION_BUCKETS.to_vec()), &["load"]))?,
            in_flight: gauge("load_in_flight", "Requests of the built-in load that are waiting.", &["load"])?,
            workers: gauge("service_workers", "The size of a stand-in's pool.", &["service"])?,
            busy: gauge("service_busy_workers", "A stand-in's workers that are taken.", &["service"])?,
            queue: gauge("service_queue_depth", "Messages that wait for one of a stand-in's workers.", &["service"])?,
            phase: gauge("experiment_phase", "1 for the variant and phase that is running.", &["variant", "phase"])?,
        })
    }

    pub fn load(&self, name: &str) -> LoadMeter {
        let requests =
            ["ok", "timed_out", "failed"].map(|result| (result, self.requests.with_label_values(&[name, result])));
        LoadMeter { requests, duration: self.duration.with_label_values(&[name]) }
    }

    pub fn enter(&self, variant: &str, phase: &str) {
        self.phase.reset();
        self.phase.with_label_values(&[variant, phase]).set(1);
    }

    /// Resets the gauges when a variant ends.
    pub fn clear(&self) {
        [&self.in_flight, &self.workers, &self.busy, &self.queue, &self.phase].iter().for_each(|gauge| gauge.reset());
    }
}

impl LoadMeter {
    pub fn record(&self, result: &str, latency: Option<Duration>) {
        self.requests.iter().filter(|(label, _)| *label == result).for_each(|(_, counter)| counter.inc());
        latency.inspect(|latency| self.duration.observe(latency.as_secs_f64()));
    }
}
