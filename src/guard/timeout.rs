//! `timeout`: gives up on a call, which frees the caller's thread.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::StatusCode;
use http::request::Parts;

use super::{ActiveGuard, CallResult, Next, Waiter};
use crate::fault::{Abort, Blame, Body, Item, Layer, Source};
use crate::grpc::DEADLINE_EXCEEDED;
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::spec::{Ending, LocalReply, Scope, Timeout};

pub const TIMED_OUT: &str = "timed_out";
pub const ACTIONS: &[&str] = &[TIMED_OUT];

impl Timeout {
    pub async fn call(
        &self,
        guard: &Arc<ActiveGuard>,
        next: impl Next,
        head: Box<Parts>,
        mut body: Body,
    ) -> CallResult {
        let started = Instant::now();
        let head_due = self.for_head().map(|limit| started + limit);
        let last_sent = self.idle.map(|_| Rc::new(Cell::new(started)));
        if let Some(last_sent) = last_sent.clone().filter(|_| !body.is_end()) {
            body = body.through(Upload(last_sent));
        }
        let (mut call, mut alarm) = (pin!(next.call(head, body)), Alarm::default());
        let response = poll_fn(|cx| {
            if let Poll::Ready(outcome) = call.as_mut().poll(cx) {
                return Poll::Ready(outcome);
            }
            let idle_due = self.idle.zip(last_sent.as_ref()).map(|(idle, last_sent)| last_sent.get() + idle);
            let due = head_due.into_iter().chain(idle_due).min();
            std::task::ready!(due.map_or(Poll::Pending, |due| alarm.poll_until(cx, due)));
            next.waiter().note_timeout();
            Poll::Ready(Err(time_out(guard, self.resets)))
        })
        .await?;
        let due = self.after.map(|after| started + after);
        if response.body().is_end() || (due.is_none() && self.idle.is_none()) {
            return Ok(response);
        }
        due.inspect(|due| next.waiter().set_deadline(*due, guard));
        Ok(response.map(|body| {
            body.through(Download {
                guard: guard.clone(),
                resets: self.resets,
                due,
                idle: self.idle,
                silent_since: None,
                alarm,
            })
        }))
    }
}

/// Counts a timeout, and returns what the caller gets.
fn time_out(guard: &ActiveGuard, resets: bool) -> Abort {
    guard.count_timeout();
    ending(guard, resets)
}

pub fn ending(guard: &ActiveGuard, resets: bool) -> Abort {
    let ending = match resets {
        true => Ending::Reset { scope: Scope::Stream, code: Some(h2::Reason::CANCEL) },
        false => Ending::Respond(LocalReply::plain(
            StatusCode::GATEWAY_TIMEOUT,
            Some(DEADLINE_EXCEEDED),
            "the call timed out",
        )),
    };
    Abort { ending, blame: Blame::Timeout(guard.spec.name.clone()) }
}

/// Notes when the request's body last moved, so that an upload does not count as idle time.
struct Upload(Rc<Cell<Instant>>);

impl Layer for Upload {
    fn poll_item(&mut self, cx: &mut Context<'_>, body: &mut Body) -> Poll<Item> {
        let item = std::task::ready!(body.poll_item(cx));
        self.0.set(Instant::now());
        Poll::Ready(item)
    }
}

struct Download {
    guard: Arc<ActiveGuard>,
    resets: bool,
    due: Option<Instant>,
    idle: Option<Duration>,
    /// Only time spent waiting for the upstream is silence: a slow caller is not.
    silent_since: Option<Instant>,
    alarm: Alarm,
}

impl Layer for Download {
    fn poll_item(&mut self, cx: &mut Context<'_>, body: &mut Body) -> Poll<Item> {
        if self.due.is_none_or(|due| Instant::now() < due) {
            if let Poll::Ready(item) = body.poll_item(cx) {
                self.silent_since = None;
                return Poll::Ready(item);
            }
            let idle_due = self.idle.map(|idle| *self.silent_since.get_or_insert_with(Instant::now) + idle);
            std::task::ready!(
                self.due.into_iter().chain(idle_due).min().map_or(Poll::Pending, |due| self.alarm.poll_until(cx, due))
            );
        }
        Poll::Ready(Item::Aborted(time_out(&self.guard, self.resets)))
    }
}
