//! Waits for a worker, keeps it busy for a time, and then lets the request pass while still holding it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};
use crate::net::Instant;
use crate::pool::{Pool, Worker};
use crate::spec::{Ending, LocalReply};

pub(super) struct Starve {
    hold: Duration,
    state: State,
    worker: Option<Worker>,
}

enum State {
    Refused,
    Queued(Pin<Box<dyn Future<Output = Worker>>>),
    WorkingUntil(Instant),
    Passing,
}

impl Starve {
    pub fn new(pool: &Arc<Pool>, hold: Duration) -> Starve {
        let state = pool.admit().map_or(State::Refused, |place| State::Queued(Box::pin(place.worker())));
        Starve { hold, state, worker: None }
    }
}

impl Effect for Starve {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item> {
        loop {
            self.state = match &mut self.state {
                State::Refused => {
                    let reply = LocalReply::plain(
                        StatusCode::SERVICE_UNAVAILABLE,
                        None,
                        "all workers are busy and the queue is full",
                    );
                    return Poll::Ready(firing.abort(Ending::Respond(reply)));
                }
                State::Queued(worker) => {
                    self.worker = Some(ready!(worker.as_mut().poll(cx)));
                    State::WorkingUntil(Instant::now() + self.hold)
                }
                State::WorkingUntil(done) if !firing.is_due(*done) => return Poll::Pending,
                State::WorkingUntil(_) => State::Passing,
                State::Passing => return input.poll_item(cx),
            };
        }
    }

    fn is_busy(&self, firing: &Firing) -> bool {
        !firing.is_over() && !matches!(self.state, State::Passing)
    }

    fn hold(&self) -> Hold {
        match self.state {
            State::Queued(_) => Hold::Queued,
            State::WorkingUntil(_) => Hold::Slowed,
            State::Refused | State::Passing => Hold::Free,
        }
    }
}

/// A thread does not notice that its caller has left: it stays busy until its work is done.
impl Drop for Starve {
    fn drop(&mut self) {
        if let (State::WorkingUntil(done), Ok(runtime)) = (&self.state, tokio::runtime::Handle::try_current()) {
            let (done, worker) = (*done, self.worker.take());
            runtime.spawn(async move {
                tokio::time::sleep_until(done).await;
                drop(worker);
            });
        }
    }
}
