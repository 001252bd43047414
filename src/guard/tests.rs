use std::cell::RefCell;
use std::future::poll_fn;

use http::{Request, Response};
use tokio::time::{sleep, timeout};

use super::*;
use crate::fault::{Body, Item, Source};
use crate::net::{Instant, timer};
use crate::spec::yaml::parse_inline;
use crate::spec::{Guard, MatchContext, Protocol, SpoolConfig, Traffic};

/// Reads each body, and gives the next of its answers: a status, after some milliseconds. The last one repeats.
struct Upstream {
    answers: RefCell<Vec<(u16, u64)>>,
    /// When each call came, and its body.
    calls: RefCell<Vec<(u128, Vec<u8>)>>,
    started: Instant,
}

impl Next for Upstream {
    async fn call(&self, _: Box<Parts>, mut body: Body) -> CallResult {
        let mut bytes = Vec::new();
        while let Item::Data(data) = poll_fn(|cx| body.poll_item(cx)).await {
            bytes.extend(data);
        }
        self.calls.borrow_mut().push((self.started.elapsed().as_millis(), bytes));
        let (status, millis) =
            self.answers.replace_with(|answers| answers[usize::from(answers.len() > 1)..].to_vec())[0];
        sleep(Duration::from_millis(millis)).await;
        Ok(Response::builder().status(status).body(Body::default()).unwrap())
    }

    fn waiter(&self) -> &impl Waiter {
        self
    }
}

impl Waiter for Upstream {
    fn queued(&self) -> impl Sized {}

    fn end_attempt(&self) {}

    fn set_deadline(&self, _: Instant, _: &Arc<ActiveGuard>) {}

    fn note_timeout(&self) {}

    async fn spool(&self, _: (&ActiveGuard, &SpoolConfig), _: Box<Parts>, _: Body) -> CallResult {
        unreachable!("no test here has a spool")
    }
}

struct Bench(Arc<[Arc<ActiveGuard>]>, Upstream);

fn bench(guards: &[&str], answers: &[(u16, u64)]) -> Bench {
    let nodes: Vec<_> = guards.iter().map(|guard| parse_inline("--guard", guard).unwrap()).collect();
    let guards = Guard::read_all(&nodes, MatchContext::new(Protocol::Http), true).unwrap();
    let upstream = Upstream { answers: answers.to_vec().into(), calls: RefCell::default(), started: Instant::now() };
    Bench(ActiveGuard::all(guards, &[], "p", &Metrics::new(1).unwrap()), upstream)
}

impl Bench {
    /// The status, and the milliseconds that it took.
    async fn send(&self, method: &str, body: &'static str) -> (u16, u128) {
        let (head, started) = (Request::builder().method(method).body(()).unwrap().into_parts().0, Instant::now());
        let chain = Chain::new(&self.0, &Traffic::request([127, 0, 0, 1].into(), &head), &self.1);
        let outcome = chain.call(Box::new(head), Body::full(body.into())).await;
        (status_of(&outcome).map_or(0, |status| status.as_u16()), started.elapsed().as_millis())
    }

    async fn get(&self) -> (u16, u128) {
        self.send("GET", "").await
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn the_first_guard_is_outermost() {
    timer::start_pausable();
    let (limit, retry) = ("timeout: 100ms", "retry: { attempts: 3, backoff: 10ms }");
    assert_eq!(bench(&[limit, retry], &[(200, 999)]).get().await, (504, 100));
    assert_eq!(bench(&[retry, limit], &[(200, 999)]).get().await, (504, 330));
    assert_eq!(bench(&[retry, limit], &[(200, 999), (200, 5)]).get().await, (200, 115));
    assert_eq!(
        bench(&["timeout: 1ms, match: { method: PUT }", "timeout: { first_byte: 7ms, then: reset }"], &[(200, 9)])
            .get()
            .await,
        (0, 7)
    );
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_retry_sends_a_whole_body_or_nothing_and_repeats_a_post_only_if_told() {
    timer::start_pausable();
    for (guard, method, calls) in [
        ("retry: 3", "PUT", 3),
        ("retry: 3", "POST", 1),
        ("retry: { attempts: 2, methods: post }", "POST", 2),
        ("retry: { max_body: 3B }", "PUT", 1),
        ("retry: { on: [error, 429] }", "PUT", 1),
    ] {
        let bench = bench(&[guard], &[(503, 0)]);
        assert_eq!(bench.send(method, "body").await.0, 503);
        assert_eq!(
            bench.1.calls.take().into_iter().map(|(_, body)| body).collect::<Vec<_>>(),
            vec![b"body"; calls],
            "{guard}"
        );
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_bulkhead_queues_and_then_rejects() {
    let bench = bench(&["bulkhead: { max: 1, queue: 1 }"], &[(200, 100)]);
    assert_eq!(tokio::join!(biased; bench.get(), bench.get(), bench.get()), ((200, 100), (200, 200), (503, 0)));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_breaker_opens_probes_and_closes() {
    let answers = [(500, 1), (200, 1), (404, 1), (500, 1), (500, 1), (200, 10), (500, 1), (200, 1)];
    let bench = bench(&["breaker: { failure_rate: 50%, min_calls: 4, open_for: 1s }"], &answers);
    let state = || bench.0[0].breaker_states().unwrap().into_iter().find(|(_, is)| *is).unwrap().0;
    for expected in [500, 200, 404, 500, 503] {
        assert_eq!(bench.get().await.0, expected);
    }
    sleep(Duration::from_secs(1)).await;
    assert_eq!((state(), bench.get().await.0, state()), ("half_open", 500, "open"));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(tokio::join!(biased; bench.get(), bench.get()), ((200, 10), (503, 0)));
    assert_eq!((bench.get().await.0, state()), (500, "closed"));
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_breaker_opens_while_slow_calls_still_hang_and_forgets_old_failures() {
    timer::start_pausable();
    let hung = bench(&["breaker: { slower_than: 100ms, min_calls: 1 }"], &[(200, 60_000)]);
    let later = async {
        sleep(Duration::from_millis(101)).await;
        hung.get().await
    };
    assert_eq!(tokio::join!(timeout(Duration::from_secs(1), hung.get()), later).1, (503, 0));

    let rare = bench(&["breaker: { min_calls: 2, window: 1s }"], &[(500, 1_500)]);
    for _ in 0..5 {
        assert_eq!(rare.get().await.0, 500);
    }
}

#[tokio::test(flavor = "local", start_paused = true)]
async fn a_probe_that_outlasts_the_open_time_still_closes_the_breaker() {
    let bench = bench(&["breaker: { min_calls: 1, open_for: 200ms }"], &[(500, 0), (200, 300)]);
    let get_after = async |millis| {
        sleep(Duration::from_millis(millis)).await;
        bench.get().await.0
    };
    assert_eq!(tokio::join!(get_after(0), get_after(210), get_after(420), get_after(520)), (500, 200, 200, 200));
}
