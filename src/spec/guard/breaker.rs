//! The keys of `breaker`.

use std::fmt;
use std::time::Duration;

use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::{Percent, Time};

#[derive(Clone, PartialEq)]
pub struct Breaker {
    pub failure_rate: f64,
    pub slower_than: Option<Duration>,
    pub window: Duration,
    pub min_calls: u64,
    pub open_for: Duration,
}

impl Breaker {
    pub fn read(node: &Node) -> Result<Breaker, ConfigError> {
        let fields =
            node.fields_or_short("failure_rate", &["failure_rate", "slower_than", "window", "min_calls", "open_for"])?;
        let failure_rate = fields.read("failure_rate", units::share)?.unwrap_or(0.5);
        if failure_rate == 0.0 {
            return Err(fields.error("failure_rate", "at 0% the breaker would open without a failure: write more"));
        }
        Ok(Breaker {
            failure_rate,
            slower_than: fields.read("slower_than", units::period)?,
            window: fields.read("window", units::period)?.unwrap_or(Duration::from_secs(10)),
            min_calls: fields.read("min_calls", units::count)?.unwrap_or(10),
            open_for: fields.read("open_for", units::period)?.unwrap_or(Duration::from_secs(5)),
        })
    }
}

impl fmt::Display for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, window, open_for) = (Percent(self.failure_rate), Time(self.window), Time(self.open_for));
        write!(f, "breaker open for {open_for} when {rate} of at least {} calls in {window} fail", self.min_calls)?;
        self.slower_than.iter().try_for_each(|limit| write!(f, " or take over {}", Time(*limit)))
    }
}
