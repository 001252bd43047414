//! What one proxy's evidence says about its caller.

use std::time::Duration;

use super::finding::Finding;
use super::{millis, show};
use crate::metrics::{Evidence, Plateau, STUCK_AFTER, Times};

/// Fewer calls than this prove nothing.
pub(super) const ENOUGH: u64 = 3;
/// Waits within this share of their median were ended by the same timer, if most waits are.
const SAME_TIMER: f64 = 0.1;
/// Calls that all end within this time may have ended with their process.
const ONE_MOMENT: Duration = Duration::from_millis(100);
/// A shorter wait is no sign that a timer is missing.
const LONG_WAIT: Duration = Duration::from_secs(2);
/// A lull in which this many calls were to be expected is no accident.
const MISSED_CALLS: u32 = 6;
const AMPLIFIED: f64 = 1.05;

#[derive(Clone, Default)]
pub struct Hop {
    pub name: String,
    pub evidence: Evidence,
    /// A rule has acted here, perhaps on no call that tarpit saw, as an outage does.
    pub has_fault: bool,
    /// The shortest timeout guard that covers all of the hop's calls.
    pub guard_timer: Option<Duration>,
    /// The hops that its upstream calls. `None` if that is not known.
    pub callees: Option<Vec<String>>,
    /// Whether the upstream itself counts the work that it did for callers who had left.
    pub counts_waste: bool,
}

/// What ends a call that gets no answer.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Caller(Duration),
    Guard(Duration),
    /// No timer ended the calls within this time.
    Beyond(Duration),
}

impl Limit {
    pub fn time(self) -> Duration {
        let (Limit::Caller(time) | Limit::Guard(time) | Limit::Beyond(time)) = self;
        time
    }
}

impl Hop {
    pub fn is_faulted(&self) -> bool {
        self.has_fault || self.evidence.failures.faulted > 0
    }

    pub fn is_affected(&self) -> bool {
        self.is_faulted()
            || matches!(self.limit(), Some(Limit::Caller(_) | Limit::Guard(_)))
            || self.evidence.failures.retries >= ENOUGH
    }

    pub(super) fn limit(&self) -> Option<Limit> {
        let failures = &self.evidence.failures;
        let (longest, gave_up) = (failures.lost.quantile(1.0), failures.gave_up.count());
        match (usual(&failures.gave_up).filter(|_| self.gives_up_over_time()), usual(&failures.timed_out)) {
            (Some(time), _) if gave_up >= failures.timed_out.count() => Some(Limit::Caller(time)),
            (_, Some(time)) => Some(Limit::Guard(time)),
            _ if longest < LONG_WAIT || failures.timed_out.count() > 0 || self.gives_up_over_time() => None,
            _ => (gave_up == 0 || gave_up >= ENOUGH).then_some(Limit::Beyond(longest)),
        }
    }

    fn gives_up_over_time(&self) -> bool {
        self.evidence.failures.giving_up.0.is_some_and(|(first, last)| last - first > ONE_MOMENT)
    }

    pub(super) fn plateau(&self) -> Option<Plateau> {
        let Evidence { concurrency, good, .. } = &self.evidence;
        let is_unusual = |plateau: &Plateau| plateau.length > STUCK_AFTER.max(good.quantile(0.5) * 5);
        concurrency.plateau.filter(|plateau| {
            plateau.level > 1
                && concurrency.arrivals >= 2 * plateau.level
                && plateau.length > concurrency.gap * MISSED_CALLS
                && (plateau.is_affected || is_unusual(plateau))
        })
    }

    pub(super) fn pool_size(&self, traffic_goes_on: bool) -> Option<Finding> {
        let (Plateau { level, length, has_refilled, .. }, name) = (self.plateau()?, &self.name);
        let text = format!(
            "Calls in flight to `{name}` levelled off at {level}, and no new one came for {}. That is the size of \
             its callers' pools together, or of one further out{}.",
            show(length),
            if has_refilled || traffic_goes_on { "" } else { ", unless the traffic itself had paused" },
        );
        Some(Finding::new("pool_size", name, text, &[("size", level as f64), ("lull_ms", millis(length))]))
    }

    pub(super) fn timeout(&self) -> Option<Finding> {
        let (name, failures) = (&self.name, &self.evidence.failures);
        match self.limit()? {
            Limit::Caller(time) => {
                let (count, longest) = (near(&failures.gave_up, time), failures.lost.quantile(1.0));
                let others = (longest > time * 2)
                    .then(|| format!(" Not every call has that timer: one waited {}.", show(longest)));
                let text = format!(
                    "The caller of `{name}` gives up after {}, as it did on {count} calls.{}",
                    show(time),
                    others.unwrap_or_default()
                );
                Some(Finding::new("timeout", name, text, &[("timeout_ms", millis(time)), ("calls", count as f64)]))
            }
            Limit::Beyond(time) => {
                let text = match failures.gave_up.count() {
                    0 => format!(
                        "The caller of `{name}` has no timer under {}: it waited that long, and never gave up.",
                        show(time)
                    ),
                    _ => format!(
                        "The caller of `{name}` showed no timer under {}: it waited that long, and then left all its \
                         calls at once, as a program does when it ends.",
                        show(time)
                    ),
                };
                let evidence = [("waited_ms", millis(time)), ("calls", failures.lost.count() as f64)];
                Some(Finding::new("no_timeout", name, text, &evidence))
            }
            Limit::Guard(_) => None,
        }
    }

    pub(super) fn retries(&self) -> Option<Finding> {
        let (name, retries, calls) =
            (&self.name, self.evidence.failures.retries, self.evidence.failures.retrying.count());
        let factor = 1.0 + retries as f64 / calls.max(1) as f64;
        let text = format!(
            "Retries multiplied the calls to `{name}` by {factor:.1}: {retries} more attempts for {calls} calls."
        );
        let evidence = [("factor", factor), ("calls", calls as f64), ("retries", retries as f64)];
        (retries >= ENOUGH && factor >= AMPLIFIED).then(|| Finding::new("retry_amplification", name, text, &evidence))
    }

    pub(super) fn left_behind(&self) -> Option<Finding> {
        let (name, failures) = (&self.name, &self.evidence.failures);
        let left = failures.left_behind;
        let text = format!(
            "{left} calls had reached `{name}` when they were given up on. Unless it notices that, it finishes them for nobody."
        );
        let has_timer = self.gives_up_over_time() || failures.timed_out.count() >= ENOUGH;
        (left >= ENOUGH && has_timer && !self.counts_waste)
            .then(|| Finding::new("wasted_work", name, text, &[("calls", left as f64)]))
    }
}

/// The time at which most of these waits ended, if there is one.
fn usual(waits: &Times) -> Option<Duration> {
    let median = waits.quantile(0.5);
    Some(median).filter(|_| near(waits, median) >= ENOUGH.max(waits.count() * 3 / 4))
}

fn near(waits: &Times, time: Duration) -> u64 {
    let margin = time.mul_f64(SAME_TIMER).max(Duration::from_millis(5));
    waits.count_between(time.saturating_sub(margin), time + margin)
}
