//! One exchange in flight: a request on HTTP, a turn on TCP. It is counted exactly once, when its [`Open`] is dropped.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::request::Parts;

use super::caller::Caller;
use super::hold::Holds;
use super::trace::{Event, Traced};
use super::{Setup, worker};
use crate::fault::{Blame, Break, Firing, Hold, Lane};
use crate::grpc;
use crate::guard::Posted;
use crate::metrics::{Cause, Code, History, Outcome, Record, RouteMeter, Silence};
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::rule::Traffic;

/// An exchange that begins later than this after a hold at `accept` was not waiting behind it.
const HANDSHAKE_TIME: Duration = Duration::from_millis(100);

pub struct Exchange {
    pub caller: Rc<Caller>,
    /// What the caller has been told so far.
    pub code: Cell<Code>,
    pub is_grpc: bool,
    pub is_streaming: bool,
    /// Lanes whose stream has ended, for their workers or for the tunnel that follows an upgrade.
    pub lanes: RefCell<[Lane; 2]>,
    route: Arc<RouteMeter>,
    slot: usize,
    /// `None` for one that is not counted.
    record: RefCell<Option<Record>>,
    pub holds: Holds,
    outcome: Cell<Option<Outcome>>,
    is_corrupted: Cell<bool>,
    history: Cell<History>,
    /// Rises whenever an attempt is over, and when the exchange is.
    attempt: Cell<u32>,
    /// Set if a guard or a drawn fault may yet act on it.
    pub is_intervened: Cell<bool>,
    deadline: RefCell<Option<Box<Deadline>>>,
    details: Option<Box<RefCell<Details>>>,
}

/// A direction, and the index of its lane.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Request,
    Response,
}

/// Kept only for the log, or for a trace.
#[derive(Default)]
struct Details {
    rules: Vec<Arc<str>>,
    traced: Traced,
}

/// When a timeout guard gives up.
struct Deadline {
    at: Instant,
    guard: Arc<Posted>,
    alarm: Alarm,
}

/// Keeps an exchange in flight.
pub struct Open(Rc<Exchange>);

impl Open {
    pub fn new(caller: &Rc<Caller>, setup: &Setup, traffic: &Traffic, now: Instant) -> Open {
        Open::expecting(Silence::Waiting, caller, setup, traffic, now)
    }

    pub fn expecting(silence: Silence, caller: &Rc<Caller>, setup: &Setup, traffic: &Traffic, now: Instant) -> Open {
        let open = Open::uncounted(caller, setup, traffic);
        let silence = if open.is_streaming { Silence::Streaming } else { silence };
        let mut record = Record::open(open.route.clone(), worker::index(), silence, now);
        if let Some((since, _)) = caller.held_at_accept.take().filter(|(_, until)| now < *until + HANDSHAKE_TIME) {
            record.backdate(since);
        }

        open.record.replace(Some(record));
        open
    }

    /// For a spool's delivery, which meets the faults but keeps no caller waiting.
    pub fn uncounted(caller: &Rc<Caller>, setup: &Setup, traffic: &Traffic) -> Open {
        let (route, is_streaming) = setup.routes.choose(traffic);
        let wants_details = caller.proxy.logs_exchanges || caller.proxy.tap.is_some();
        Open(Rc::new_cyclic(|weak| Exchange {
            slot: caller.exchanges.borrow_mut().insert(weak.clone()),
            caller: caller.clone(),
            code: Cell::new(Code::None),
            is_grpc: traffic.request.is_some_and(|request| grpc::is_grpc(&request.headers)),
            is_streaming,
            route: route.clone(),
            lanes: RefCell::default(),
            record: RefCell::default(),
            holds: Holds::default(),
            outcome: Cell::default(),
            is_corrupted: Cell::default(),
            history: Cell::default(),
            attempt: Cell::default(),
            is_intervened: Cell::default(),
            deadline: RefCell::default(),
            details: wants_details.then(|| Box::new(RefCell::new(Details::about(traffic.request)))),
        }))
    }

    /// Ends a wait that turned out not to be an exchange of its own.
    pub fn discard(self) {
        self.record.take();
    }
}

impl Exchange {
    fn tell(&self, Details { rules, traced }: Details, began: Instant, outcome: Outcome, code: Code) {
        if self.caller.proxy.logs_exchanges {
            tracing::info!(
                target: "tarpit::exchange",
                proxy = self.caller.proxy.name,
                client = %self.caller.peer,
                route = self.route(),
                method = traced.method.as_ref().map(http::Method::as_str),
                path = traced.path,
                outcome = outcome.label(),
                %code,
                ms = began.elapsed().as_micros() as f64 / 1e3,
                rules = rules.join(","),
                "exchange"
            );
        }
        self.caller.trace(|| Event::Ended { began, outcome, is_grpc: self.is_grpc, traced });
    }

    /// Counts it now, although its traffic may go on.
    pub fn conclude(&self) {
        let Some(record) = self.record.take() else { return };
        let outcome = match self.outcome.get().unwrap_or(self.caller.fate.get()) {
            Outcome::Forwarded if self.is_corrupted.get() => Outcome::Injected,
            outcome => outcome,
        };
        if outcome == Outcome::Abandoned && !self.history.get().was_stopped {
            self.caller.proxy.meter.abandoned_slow.fetch_add(1, Relaxed);
        }
        let code =
            if self.is_grpc && outcome == Outcome::Abandoned { Code::Grpc(grpc::CANCELLED) } else { self.code.get() };
        self.details.iter().for_each(|details| self.tell(details.take(), record.started(), outcome, code));
        record.finish(outcome, code, self.history.get());
    }

    pub fn attempt(&self) -> u32 {
        self.attempt.get()
    }

    /// Frees what the latest attempt's faults still hold, such as a worker.
    pub fn end_attempt(&self) {
        self.attempt.update(|attempt| attempt + 1);
        self.lanes.take();
        self.deadline.take();
    }

    pub fn suspend(&self) {
        self.record.borrow_mut().iter_mut().for_each(Record::suspend);
    }

    /// The earliest deadline stands.
    pub fn set_deadline(&self, at: Instant, guard: &Arc<Posted>) {
        let mut deadline = self.deadline.borrow_mut();
        if deadline.as_ref().is_none_or(|known| at < known.at) {
            *deadline = Some(Box::new(Deadline { at, guard: guard.clone(), alarm: Alarm::default() }));
        }
    }

    /// Resolves if a guard gives up on it. One that has been cut short already is not counted again.
    pub fn poll_deadline(&self, cx: &mut Context<'_>) -> Poll<Break> {
        let mut deadline = self.deadline.borrow_mut();
        let Some(Deadline { at, guard, alarm }) = deadline.as_deref_mut() else { return Poll::Pending };
        ready!(alarm.poll_until(cx, *at));
        if !self.is_settled() {
            guard.count_timeout();
            self.note_timeout();
            self.settle(Outcome::Guarded);
        }
        Poll::Ready(guard.cut_short())
    }

    pub fn is_settled(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn route(&self) -> &str {
        self.route.name()
    }

    /// Forgets an earlier attempt's faults.
    pub fn begin_attempt(&self) {
        self.is_corrupted.set(false);
        self.history.take();
        self.record.borrow_mut().iter_mut().for_each(Record::begin_attempt);
    }

    pub fn note_timeout(&self) {
        self.history.update(|history| History { timed_out: true, ..history });
        self.caller.proxy.meter.timed_out_slow.fetch_add((!self.history.get().was_stopped).into(), Relaxed);
    }

    /// So many more bytes of the answer's body are on their way to the caller.
    pub fn note_answered(&self, bytes: usize) {
        self.details.iter().for_each(|details| details.borrow_mut().traced.body += bytes as u64);
    }

    pub fn note_stopped(&self) {
        self.history.update(|history| History { was_stopped: true, ..history });
        self.details.iter().for_each(|details| details.borrow_mut().traced.stopped = Some(Instant::now()));
    }

    pub fn reach_upstream(&self) {
        self.record.borrow_mut().iter_mut().for_each(Record::reach_upstream);
    }

    pub fn note_corrupted(&self) {
        self.is_corrupted.set(true);
    }

    pub fn note_fired(&self, firing: &Firing) {
        self.details.iter().for_each(|details| details.borrow_mut().rules.push(firing.name().clone()));
    }

    /// The first verdict stands.
    pub fn settle(&self, outcome: Outcome) {
        self.outcome.update(|known| known.or(Some(outcome)));
    }

    pub fn note_cause(&self) {
        let cause = match self.holds.worst() {
            _ if self.caller.outage().is_some() => Cause::Injected,
            Hold::Free => Cause::Upstream,
            Hold::Queued => Cause::Queued,
            Hold::Slowed | Hold::Stopped(_) => Cause::Injected,
        };
        self.record.borrow_mut().iter_mut().for_each(|record| record.wait_on(cause));
    }
}

impl Deref for Open {
    type Target = Rc<Exchange>;

    fn deref(&self) -> &Rc<Exchange> {
        &self.0
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.caller.exchanges.borrow_mut().remove(self.slot);
        self.end_attempt();
        self.conclude();
    }
}

pub fn outcome_of(blame: &Blame) -> Outcome {
    match blame {
        Blame::Rule(_) => Outcome::Injected,
        Blame::Timeout(_) | Blame::Guard(_) => Outcome::Guarded,
        Blame::Upstream(_) => Outcome::UpstreamError,
        Blame::Caller => Outcome::Abandoned,
    }
}

impl Details {
    fn about(request: Option<&Parts>) -> Details {
        let (method, path) = request.map(|request| (request.method.clone(), request.uri.path().to_owned())).unzip();
        Details { rules: Vec::new(), traced: Traced { method, path, ..Traced::default() } }
    }
}
