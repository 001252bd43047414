//! An exchange's states, on paused time.

use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::advance;

use super::exchange::ExchangeGuard;
use super::fixture::Fixture;
use super::holder::Holder;
use crate::fault::Hold;
use crate::metrics::Outcome;
use crate::net::Instant;
use crate::spec::{Scope, Traffic};

const SECOND: Duration = Duration::from_secs(1);

fn begin(Fixture { downstream, .. }: &Fixture) -> ExchangeGuard {
    let traffic = Traffic::connection(downstream.peer.ip());
    ExchangeGuard::new(downstream, &downstream.destination.snapshot(), &traffic, Instant::now())
}

#[tokio::test(start_paused = true)]
async fn an_exchange_is_counted_once_with_its_first_outcome() {
    let fixture = Fixture::new("upstream: 1");
    let [settled, concluded, discarded] = [(); 3].map(|()| begin(&fixture));
    assert_eq!(fixture.totals().in_flight, 3);
    settled.settle(Outcome::Injected);
    settled.settle(Outcome::Forwarded);
    concluded.conclude();
    concluded.settle(Outcome::Forwarded);
    discarded.discard();
    drop((settled, concluded));
    assert_eq!(fixture.outcomes(), [Outcome::Injected, Outcome::Abandoned]);
    assert!(fixture.totals().in_flight == 0 && fixture.downstream.is_idle());
}

#[tokio::test(start_paused = true)]
async fn the_worst_hold_counts_and_held_time_is_not_the_upstreams() {
    let fixture = Fixture::new("upstream: 1");
    let exchange = begin(&fixture);
    exchange.reach_upstream();
    let [mut slowing, mut stopping] = [(); 2].map(|()| Holder::new(&exchange));
    advance(SECOND).await;
    slowing.set(Hold::Slowed, Waker::noop());
    stopping.set(Hold::Stopped(Scope::Stream), Waker::noop());
    assert_eq!((fixture.downstream.holds.worst(), fixture.totals().overdue), (Hold::Stopped(Scope::Stream), 1));
    advance(SECOND * 2).await;
    drop(stopping);
    assert_eq!(fixture.downstream.holds.worst(), Hold::Slowed);
    advance(SECOND * 4).await;
    drop(slowing);
    advance(SECOND * 8).await;
    drop(exchange);
    assert_eq!((fixture.totals().caller, fixture.totals().upstream), ((1, 15.0), (1, 9.0)));
}

#[tokio::test(start_paused = true)]
async fn the_earliest_deadline_stands_until_its_attempt_ends() {
    let fixture = Fixture::new("upstream: 1, guards: [{ timeout: 9s }]");
    let (guard, cx) = (&fixture.downstream.destination.snapshot().guards[0], &mut Context::from_waker(Waker::noop()));
    let [timed_out, retried] = [(); 2].map(|()| begin(&fixture));
    for (exchange, seconds) in [(&timed_out, 1), (&timed_out, 5), (&retried, 1)] {
        exchange.set_deadline(Instant::now() + SECOND * seconds, guard);
    }
    retried.end_attempt();
    assert!(timed_out.poll_deadline(cx).is_pending());
    advance(SECOND).await;
    assert!(timed_out.poll_deadline(cx).is_ready() && timed_out.poll_deadline(cx).is_ready());
    assert!(retried.poll_deadline(cx).is_pending());
    drop(timed_out);
    assert_eq!((fixture.outcomes(), guard.meter.total()), (vec![Outcome::Guarded], 1));
}
