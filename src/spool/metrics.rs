//! The metrics of all spools.

use prometheus::{GaugeVec, IntCounterVec, Opts};

use super::handle::Spool;
use super::store::Levels;
use crate::metrics::Metrics;

const GAUGES: [(&str, &str); 6] = [
    ("spool_depth", "Messages that wait to be delivered."),
    ("spool_stranded_messages", "Messages and replies that are held for another upstream or reply_to."),
    ("spool_replies_waiting", "Replies that wait to be posted."),
    ("spool_dead_messages", "Messages and replies that ran out of tries or time, and are kept."),
    ("spool_size_bytes", "In use of the spool's max_size."),
    ("spool_oldest_age_seconds", "Age of the oldest message that waits, or whose reply does."),
];

pub struct SpoolMetrics {
    pub deliveries: IntCounterVec,
    gauges: Vec<GaugeVec>,
}

impl SpoolMetrics {
    pub fn new(metrics: &Metrics) -> prometheus::Result<SpoolMetrics> {
        let deliveries = Opts::new("spool_deliveries_total", "Tries at stored messages and their replies.");
        let gauge = |(name, help)| metrics.register(GaugeVec::new(Opts::new(name, help), &["proxy", "guard"]));
        Ok(SpoolMetrics {
            deliveries: metrics.register(IntCounterVec::new(deliveries, &["proxy", "guard", "result"]))?,
            gauges: GAUGES.into_iter().map(gauge).collect::<Result<_, _>>()?,
        })
    }

    pub fn publish(&self, spools: &[Spool]) {
        self.gauges.iter().for_each(GaugeVec::reset);
        for spool in spools {
            let Levels { waiting, stranded, replying, dead, bytes, oldest_seconds, .. } = spool.levels();
            let values = [waiting, stranded, replying, dead, bytes].map(|count| count as f64);
            for (gauge, value) in self.gauges.iter().zip(values.into_iter().chain([oldest_seconds])) {
                gauge.with_label_values(&[&spool.proxy, &spool.name]).set(value);
            }
        }
    }
}
