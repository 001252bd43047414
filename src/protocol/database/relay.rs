//! Relays a database connection message by message, and gives each exchange its faults.
//!
//! A request that a fault holds keeps the requests behind it waiting, and likewise a reply. So all keep their order, and
//! the delays of a pipeline add up, as a server's own would.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::cancel::Cancellable;
use super::dialect::{Dialect, ReplyRole, RequestRole, Stop};
use super::exchanges::Exchanges;
use super::flow::{Faults, Flow, Progress};
use crate::fault::{Abort, Blame, Hold};
use crate::metrics::{Code, Outcome};
use crate::net::timer::Alarm;
use crate::net::{End, Instant, Socket};
use crate::protocol::tcp::QUIET;
use crate::relay::{Connection, Holder, PROMPT_FIN, outcome_of};
use crate::spec::{Ending, LocalReply, Scope, ServerError, Sql};

const MAX_OPEN: usize = 100_000;

pub enum Exit {
    Ended(Abort),
    /// The rest cannot be read, for this reason. All that has not been passed on is back in the sockets.
    Unread(&'static str),
}

pub struct Relay<'a, D> {
    connection: &'a Connection,
    upstream: &'a Socket,
    dialect: D,
    requests: Flow,
    replies: Flow,
    exchanges: Exchanges,
    /// The role of the reply that is passing.
    reply_role: ReplyRole,
    /// Of the request that is held: whether it is a COMMIT, and how it can be cancelled.
    commits: bool,
    cancellable: Option<Cancellable>,
    /// A fault ends the connection once the exchanges before its own have been answered.
    ending: Option<Abort>,
    unread: Option<&'static str>,
    last_request: Instant,
    /// The caller has sent its FIN, or the upstream takes no more.
    are_requests_over: bool,
    /// Its FIN has been seen, and came at once.
    has_half_closed: bool,
    was_stopped: bool,
    quiet: Alarm,
}

impl<'a, D: Dialect> Relay<'a, D> {
    pub fn new(connection: &'a Connection, upstream: &'a Socket, dialect: D) -> Self {
        let (requests, replies, exchanges, commits, cancellable, ending, unread, are_requests_over, was_stopped, quiet) =
            Default::default();
        let (reply_role, last_request) = (ReplyRole::Aside, Instant::now());
        Relay {
            connection,
            upstream,
            dialect,
            requests,
            replies,
            exchanges,
            reply_role,
            commits,
            cancellable,
            ending,
            unread,
            last_request,
            are_requests_over,
            has_half_closed: false,
            was_stopped,
            quiet,
        }
    }

    pub async fn run(mut self) -> Exit {
        let exit = poll_fn(|cx| self.poll(cx)).await;
        (self.requests.faults, self.replies.faults) = (None, None);
        let (caller, upstream) = (&self.connection.socket, self.upstream);
        match &exit {
            Exit::Ended(abort) => self.exchanges.end_all(Some(outcome_of(&abort.blame))),
            Exit::Unread(_) => {
                self.exchanges.end_all(None);
                self.requests.give_back(caller);
                self.replies.give_back(upstream);
            }
        }
        if !matches!(exit, Exit::Ended(Abort { blame: Blame::Caller | Blame::Timeout(_), .. })) {
            let (requests, replies) = (&mut self.requests, &mut self.replies);
            let _ = tokio::join!(
                poll_fn(|cx| requests.poll_write(cx, upstream)),
                poll_fn(|cx| replies.poll_write(cx, caller))
            );
        }
        exit
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Exit> {
        // Its hang may just have been lifted, and the statement of a caller who has left must not run.
        if self.was_stopped && self.connection.socket.has_just_left() {
            return Poll::Ready(left(End::Fin));
        }
        let passed = self.pass_requests(cx).and_then(|()| self.pass_replies(cx));
        self.exchanges.count();
        if let Err(abort) = passed {
            return Poll::Ready(Exit::Ended(abort));
        }
        if let Some(abort) = self.ending.take_if(|_| self.exchanges.len() <= 1) {
            return Poll::Ready(Exit::Ended(abort));
        }
        if let Some(why) = self.unread.filter(|_| self.requests.faults.is_none() && self.replies.faults.is_none()) {
            return Poll::Ready(Exit::Unread(why));
        }
        if let Poll::Ready(abort) = self.exchanges.poll_timeout(cx) {
            return Poll::Ready(Exit::Ended(abort));
        }
        let hold = self.requests.hold().max(self.replies.hold());
        self.was_stopped = matches!(self.requests.hold(), Hold::Stopped(_));
        if (hold != Hold::Free || self.ending.is_some())
            && let Poll::Ready(end) = self.connection.socket.poll_gone(cx)
            && (end == End::Reset || matches!(hold, Hold::Stopped(_)) || self.has_given_up())
        {
            return Poll::Ready(left(end));
        }
        if !self.connection.downstream.is_draining() || !self.exchanges.is_empty() {
            return Poll::Pending;
        }
        ready!(self.quiet.poll_until(cx, self.last_request + QUIET));
        Poll::Ready(left(End::Fin))
    }

    /// At the caller's FIN. One that follows its request at once is a half-close, and the reply is still wanted.
    fn has_given_up(&mut self) -> bool {
        let was_prompt = std::mem::replace(&mut self.has_half_closed, true);
        !was_prompt && self.last_request.elapsed() > PROMPT_FIN
    }

    fn pass_requests(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        let caller = &self.connection.socket;
        let mut read_at = None;
        while !self.are_requests_over {
            self.scan_requests(cx, read_at.take());
            match self.requests.poll_write(cx, self.upstream) {
                Poll::Ready(Ok(true)) if self.requests.faults.is_some() => continue,
                Poll::Ready(Ok(_)) => {}
                // What the upstream said before it went is still to be read.
                Poll::Ready(Err(_)) => self.are_requests_over = true,
                Poll::Pending if caller.poll_hangup(cx) == Poll::Ready(End::Reset) => {
                    return Err(abandoned(End::Reset));
                }
                Poll::Pending => break,
            }
            if !self.requests.wants_input() || self.ending.is_some() || self.unread.is_some() {
                break;
            }
            match self.requests.poll_read(cx, caller) {
                Poll::Ready(Ok(true)) => self.last_request = *read_at.insert(Instant::now()),
                Poll::Ready(Ok(false)) if self.has_given_up() && !self.exchanges.is_empty() => {
                    return Err(abandoned(End::Fin));
                }
                Poll::Ready(Ok(false)) => {
                    self.are_requests_over = self.upstream.poll_shutdown(cx).is_ready();
                    break;
                }
                Poll::Ready(Err(_)) => return Err(abandoned(End::Reset)),
                Poll::Pending => break,
            }
        }
        Ok(())
    }

    /// Deals with the requests that have been read, as far as the faults let them pass.
    fn scan_requests(&mut self, cx: &mut Context<'_>, mut now: Option<Instant>) {
        let downstream = &self.connection.downstream;
        let (snapshot, mut prelude) = (std::cell::LazyCell::new(|| downstream.destination.snapshot.load()), 0);
        while self.ending.is_none()
            && self.advance_request(cx)
            && self.unread.is_none()
            && !self.requests.unread().is_empty()
        {
            let read = if self.exchanges.len() < MAX_OPEN {
                self.dialect.read_request(self.requests.unread())
            } else {
                Err(Stop::Unknown("too many statements are unanswered"))
            };
            let request = match read {
                Ok(request) => request,
                Err(Stop::Incomplete) => return,
                Err(Stop::Unknown(why)) => return self.unread = Some(why),
            };
            self.requests.begin_message(request.length);
            let faults = match request.role {
                RequestRole::Begins { waits } => self.dialect.describe(self.requests.unread(), |command| {
                    let (traffic, now) = (
                        downstream.traffic().with_command(D::PROTOCOL, command),
                        *now.get_or_insert_with(Instant::now),
                    );
                    let faults = self.exchanges.begin(downstream, &snapshot, traffic, waits, now)?;
                    self.commits = command.sql.is_some_and(Sql::commits);
                    Some(faults)
                }),
                RequestRole::Continues => {
                    let faulted = self.exchanges.latest().filter(|latest| !latest.request.is_clear());
                    faulted.map(|latest| (std::mem::take(&mut latest.request), latest.exchange.clone()))
                }
                RequestRole::Dropped => {
                    self.requests.replace_message(&[]);
                    None
                }
                RequestRole::Prelude | RequestRole::Aside => None,
            };
            if let Some((chain, exchange)) = faults {
                let mut faults = Faults::new(chain, Holder::new(&exchange), true);
                if request.role != RequestRole::Continues {
                    faults.prelude = self.requests.take_back(prelude);
                    self.requests.send(if self.exchanges.len() > 1 { D::FLUSH } else { &[] });
                    self.cancellable = self.dialect.cancel_key().map(Cancellable::new);
                }
                (self.requests.faults, now) = (Some(faults), None);
            }
            prelude = if request.role == RequestRole::Prelude { prelude + request.length as usize } else { 0 };
        }
    }

    /// Returns whether the current request has passed.
    #[inline]
    fn advance_request(&mut self, cx: &mut Context<'_>) -> bool {
        match self.requests.advance(cx) {
            Ok(Progress::MessageMoved) => true,
            progress => self.finish_faulted_request(cx, progress),
        }
    }

    fn finish_faulted_request(&mut self, cx: &mut Context<'_>, progress: Result<Progress, Abort>) -> bool {
        let is_slow = matches!(self.requests.hold(), Hold::Slowed | Hold::Queued) && !self.requests.has_passed_any();
        let is_cancelled = self.cancellable.as_ref().is_some_and(|held| held.is_cancelled(cx.waker())) && is_slow;
        let Some(mut faults) =
            self.requests.faults.take_if(|_| progress.as_ref().ok() != Some(&Progress::Waiting) || is_cancelled)
        else {
            return false;
        };
        self.cancellable = None;
        let exchange = faults.holder.exchange.clone();
        let error = match progress {
            Ok(Progress::Waiting) => Some(ServerError {
                code: Code::SqlState(*b"57014"),
                state: "",
                text: "canceling statement due to user request".into(),
            }),
            Ok(_) => None,
            Err(Abort { ending: Ending::Respond(reply), blame: Blame::Rule(rule) }) if reply.error.is_some() => {
                error_of::<D>(&reply, &rule)
            }
            Err(abort) => {
                exchange.settle(outcome_of(&abort.blame));
                self.ending = Some(abort);
                return false;
            }
        };
        let latest = self.exchanges.latest().filter(|latest| std::rc::Rc::ptr_eq(&latest.exchange, &exchange));
        match (error, latest) {
            (Some(error), Some(latest)) => {
                exchange.settle(Outcome::Injected);
                latest.response = Default::default();
                self.requests.replace_message(&[faults.prelude, self.dialect.inject(&error, self.commits)].concat());
            }
            (Some(_), None) => self.requests.replace_message(&[]),
            (None, latest) => {
                exchange.reach_upstream();
                faults.chain.end_head_delays();
                latest.into_iter().for_each(|latest| latest.request = std::mem::take(&mut faults.chain));
            }
        }
        self.requests.advance(cx).is_ok_and(|progress| progress == Progress::MessageMoved)
    }

    fn pass_replies(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        let Connection { downstream, socket: caller } = self.connection;
        loop {
            self.scan_replies(cx)?;
            // Before the write, so that a caller who has its reply finds it counted.
            self.exchanges.count();
            match self.replies.poll_write(cx, caller) {
                Poll::Ready(Ok(true)) if self.replies.faults.is_some() => continue,
                Poll::Ready(Ok(_))
                    if self.replies.wants_input() && (self.unread.is_none() || self.replies.faults.is_some()) => {}
                Poll::Ready(Err(_)) => return Err(abandoned(End::Reset)),
                _ => return Ok(()),
            }
            match self.replies.poll_read(cx, self.upstream) {
                Poll::Ready(Ok(true)) => {}
                Poll::Ready(_) => {
                    // Half a message is the upstream's own doing, so the caller gets that too.
                    self.replies.pass_the_rest();
                    return Err(downstream.destination.upstream_closed(self.upstream, Scope::Connection));
                }
                Poll::Pending => return Ok(()),
            }
        }
    }

    fn scan_replies(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        loop {
            let progress = self.replies.advance(cx)?;
            if progress == Progress::Waiting {
                return Ok(());
            }
            if progress == Progress::ChainEmptied {
                self.replies.faults = None;
            }
            match std::mem::replace(&mut self.reply_role, ReplyRole::Aside) {
                ReplyRole::Ends(code) => self.exchanges.end(code),
                ReplyRole::Closes(code) => {
                    self.exchanges.end(code);
                    return Err(Abort { ending: Ending::Close(Scope::Connection), blame: Blame::Rule("".into()) });
                }
                _ => {}
            }
            if self.replies.unread().is_empty() {
                return Ok(());
            }
            let reply = match self.dialect.read_reply(self.replies.unread()) {
                Ok(reply) => reply,
                Err(Stop::Incomplete) => return Ok(()),
                Err(Stop::Unknown(why)) => {
                    let is_emptying = self
                        .replies
                        .faults
                        .as_mut()
                        .is_some_and(|faults| !std::mem::replace(&mut faults.is_last, true));
                    self.unread = Some(why);
                    if is_emptying { continue } else { return Ok(()) }
                }
            };
            self.reply_role = reply.role;
            self.replies.begin_message(reply.length);
            reply.rewritten.iter().for_each(|bytes| self.replies.replace_message(bytes));
            if let Some(oldest) = self.exchanges.oldest().filter(|_| reply.role != ReplyRole::Aside) {
                if reply.role == ReplyRole::Pauses {
                    oldest.exchange.clear_deadline();
                    oldest.exchange.suspend();
                }
                if !oldest.response.is_clear() {
                    self.replies.faults =
                        Some(Faults::new(std::mem::take(&mut oldest.response), Holder::new(&oldest.exchange), false));
                }
            }
            if let Some(faults) = &mut self.replies.faults {
                faults.is_last = matches!(reply.role, ReplyRole::Ends(_) | ReplyRole::Closes(_));
            }
        }
    }
}

/// A connection that an outage or a departure cuts is dropped without a word.
impl<D> Drop for Relay<'_, D> {
    fn drop(&mut self) {
        self.exchanges.end_all(Some(self.connection.downstream.fate.get()));
    }
}

fn error_of<D: Dialect>(reply: &LocalReply, rule: &str) -> Option<ServerError> {
    let error = ServerError::read(reply.error.as_ref()?, D::PROTOCOL).ok()?;
    let is_redirect = matches!(error.code, Code::Named("MOVED" | "ASK"));
    let text = match &reply.body[..] {
        [] if is_redirect => error.text,
        [] => format!("{} (injected by tarpit: {rule})", error.text).trim().into(),
        message => String::from_utf8_lossy(message).into(),
    };
    Some(ServerError { text, ..error })
}

fn abandoned(end: End) -> Abort {
    Abort { ending: Ending::like(end, Scope::Connection), blame: Blame::Caller }
}

fn left(end: End) -> Exit {
    Exit::Ended(abandoned(end))
}
