//! `delay`: everything arrives later, by a fixed or random time.

use std::fmt;
use std::time::Duration;

use rand::{Rng, RngExt};
use rand_distr::StandardNormal;

use super::{Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Fields, Node};
use crate::units;
use crate::units::{MAX_DURATION, Time};

const KEYS: [&str; 7] = ["by", "min", "max", "mean", "stddev", "p50", "p99"];
/// The standard normal distribution's 99th percentile.
const Z_99: f64 = 2.326_347_874;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    Fixed(Duration),
    Uniform {
        min: Duration,
        max: Duration,
    },
    /// Uniform around `mean`, where a draw below zero is no delay.
    Jitter {
        mean: Duration,
        jitter: Duration,
    },
    Normal {
        mean: Duration,
        stddev: Duration,
    },
    LogNormal {
        p50: Duration,
        p99: Duration,
    },
}

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "by", &[&KEYS, Point::KEYS])?;
    Ok((Point::read(&fields, Stage::Request, protocol)?, Step::Delay(Latency::from_fields(&fields)?)))
}

impl Latency {
    /// A time, or the keys of a distribution.
    pub fn read(node: &Node) -> Result<Latency, ConfigError> {
        Latency::from_fields(&node.fields_or_short("by", &KEYS)?)
    }

    fn from_fields(fields: &Fields) -> Result<Latency, ConfigError> {
        let mut given = Vec::new();
        for key in KEYS {
            given.extend(fields.read(key, units::duration)?.map(|time| (key, time)));
        }
        match given[..] {
            [("by", by)] => Ok(Latency::Fixed(by)),
            [("min", min), ("max", max)] if min > max => Err(fields.error("max", "`max` is below `min`: swap them")),
            [("min", min), ("max", max)] => Ok(Latency::Uniform { min, max }),
            [("mean", mean), ("stddev", stddev)] => Ok(Latency::Normal { mean, stddev }),
            [("p50", Duration::ZERO), ("p99", _)] => Err(fields.error("p50", "`p50` must be more than zero")),
            [("p50", p50), ("p99", p99)] if p50 > p99 => Err(fields.error("p99", "`p99` is below `p50`: swap them")),
            [("p50", p50), ("p99", p99)] => Ok(Latency::LogNormal { p50, p99 }),
            _ => Err(fields
                .error("", "give the time as `by`, or `min` and `max`, or `mean` and `stddev`, or `p50` and `p99`")),
        }
    }

    pub fn sample(&self, rng: &mut impl Rng) -> Duration {
        let seconds = match *self {
            Latency::Fixed(by) => return by,
            Latency::Uniform { min, max } => return min + (max - min).mul_f64(rng.random()),
            Latency::Jitter { mean, jitter } => {
                return (mean + jitter.mul_f64(2.0 * rng.random::<f64>())).saturating_sub(jitter);
            }
            Latency::Normal { mean, stddev } => {
                mean.as_secs_f64() + stddev.as_secs_f64() * rng.sample::<f64, _>(StandardNormal)
            }
            Latency::LogNormal { p50, p99 } => {
                p50.as_secs_f64() * p99.div_duration_f64(p50).powf(rng.sample::<f64, _>(StandardNormal) / Z_99)
            }
        };
        Duration::from_secs_f64(seconds.clamp(0.0, MAX_DURATION.as_secs_f64()))
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Latency::Fixed(by) => Time(by).fmt(f),
            Latency::Uniform { min, max } => write!(f, "{} to {}", Time(min), Time(max)),
            Latency::Jitter { mean, jitter } => write!(f, "{} give or take {}", Time(mean), Time(jitter)),
            Latency::Normal { mean, stddev } => write!(f, "mean {} stddev {}", Time(mean), Time(stddev)),
            Latency::LogNormal { p50, p99 } => write!(f, "p50 {} p99 {}", Time(p50), Time(p99)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::Xoshiro256PlusPlus;

    use super::*;

    #[test]
    fn each_distribution_has_the_percentiles_that_it_names() {
        let ms = Duration::from_millis;
        for (latency, expected) in [
            (Latency::Fixed(ms(7)), [7.0, 7.0]),
            (Latency::Jitter { mean: ms(30), jitter: ms(50) }, [30.0, 79.0]),
            (Latency::Uniform { min: ms(100), max: ms(200) }, [150.0, 199.0]),
            (Latency::Normal { mean: ms(100), stddev: ms(20) }, [100.0, 146.5]),
            (Latency::LogNormal { p50: ms(80), p99: ms(900) }, [80.0, 900.0]),
        ] {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
            let mut samples: Vec<_> = (0..100_000).map(|_| latency.sample(&mut rng)).collect();
            samples.sort();
            for (rank, expected) in [50_000, 99_000].into_iter().zip(expected) {
                let found = samples[rank].as_secs_f64() * 1e3;
                assert!((found / expected - 1.0).abs() < 0.03, "{latency}: {found} for {expected}");
            }
        }
    }
}
