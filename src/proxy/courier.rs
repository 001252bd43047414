//! Takes a spool's messages to the upstream, and their replies to `reply_to`.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Proxy;
use super::http::Delivery;
use super::upstream::Upstream;
use super::worker::Workers;
use crate::guard::{MESSAGE_ID, Posted, Spool};
use crate::metrics::GuardMeter;
use crate::net::buffer::{self, Charge};
use crate::net::client::Client;
use crate::spool::{self, Change, Claim, Content, Entry, Line, Millis, Queue, State, Store};
use crate::units::Time;

pub const RESULTS: &[&str] = &["delivered", "failed", "dead", "reply_delivered", "reply_failed", "reply_dead"];
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// While all tries fail, each place rests for up to this long, so that a large backlog does not hammer the upstream.
const MAX_REST: Duration = Duration::from_secs(1);
/// Between looks at a store that fails, and at what has expired.
const PAUSE: Duration = Duration::from_secs(1);
/// Deliveries go on while the disk is full, until this many are waiting to be recorded.
const MAX_UNRECORDED: usize = 20_000;

struct Courier {
    spool: Arc<Spool>,
    posted: Arc<Posted>,
    store: Arc<Store>,
    meter: Arc<GuardMeter>,
    queue: Queue,
    way: Way,
    /// Since the last success.
    failures: Cell<u32>,
    stop: CancellationToken,
}

enum Way {
    Upstream(Delivery),
    /// With the path.
    Reply(Box<Client>, String),
}

/// They stop when the result is dropped, once their tries have ended. `None` if `posted` is not a spool.
pub fn start(
    proxy: &Arc<Proxy>,
    posted: &Arc<Posted>,
    meter: impl FnOnce() -> GuardMeter,
    workers: &Workers,
) -> Option<DropGuard> {
    let (spool, stop) = (posted.guard.spool()?.clone(), CancellationToken::new());
    let (store, proxy, posted, meter) = (spool.store.get()?.clone(), proxy.clone(), posted.clone(), Arc::new(meter()));
    let (upstream, stopper): (Arc<Upstream>, _) = (proxy.setup().upstream.clone(), stop.clone().drop_guard());
    workers.on_next(move || {
        let to_upstream = (State::Waiting, upstream.config.identity(), Way::Upstream(Delivery::new(proxy, upstream)));
        let to_caller = spool.reply_to.as_ref().map(|to| {
            (
                State::Replying,
                String::new(),
                Way::Reply(Client::new(to.endpoint.clone(), to.tls.clone()).into(), to.path.clone()),
            )
        });
        for (state, upstream, way) in std::iter::once(to_upstream).chain(to_caller) {
            let queue = Queue { state, upstream, in_order: spool.is_ordered, max_backoff: spool.max_backoff };
            let (spool, posted, store, meter) = (spool.clone(), posted.clone(), store.clone(), meter.clone());
            let courier =
                Courier { spool, posted, store, meter, queue, way, failures: Cell::new(0), stop: stop.clone() };
            spawn_local(stop.clone().run_until_cancelled_owned(Rc::new(courier).run()));
        }
        spawn_local(stop.run_until_cancelled_owned(expire(store, spool.keep)));
    });
    Some(stopper)
}

async fn expire(store: Arc<Store>, keep: Duration) {
    loop {
        let before = spool::now() - keep.as_millis() as Millis;
        match store.expire(before).await {
            Ok(Some(next)) => {
                sleep(until(next - before).min(keep).max(if next > before { PAUSE } else { Duration::ZERO })).await
            }
            Ok(None) => sleep(keep.max(PAUSE)).await,
            Err(_) => sleep(PAUSE).await,
        }
    }
}

impl Courier {
    async fn run(self: Rc<Self>) {
        let (places, mut news) = (Arc::new(Semaphore::new(self.spool.concurrency)), self.store.news());
        while let Ok(first) = places.clone().acquire_owned().await {
            let mut free: Vec<_> =
                std::iter::once(first).chain(std::iter::from_fn(|| places.clone().try_acquire_owned().ok())).collect();
            news.mark_unchanged();
            let claimed = if self.has_room() {
                self.store.claim(self.queue.clone(), free.len()).await
            } else {
                Ok(Default::default())
            };
            let (claims, next) = claimed.unwrap_or_else(|cause| {
                tracing::error!("cannot read the spool in {}: {cause}", self.store.folder.display());
                (Vec::new(), Some(spool::now() + self.spool.max_backoff.as_millis() as Millis))
            });
            for (claim, place) in claims.into_iter().zip(std::iter::from_fn(|| free.pop())) {
                spawn_local(self.clone().handle(claim, place));
            }
            if !std::mem::take(&mut free).is_empty() {
                let _ = timeout(next.map_or(Duration::MAX, |due| until(due - spool::now())), news.changed()).await;
            }
        }
    }

    /// A reply is never refused, so it is deliveries that wait once replies alone fill the store.
    fn has_room(&self) -> bool {
        let replies: i64 =
            self.store.groups().iter().filter(|group| group.state.has_reply()).map(|group| group.size).sum();
        self.queue.state != State::Waiting || replies as u64 <= self.spool.max_size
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
        let is_recorded = claim.record(change.clone()).await.is_ok();
        if change.failure.is_some() {
            // A failure that is not on record would be tried again at once.
            let rest = if is_recorded {
                self.spool.backoff(self.failures.get() / self.spool.concurrency as u32)
            } else {
                MAX_REST
            };
            drop(claim);
            if !is_recorded || self.failures.get() as usize >= self.spool.concurrency {
                self.stop.run_until_cancelled(sleep(rest.min(MAX_REST))).await;
            }
        } else if !is_recorded {
            let (mut charge, mut place) = (Charge::default(), Some(place));
            charge.set(change.reply.as_ref().map_or(0, |reply| reply.body.len()));
            claim.step_aside();
            place.take_if(|_| self.store.claimed() < MAX_UNRECORDED && buffer::has_room());
            while self.stop.run_until_cancelled(sleep(PAUSE)).await.is_some()
                && claim.record(change.clone()).await.is_err()
            {}
        }
    }

    /// Gives the reply, if this was the way to the upstream.
    async fn send(&self, entry: &Entry, content: Content) -> Result<Option<Content>, String> {
        let id = HeaderValue::try_from(entry.id.to_string()).map_err(|error| error.to_string())?;
        let (mut labels, stored) = (HeaderMap::new(), content.head.headers());
        labels.insert(MESSAGE_ID, id.clone());
        labels.insert("x-tarpit-attempt", entry.tries.saturating_add(1).into());
        labels.extend((!stored.contains_key(IDEMPOTENCY_KEY)).then(|| (IDEMPOTENCY_KEY, id.clone())));
        let (client, path) = match &self.way {
            Way::Upstream(delivery) => {
                return delivery.send(&self.posted, content, labels, self.spool.max_body).await.map(Some);
            }
            Way::Reply(client, path) => (client, path),
        };
        let Line::Reply { status } = content.head.line else { return Err("it is not a reply".into()) };
        labels.extend(
            [CONTENT_TYPE, CONTENT_ENCODING]
                .into_iter()
                .filter_map(|name| Some((name.clone(), stored.get(name)?.clone()))),
        );
        labels.insert(CONTENT_LENGTH, content.body.len().into());
        labels.insert("x-tarpit-status", status.into());
        // A spool in front of the receiver gives the message an id of its own.
        labels.insert("x-tarpit-in-reply-to", id);
        let mut request = Request::post(path).body(content.body).map_err(|error| error.to_string())?;
        *request.headers_mut() = labels;
        match async { client.send(request).await?.finish().await }.await {
            Ok(status) if status.is_success() => Ok(None),
            Ok(status) => Err(format!("`reply_to` answered {}", status.as_u16())),
            Err(failure) => Err(format!("`reply_to` failed: {failure}")),
        }
    }

    fn decide(&self, entry: &Entry, tried: Result<Option<Content>, String>, is_damaged: bool) -> Change {
        let (now, tries) = (spool::now(), entry.tries.saturating_add(1));
        let done = Change { state: State::Delivered, since: entry.since, due: now, tries, failure: None, reply: None };
        match tried {
            Ok(reply @ Some(_)) if self.spool.reply_to.is_some() => {
                Change { state: State::Replying, since: now, tries: 0, reply, ..done }
            }
            Ok(reply) => Change { reply, ..done },
            Err(cause) if is_damaged || self.spool.gives_up(tries, until(now - entry.since)) => {
                let state = if entry.state.has_reply() { State::DeadReply } else { State::Dead };
                Change { state, failure: Some(cause), ..done }
            }
            Err(cause) => {
                let due = now + self.spool.backoff(tries).as_millis() as Millis;
                Change { state: entry.state, due, failure: Some(cause), ..done }
            }
        }
    }

    fn count(&self, entry: &Entry, change: &Change) {
        let result = usize::from(change.failure.is_some()) + usize::from(change.state.is_dead());
        self.meter.count(RESULTS[result + if entry.state.has_reply() { RESULTS.len() / 2 } else { 0 }]);
        if let Some(cause) = change.failure.as_ref().filter(|_| change.state.is_dead()) {
            let (guard, number, tries) = (&*self.posted.guard.name, entry.id.number, change.tries);
            tracing::warn!(guard, tries, "message {number} is dead, and is kept: {cause}");
        }
    }
}

fn until(millis: Millis) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}
