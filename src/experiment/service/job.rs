//! One request to a stand-in, carried out step by step as a thread would.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use http::{HeaderName, Request, Response, StatusCode};
use http_body_util::channel::{Channel, Sender};
use http_body_util::{Either, Empty};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use tokio::sync::oneshot;

use super::site::{Running, Site};
use super::{Calls, Handling, Step};
use crate::net::{Instant, timer};
use crate::pool::{Place, Worker};
use crate::spec::stable_hash;

/// How many stand-ins a call has passed through.
pub const DEPTH: HeaderName = HeaderName::from_static("x-tarpit-depth");
/// Marks a stand-in's answer as a series of messages. Any other answer is one.
const MESSAGES: HeaderName = HeaderName::from_static("x-tarpit-messages");
/// A message is filler and a newline, so that its receiver can count messages however the bytes arrive.
static MESSAGE_END: [u8; 64 << 10] = {
    let mut bytes = [b'x'; 64 << 10];
    bytes[bytes.len() - 1] = b'\n';
    bytes
};

pub type JobResult = Response<Either<Empty<Bytes>, Channel<Bytes, &'static str>>>;
/// The status with which a stand-in passes on a failed call.
type Failed = StatusCode;

pub fn bare(status: StatusCode) -> JobResult {
    let mut answer = Response::new(Either::Left(Empty::new()));
    *answer.status_mut() = status;
    answer
}

pub struct Job {
    site: Rc<Site>,
    /// The index of the service whose worker runs the job.
    service: usize,
    depth: u32,
    rng: Xoshiro256PlusPlus,
    worker: Option<Worker>,
    /// Takes the response. `None` once the head has been sent.
    caller: Option<oneshot::Sender<JobResult>>,
    /// Takes the response's body, from the head until the last `reply`.
    body: Option<Sender<Bytes, &'static str>>,
}

impl Job {
    pub fn new(site: Rc<Site>, service: usize, depth: u32, number: u64, caller: oneshot::Sender<JobResult>) -> Job {
        let key = stable_hash(&["service", &site.services[service].name]) ^ site.seed.rotate_left(32);
        let rng = Xoshiro256PlusPlus::seed_from_u64(key.wrapping_add(number));
        Job { site, service, depth, rng, worker: None, caller: Some(caller), body: None }
    }

    pub async fn run(mut self, place: Place, route: usize) {
        self.worker = Some(place.worker().await);
        let result = self.follow(self.service, route, true).await;
        match (self.caller, self.body, result) {
            (Some(caller), _, result) => {
                answer(caller, bare(result.err().unwrap_or(StatusCode::OK)), &self.site.running[self.service])
            }
            (_, Some(body), Err(_)) => body.abort("a later step failed"),
            _ => {}
        }
    }

    /// Runs a route's steps. `replies` is false for a `local` step, which has no caller to reply to.
    async fn follow(&mut self, owner: usize, route: usize, replies: bool) -> Result<(), Failed> {
        let site = self.site.clone();
        let steps = &site.services[owner].routes[route].steps;
        let last_reply = steps.iter().rposition(|step| matches!(step, Step::Reply { .. }));
        for (index, step) in steps.iter().enumerate() {
            match step {
                Step::Work(latency) => pause(latency.sample(&mut self.rng)).await,
                Step::Call(calls) => {
                    let results = join_all(calls.to.iter().map(|&to| self.call(owner, to, calls, false))).await;
                    pause(results.into_iter().sum::<Result<_, _>>()?).await;
                }
                Step::Async(calls) => {
                    self.worker = None;
                    let replies = try_join_all(calls.to.iter().map(|&to| self.call(owner, to, calls, true))).await;
                    self.worker = Some(site.running[self.service].pool.readmit().worker().await);
                    replies?;
                }
                Step::Send(calls) => calls.to.iter().for_each(|&to| self.send(owner, to, calls.timeout)),
                Step::Local(service, route) => Box::pin(self.follow(*service, *route, false)).await?,
                Step::Reply { status, .. } if !replies && !status.is_success() => return Err(StatusCode::BAD_GATEWAY),
                Step::Reply { .. } if !replies => {}
                Step::Reply { status, size, chunks, gap } => {
                    self.reply(*status, *size, *chunks, *gap).await;
                    self.body.take_if(|_| Some(index) == last_reply);
                }
            }
        }
        Ok(())
    }

    /// Returns the work that the response leaves for this job's worker. With `queues`, each reply takes its own worker.
    async fn call(&self, owner: usize, to: usize, calls: &Calls, queues: bool) -> Result<Duration, Failed> {
        let call = async {
            let mut reply = self.site.clients[owner][to]
                .send(self.request(owner, to))
                .await
                .map_err(|_| StatusCode::BAD_GATEWAY)?;
            let (mut work, mut bytes, mut messages) = (Duration::ZERO, 0, 0);
            let has_messages = reply.headers.contains_key(MESSAGES);
            while let Some(data) = reply.next().await.map_err(|_| StatusCode::BAD_GATEWAY)? {
                // A fast path: most reads do not contain the end of a message.
                if !has_messages || !data.contains(&b'\n') {
                    bytes += data.len();
                    continue;
                }
                for piece in data.split_inclusive(|byte| *byte == b'\n') {
                    bytes += piece.len();
                    if piece.ends_with(b"\n") {
                        work += self.handle(calls, std::mem::take(&mut bytes), queues).await;
                        messages += 1;
                    }
                }
            }
            if bytes > 0 || messages == 0 {
                work += self.handle(calls, bytes, queues).await;
            }
            match reply.status {
                status if status.is_success() => Ok(work),
                StatusCode::GATEWAY_TIMEOUT => Err(StatusCode::GATEWAY_TIMEOUT),
                _ => Err(StatusCode::BAD_GATEWAY),
            }
        };
        within(calls.timeout, call).await.unwrap_or(Err(StatusCode::GATEWAY_TIMEOUT))
    }

    /// With `queues`, does one reply's work on a new worker. Otherwise returns the work for the caller to do.
    async fn handle(&self, calls: &Calls, bytes: usize, queues: bool) -> Duration {
        let work = match calls.handling {
            None => Duration::ZERO,
            Some(Handling::Each(time)) => time,
            Some(Handling::BytesPerSecond(rate)) => Duration::from_secs_f64(bytes as f64 / rate as f64),
        };
        if !queues {
            return work;
        }
        let running = &self.site.running[self.service];
        running.messages.fetch_add(1, Relaxed);
        let _worker = running.pool.readmit().worker().await;
        pause(work).await;
        Duration::ZERO
    }

    fn send(&self, owner: usize, to: usize, timeout: Option<Duration>) {
        let (site, request) = (self.site.clone(), self.request(owner, to));
        tokio::task::spawn_local(within(timeout, async move {
            site.clients[owner][to].send(request).await?.finish().await
        }));
    }

    fn request(&self, owner: usize, to: usize) -> Request<Bytes> {
        let request = Request::get(&self.site.services[owner].targets[to].path).header(DEPTH, self.depth + 1);
        request.body(Bytes::new()).unwrap_or_default()
    }

    /// The worker is held for as long as the caller takes to read.
    async fn reply(&mut self, status: StatusCode, size: u64, chunks: u64, gap: Duration) {
        if let Some(caller) = self.caller.take() {
            let (sender, body) = Channel::new(1);
            self.body = Some(sender);
            let mut head = bare(status).map(|_| Either::Right(body));
            head.headers_mut().insert(MESSAGES, 1.into());
            answer(caller, head, &self.site.running[self.service]);
        }
        for chunk in 0..chunks {
            pause(if chunk == 0 { Duration::ZERO } else { gap }).await;
            let mut left = size / chunks + u64::from(chunk < size % chunks);
            while let Some(body) = self.body.as_mut().filter(|_| left > 0) {
                let length = left.min(MESSAGE_END.len() as u64 - 1) as usize;
                left -= length as u64;
                let piece = if left == 0 { &MESSAGE_END[MESSAGE_END.len() - length..] } else { &MESSAGE_END[..length] };
                if body.send_data(Bytes::from_static(piece)).await.is_err() {
                    self.body = None;
                }
            }
        }
    }
}

fn answer(caller: oneshot::Sender<JobResult>, answer: JobResult, service: &Running) {
    service.wasted.fetch_add(caller.send(answer).is_err().into(), Relaxed);
}

async fn pause(time: Duration) {
    timer::sleep_until(Instant::now() + time).await;
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => timer::within(Instant::now() + limit, work).await,
        None => Some(work.await),
    }
}
