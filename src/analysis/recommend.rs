//! A timer for a hop at which faults make calls wait, and what the queueing model expects of it.
//!
//! If a share f of calls gets no answer and a timer of T ends those, a call holds its thread for (1 - f) x the mean of
//! good calls + f x T. A pool of N threads then ends N calls in that time.

use std::time::Duration;

use super::finding::Finding;
use super::hop::{ENOUGH, Hop, Limit};
use super::measure::Unit;
use super::{millis, show};
use crate::units::Time;

const MIN_GOOD_CALLS: u64 = 50;
/// The recommended timer is at least this multiple of the 99th percentile of good calls.
const MARGIN: u32 = 2;
/// The shortest timer to recommend. Garbage collection or a busy core can pause a caller this long.
const SHORTEST: Duration = Duration::from_millis(50);

pub fn timer(hop: &Hop) -> Option<Finding> {
    let (name, good, failures) = (&hop.name, &hop.evidence.good, &hop.evidence.failures);
    let (p99, limit) = (good.quantile(0.99), hop.limit().unwrap_or(Limit::Beyond(failures.lost.mean())));
    let timer = round_up((p99 * MARGIN).max(good.quantile(0.999)).max(SHORTEST));
    // The model knows nothing of retries.
    if good.count() < MIN_GOOD_CALLS
        || failures.lost_to_faults < ENOUGH
        || failures.retries > 0
        || timer * 2 > limit.time()
    {
        return None;
    }
    let aborted = good.count_between(timer, Duration::MAX) as f64 / good.count() as f64;
    let lost = failures.share_lost();
    let threads = hop.plateau().map(|plateau| plateau.level);
    let rate = |wait: Duration| {
        threads.unwrap_or(1) as f64 / ((1.0 - lost) * good.mean().min(wait).as_secs_f64() + lost * wait.as_secs_f64())
    };
    let (predicted, today, so_far) = match limit {
        Limit::Beyond(_) => (rate(timer), rate(failures.lost.mean()), "at most "),
        _ => (rate(timer), rate(limit.time()), ""),
    };
    let [aborted_text, lost_text] = [aborted, lost].map(|share| Unit::Share.show(Some(share)));
    let [predicted_text, today_text] = [predicted, today].map(|rate| Unit::PerSecond.show(Some(rate)));
    let text = format!(
        "Give calls to `{name}` a timer of {}. Of {} good calls (p99 {}, slowest {}) it would have aborted \
         {aborted_text}. While {lost_text} of calls are lost, as during the fault, {} would end {predicted_text}, \
         against {so_far}{today_text} today.",
        Time(timer),
        good.count(),
        show(p99),
        show(good.quantile(1.0)),
        threads.map_or("each thread".to_owned(), |threads| format!("the pool of {threads}")),
    );
    let evidence = [
        ("timer_ms", millis(timer)),
        ("p99_ms", millis(p99)),
        ("good_calls", good.count() as f64),
        ("aborted", aborted),
        ("lost", lost),
        ("threads", threads.unwrap_or(1) as f64),
        ("throughput", predicted),
        ("throughput_today", today),
    ];
    Some(Finding::new("recommended_timer", name, text, &evidence))
}

/// Rounds up to a number that someone would write.
fn round_up(time: Duration) -> Duration {
    let steps = (0..10).flat_map(|power| [10, 15, 20, 25, 30, 40, 50, 75].map(|step| step * 10_u64.pow(power)));
    steps.map(Duration::from_millis).find(|step| *step >= time).unwrap_or(time)
}
