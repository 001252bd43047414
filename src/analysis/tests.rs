//! Callers whose true values are known, on paused time.

use std::rc::Rc;

use tokio::task::spawn_local;
use tokio::time::sleep;

use super::finding::Finding;
use super::*;
use crate::metrics::{Cause, Code, InFlight, Metrics, Outcome, Record, Silence};
use crate::net::Instant;

const NEVER: u64 = 1 << 30;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// An upstream that takes 20 ms, and hangs every nth call from its second second on.
struct Hung {
    metrics: Metrics,
    every: u64,
    calls: std::cell::Cell<u64>,
    started: Instant,
}

impl Hung {
    fn new(every: u64) -> Rc<Hung> {
        Rc::new(Hung { metrics: Metrics::new(1).unwrap(), every, calls: 0.into(), started: Instant::now() })
    }

    fn begin(&self) -> InFlight {
        let record = Record::new(([127, 0, 0, 1], 1).into(), Silence::Waiting, Instant::now());
        InFlight::begin(self.metrics.route("p", "r"), 0, record)
    }

    async fn call(self: Rc<Self>, timeout: u64) {
        let mut record = self.begin();
        self.calls.update(|calls| calls + 1);
        let hangs = self.started.elapsed() > ms(1_000) && self.calls.get().is_multiple_of(self.every);
        record.wait_on(if hangs { Cause::Injected } else { Cause::Upstream }, hangs);
        sleep(ms(if hangs { timeout } else { 20 })).await;
        let outcome = if hangs { Outcome::Abandoned } else { Outcome::Forwarded };
        record.finish(outcome, Code::Http(200));
    }

    fn pool(self: &Rc<Self>, threads: u64, timeout: u64) {
        for hung in (0..threads).map(|_| self.clone()) {
            spawn_local(async move {
                loop {
                    hung.clone().call(timeout).await;
                }
            });
        }
    }

    async fn open_loop(self: &Rc<Self>, gaps: impl Iterator<Item = u64>, timeout: u64) {
        for gap in gaps {
            spawn_local(self.clone().call(timeout));
            sleep(ms(gap)).await;
        }
    }

    fn findings(&self) -> Vec<Finding> {
        of_hops(&[Hop { name: "p".into(), evidence: self.metrics.evidence("p"), ..Hop::default() }], Known::default())
    }

    fn figure(&self, kind: &str, key: &str) -> Option<f64> {
        self.findings().iter().find(|finding| finding.kind == kind).map(|finding| finding.evidence[key])
    }

    #[track_caller]
    fn assert_near(&self, kind: &str, key: &str, truth: f64) {
        let found = self.figure(kind, key).unwrap();
        assert!((found / truth - 1.0).abs() < 0.03, "{key} is {found}, not {truth}");
    }
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_pool_and_its_timer_are_found() {
    let hung = Hung::new(1);
    hung.pool(12, 1_500);
    sleep(ms(5_000)).await;
    assert_eq!(hung.figure("pool_size", "size"), Some(12.0));
    hung.assert_near("timeout", "timeout_ms", 1_500.0);
    assert!(hung.findings()[0].text.ends_with("further out."));
    assert_eq!(hung.figure("no_timeout", "calls"), None);
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_caller_without_a_timer_is_found_but_not_too_soon() {
    let hung = Hung::new(10);
    hung.pool(7, NEVER);
    sleep(ms(2_500)).await;
    assert_eq!(hung.figure("no_timeout", "calls"), None);
    sleep(ms(3_500)).await;
    hung.assert_near("no_timeout", "waited_ms", 5_000.0);
    assert!(hung.findings()[0].text.ends_with("had paused.") && hung.figure("pool_size", "size") == Some(7.0));
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn the_level_that_a_timer_sets_for_open_traffic_is_no_pool() {
    use rand::{RngExt, SeedableRng};
    for seed in 0..20 {
        let (hung, mut rng) = (Hung::new(1), rand::rngs::Xoshiro256PlusPlus::seed_from_u64(seed));
        let gap = || if seed == 0 { 100 } else { (rng.sample::<f64, _>(rand_distr::Exp1) * 100.0) as u64 };
        hung.open_loop(std::iter::repeat_with(gap).take(300), 1_000).await;
        assert_eq!(hung.figure("pool_size", "size"), None, "seed {seed}");
        hung.assert_near("timeout", "timeout_ms", 1_000.0);
    }
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn the_model_predicts_what_the_recommended_timer_then_gives() {
    let rate_with = async |timeout| {
        let hung = Hung::new(50);
        hung.pool(1, timeout);
        sleep(ms(1_000)).await;
        let before = hung.calls.get();
        sleep(ms(200_000)).await;
        ((hung.calls.get() - before) as f64 / 200.0, hung)
    };
    let (today, hung) = rate_with(1_000).await;
    assert_eq!(["timer_ms", "aborted"].map(|key| hung.figure("recommended_timer", key)), [Some(50.0), Some(0.0)]);
    hung.assert_near("recommended_timer", "throughput_today", today);
    hung.assert_near("recommended_timer", "throughput", rate_with(50).await.0);
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn health_and_thin_evidence_give_nothing() {
    let healthy = Hung::new(NEVER);
    healthy.open_loop([0, 0, 0, 0, 0, 3_000].into_iter().cycle().take(120), 1_000).await;
    let one_loss = Hung::new(30);
    one_loss.open_loop(std::iter::repeat_n(200, 50), 3_000).await;
    assert!(healthy.findings().is_empty() && one_loss.findings().is_empty());
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_program_that_ends_is_not_taken_for_a_timer() {
    let hung = Hung::new(1);
    sleep(ms(2_000)).await;
    hung.open_loop(std::iter::repeat_n(0, 10), 3_000).await;
    sleep(ms(3_100)).await;
    let kinds: Vec<_> = hung.findings().into_iter().map(|finding| finding.kind).collect();
    assert_eq!(kinds, ["no_timeout"]);
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn one_loss_in_twenty_reads_as_that_however_few() {
    let hung = Hung::new(20);
    sleep(ms(2_000)).await;
    for _ in 0..60 {
        hung.clone().call(1_000).await;
    }
    assert_eq!(hung.figure("recommended_timer", "lost"), Some(0.05));
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn retries_count_while_their_calls_go_on_and_against_all_calls() {
    let hung = Hung::new(NEVER);
    let open = |_| hung.begin();
    let mut calls: Vec<_> = (0..100).map(open).collect();
    calls[..10].iter_mut().for_each(|call| (0..3).for_each(|_| call.begin_attempt()));
    assert_eq!(["retries", "calls"].map(|key| hung.figure("retry_amplification", key)), [Some(20.0), Some(100.0)]);
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn slow_calls_without_a_fault_give_nothing() {
    let hung = Hung::new(NEVER);
    hung.open_loop(std::iter::repeat_n(30, 60), 1_000).await;
    let _slow = [(); 3].map(|()| hung.begin());
    sleep(ms(9_000)).await;
    assert!(hung.findings().is_empty());
}
