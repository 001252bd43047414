//! `timeout`: gives up on a call, which frees the caller's thread.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::StatusCode;
use http::request::Parts;

use super::{Answered, Next, Posted, Waiter};
use crate::fault::{Blame, Body, Break, Ending, Item, Layer, Protocol, Reply, Scope, Source};
use crate::grpc::DEADLINE_EXCEEDED;
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::syntax::{Mistake, Node};
use crate::units::{self, Time};

pub const TIMED_OUT: &str = "timed_out";
pub const ACTIONS: &[&str] = &[TIMED_OUT];

#[derive(Clone, PartialEq)]
pub struct Timeout {
    /// To the answer's last byte.
    after: Option<Duration>,
    /// To the answer's head.
    first_byte: Option<Duration>,
    /// Of silence.
    idle: Option<Duration>,
    resets: bool,
}

impl Timeout {
    pub fn read(node: &Node, protocol: Protocol) -> Result<Timeout, Mistake> {
        let fields = node.fields_or_short("after", &["after", "first_byte", "idle", "then"])?;
        let resets = fields.with("then", |then| then.choice(&[("respond", false), ("reset", true)]))?;
        if protocol == Protocol::Tcp {
            fields.forbid(&["idle"], "needs an HTTP upstream: on raw TCP, a turn ends at the upstream's first byte")?;
            if resets == Some(false) {
                return Err(fields.mistake("then", "raw TCP has no way to respond: remove `then`"));
            }
        }
        let timeout = Timeout {
            after: fields.read("after", units::period)?,
            first_byte: fields.read("first_byte", units::period)?,
            idle: fields.read("idle", units::period)?,
            resets: resets.unwrap_or(protocol == Protocol::Tcp),
        };
        match timeout.for_head().or(timeout.idle) {
            Some(_) => Ok(timeout),
            None => Err(node.mistake("`timeout` needs `after`, `first_byte` or `idle`")),
        }
    }

    pub fn for_head(&self) -> Option<Duration> {
        self.after.into_iter().chain(self.first_byte).min()
    }

    pub async fn call(&self, posted: &Arc<Posted>, next: impl Next, head: Box<Parts>, mut body: Body) -> Answered {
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
            Poll::Ready(Err(time_out(posted, self.resets)))
        })
        .await?;
        let due = self.after.map(|after| started + after);
        if response.body().is_end() || (due.is_none() && self.idle.is_none()) {
            return Ok(response);
        }
        due.inspect(|due| next.waiter().set_deadline(*due, posted));
        Ok(response.map(|body| {
            body.through(Download {
                posted: posted.clone(),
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
fn time_out(posted: &Posted, resets: bool) -> Break {
    posted.count_timeout();
    ending(posted, resets)
}

pub fn ending(posted: &Posted, resets: bool) -> Break {
    let ending = match resets {
        true => Ending::Reset { scope: Scope::Stream, code: Some(h2::Reason::CANCEL) },
        false => {
            Ending::Respond(Reply::plain(StatusCode::GATEWAY_TIMEOUT, Some(DEADLINE_EXCEEDED), "the call timed out"))
        }
    };
    Break { ending, blame: Blame::Timeout(posted.guard.name.clone()) }
}

/// An upload that is moving is not silence.
struct Upload(Rc<Cell<Instant>>);

impl Layer for Upload {
    fn poll_item(&mut self, cx: &mut Context<'_>, body: &mut Body) -> Poll<Item> {
        let item = std::task::ready!(body.poll_item(cx));
        self.0.set(Instant::now());
        Poll::Ready(item)
    }
}

struct Download {
    posted: Arc<Posted>,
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
        Poll::Ready(Item::Broken(time_out(&self.posted, self.resets)))
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("timeout")?;
        for (key, limit) in [("after", self.after), ("first_byte", self.first_byte), ("idle", self.idle)] {
            limit.iter().try_for_each(|limit| write!(f, " {key} {}", Time(*limit)))?;
        }
        f.write_str(if self.resets { ", then reset" } else { "" })
    }
}
