//! Decides when a spool's messages and replies are tried, and what becomes of them.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::delivery::{Transport, deliver};
use super::handle::{Spool, expired_by_now};
use super::intake::MESSAGE_ID;
use super::reply::ReplyPost;
use super::store::{Change, Claim, Content, Entry, Millis, Queue, State, Store, UNTRIED, now};
use crate::guard::ActiveGuard;
use crate::metrics::GuardMeter;
use crate::net::buffer::Charge;
use crate::net::{Instant, buffer};
use crate::spec::SpoolConfig;
use crate::units::Time;

pub const RESULTS: &[&str] = &["delivered", "failed", "dead", "reply_delivered", "reply_failed", "reply_dead"];
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// The interval for retrying a failing store and for expiry, and the longest wait between rounds of retries.
const PAUSE: Duration = Duration::from_secs(1);
/// Deliveries go on while the disk is full, until this many are waiting to be recorded.
const MAX_UNRECORDED: usize = 20_000;

struct DeliveryWorker<T> {
    spool: Arc<SpoolConfig>,
    guard: Arc<ActiveGuard>,
    store: Arc<Store>,
    meter: Arc<GuardMeter>,
    queue: Queue,
    way: Way<T>,
    /// Failed tries since the last success.
    failures: Cell<u32>,
}

enum Way<T> {
    Upstream(T),
    Reply(Box<ReplyPost>),
}

/// Starts the delivery workers and expiry. After `stop`, the tries under way still finish.
pub fn start(spool: &Spool, transport: impl Transport + 'static, meter: GuardMeter, stop: CancellationToken) {
    let (Some((guard, config)), Some(present), meter) = (spool.settings(), &spool.present, Arc::new(meter)) else {
        return;
    };
    let to_caller = config.reply_to.as_ref().map(|to| (State::Replying, Way::Reply(Box::new(ReplyPost::new(to)))));
    for (state, way) in std::iter::once((State::Waiting, Way::Upstream(transport))).chain(to_caller) {
        let destination = present.of(state).to_owned();
        let queue = Queue { state, destination, in_order: config.is_ordered, max_backoff: config.max_backoff };
        let (spool, guard, store, meter) = (config.clone(), guard.clone(), spool.store.clone(), meter.clone());
        let worker = DeliveryWorker { spool, guard, store, meter, queue, way, failures: Cell::new(0) };
        spawn_local(stop.clone().run_until_cancelled_owned(Rc::new(worker).run()));
    }
    spawn_local(stop.run_until_cancelled_owned(expire(spool.store.clone(), config.clone())));
}

async fn expire(store: Arc<Store>, spool: Arc<SpoolConfig>) {
    loop {
        let expired = expired_by_now(&spool);
        match store.expire(expired).await {
            Ok(Some(next)) if next <= expired => {}
            Ok(next) => sleep(next.map_or(spool.keep, |next| span(next - expired)).min(spool.keep).max(PAUSE)).await,
            Err(_) => sleep(PAUSE).await,
        }
    }
}

impl<T: Transport + 'static> DeliveryWorker<T> {
    /// A first try goes at once, which asks no more of the upstream than the caller would have. While all tries fail,
    /// repeats go in rounds, so that a large backlog does not hammer it.
    async fn run(self: Rc<Self>) {
        let concurrency = self.spool.concurrency;
        let (places, mut news) = (Arc::new(Semaphore::new(concurrency)), self.store.news());
        let (mut round_ends, mut left_in_round) = (Instant::now(), 0);
        while let Ok(first) = places.clone().acquire_owned().await {
            let others = std::iter::from_fn(|| places.clone().try_acquire_owned().ok());
            let mut free: Vec<_> = std::iter::once(first).chain(others).collect();
            let failed_rounds = self.failures.get() / concurrency as u32;
            if failed_rounds == 0 || round_ends <= Instant::now() {
                (round_ends, left_in_round) =
                    (Instant::now() + self.spool.backoff(failed_rounds).min(PAUSE), concurrency);
            }
            news.mark_unchanged();
            let most = if self.may_go() { free.len() } else { 0 };
            let (claims, next) = match self.store.claim(self.queue.clone(), most, left_in_round).await {
                Ok(claimed) => claimed,
                Err(cause) => {
                    tracing::error!("cannot read the spool in {}: {cause}", self.store.folder.display());
                    sleep(self.spool.max_backoff.max(PAUSE)).await;
                    continue;
                }
            };
            left_in_round -= claims.iter().filter(|claim| claim.entry.due != UNTRIED).count();
            for (claim, place) in claims.into_iter().zip(std::iter::from_fn(|| free.pop())) {
                spawn_local(self.clone().handle(claim, place));
            }
            if !std::mem::take(&mut free).is_empty() {
                let due = next.map_or(Duration::MAX, |due| span(due - now()));
                let _ =
                    timeout(if left_in_round == 0 { round_ends - Instant::now() } else { due }, news.changed()).await;
            }
        }
    }

    fn may_go(&self) -> bool {
        let (groups, Queue { state, destination, in_order, .. }) = (self.store.groups(), &self.queue);
        let would_overtake =
            *in_order && groups.iter().any(|group| group.state == *state && group.destination != *destination);
        // A reply is never refused, so deliveries pause once replies alone fill the store.
        let replies: i64 = groups.iter().filter(|group| group.state.has_reply()).map(|group| group.size).sum();
        !would_overtake && (state.has_reply() || replies as u64 <= self.spool.max_size)
    }

    async fn handle(self: Rc<Self>, mut claim: Claim, place: OwnedSemaphorePermit) {
        let content = claim.content.take();
        let is_damaged = content.is_none();
        let tried = match content {
            Some(content) => timeout(self.spool.timeout, self.send(&claim.entry, content)).await,
            None => Ok(Err("it is damaged on disk".into())),
        };
        let tried = tried.unwrap_or_else(|_| Err(format!("no answer within {}", Time(self.spool.timeout))));
        self.failures.update(|failures| if tried.is_ok() { 0 } else { failures.saturating_add(1) });
        let change = self.decide(&claim.entry, tried, is_damaged);
        self.count(&claim.entry, &change);
        if claim.record(change.clone()).await.is_ok() {
            return;
        }
        if change.failure.is_some() {
            // The failure was not stored, so without a pause the message would be retried at once.
            return sleep(PAUSE).await;
        }
        let (mut charge, mut place) = (Charge::default(), Some(place));
        charge.set(change.reply.as_ref().map_or(0, |reply| reply.body.len()));
        claim.step_aside();
        place.take_if(|_| self.store.claimed() < MAX_UNRECORDED && buffer::has_room());
        while self.store.is_open() && claim.record(change.clone()).await.is_err() {
            sleep(PAUSE).await;
        }
    }

    /// Returns the upstream's reply, or `None` after posting to `reply_to`.
    async fn send(&self, entry: &Entry, content: Content) -> Result<Option<Content>, String> {
        let id = HeaderValue::try_from(entry.id.to_string()).map_err(|error| error.to_string())?;
        let mut labels = HeaderMap::from_iter([(MESSAGE_ID, id.clone())]);
        labels.insert("x-tarpit-attempt", entry.tries.saturating_add(1).into());
        if entry.state.has_reply() || !content.head.headers().contains_key(IDEMPOTENCY_KEY) {
            labels.insert(IDEMPOTENCY_KEY, id);
        }
        match &self.way {
            Way::Upstream(transport) => {
                deliver(transport, &self.guard, content, labels, self.spool.max_body).await.map(Some)
            }
            Way::Reply(post) => post.send(content, labels).await.map(|()| None),
        }
    }

    fn decide(&self, entry: &Entry, tried: Result<Option<Content>, String>, is_damaged: bool) -> Change {
        let (now, tries, since) = (now(), entry.tries.saturating_add(1), entry.since);
        let done = Change {
            state: State::Delivered,
            destination: String::new(),
            since,
            due: now,
            tries,
            failure: None,
            reply: None,
        };
        match (tried, &self.spool.reply_to) {
            (Ok(reply @ Some(_)), Some(to)) => Change {
                state: State::Replying,
                destination: to.identity(),
                since: now,
                due: UNTRIED,
                tries: 0,
                reply,
                ..done
            },
            (Ok(reply), _) => Change { reply, ..done },
            (Err(cause), _) => {
                let failed = Change { destination: entry.destination.clone(), failure: Some(cause), ..done };
                match is_damaged || self.spool.gives_up(tries, span(now - since)) {
                    true => {
                        Change { state: if entry.state.has_reply() { State::DeadReply } else { State::Dead }, ..failed }
                    }
                    false => Change {
                        state: entry.state,
                        due: now + self.spool.backoff(tries).as_millis() as Millis,
                        ..failed
                    },
                }
            }
        }
    }

    fn count(&self, entry: &Entry, change: &Change) {
        self.meter.count(match (entry.state, change.state) {
            (_, State::Dead) => "dead",
            (_, State::DeadReply) => "reply_dead",
            (_, State::Waiting) => "failed",
            (State::Waiting, _) => "delivered",
            (_, State::Replying) => "reply_failed",
            (_, State::Delivered) => "reply_delivered",
        });
        if let Some(cause) = change.failure.as_ref().filter(|_| change.state.is_dead()) {
            let (guard, number, tries) = (&*self.guard.spec.name, entry.id.number, change.tries);
            tracing::warn!(
                guard,
                tries,
                "message {number} is dead, and is kept for `tarpit spool list --state dead`: {cause}"
            );
        }
    }
}

fn span(millis: Millis) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}
