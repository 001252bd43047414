//! One exchange in flight: a request on HTTP, a turn on TCP. It is counted exactly once, when its [`Open`] is dropped.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use http::request::Parts;

use super::caller::Caller;
use super::{Setup, worker};
use crate::fault::{Blame, Firing, Hold, Lane, Scope};
use crate::metrics::{Cause, Code, Outcome, Record};
use crate::net::Instant;
use crate::rule::Traffic;

/// An exchange that begins later than this after a hold at `accept` was not waiting behind it.
const HANDSHAKE_TIME: Duration = Duration::from_millis(100);
const GRPC_CANCELLED: Code = Code::Grpc(1);

pub struct Exchange {
    pub caller: Rc<Caller>,
    /// What the caller has been told so far.
    pub code: Cell<Code>,
    pub is_grpc: bool,
    pub is_streaming: bool,
    /// Lanes whose stream has ended, for their workers or for the tunnel that follows an upgrade.
    pub lanes: RefCell<[Lane; 2]>,
    slot: usize,
    record: RefCell<Option<Record>>,
    holds: Holds,
    outcome: Cell<Option<Outcome>>,
    is_corrupted: Cell<bool>,
    /// A fault has stopped this attempt, so that giving up on it loses nothing.
    was_stopped: Cell<bool>,
    log: Option<Box<RefCell<LogLine>>>,
}

#[derive(Default)]
struct LogLine {
    method: Option<String>,
    /// Without the query, which may hold secrets.
    path: Option<String>,
    rules: Vec<Arc<str>>,
}

/// Keeps an exchange in flight.
pub struct Open(Rc<Exchange>);

impl Open {
    /// `request` is `None` on TCP and at `accept`.
    pub fn new(caller: &Rc<Caller>, setup: &Setup, traffic: &Traffic, now: Instant) -> Open {
        let (route, is_streaming) = setup.routes.choose(traffic);
        let mut record = Record::open(route.clone(), worker::index(), is_streaming, now);
        if let Some((since, _)) = caller.held_at_accept.take().filter(|(_, until)| now < *until + HANDSHAKE_TIME) {
            record.backdate(since);
        }
        caller.proxy.meter.in_flight.raise();
        Open(Rc::new_cyclic(|weak| Exchange {
            slot: caller.exchanges.borrow_mut().insert(weak.clone()),
            caller: caller.clone(),
            code: Cell::new(Code::None),
            is_grpc: traffic.request.is_some_and(|request| crate::rule::is_grpc(&request.headers)),
            is_streaming,
            lanes: RefCell::default(),
            record: RefCell::new(Some(record)),
            holds: Holds::default(),
            outcome: Cell::default(),
            is_corrupted: Cell::default(),
            was_stopped: Cell::default(),
            log: caller.proxy.logs_exchanges.then(|| Box::new(RefCell::new(LogLine::about(traffic.request)))),
        }))
    }

    /// Ends a wait that turned out not to be an exchange of its own.
    pub fn discard(self) {
        self.record.take();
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
        self.caller.proxy.meter.in_flight.lower();
        self.lanes.take();
        let Some(record) = self.record.take() else { return };
        let outcome = match self.outcome.get().unwrap_or(self.caller.fate.get()) {
            Outcome::Forwarded if self.is_corrupted.get() => Outcome::Injected,
            outcome => outcome,
        };
        if outcome == Outcome::Abandoned && !self.was_stopped.get() {
            self.caller.proxy.meter.abandoned_slow.fetch_add(1, Relaxed);
        }
        let code = if self.is_grpc && outcome == Outcome::Abandoned { GRPC_CANCELLED } else { self.code.get() };
        if let Some(line) = self.log.as_ref().map(|line| line.take()) {
            tracing::info!(
                target: "tarpit::exchange",
                proxy = self.caller.proxy.name,
                client = %self.caller.peer,
                route = record.route(),
                method = line.method,
                path = line.path,
                outcome = outcome.label(),
                %code,
                ms = record.started().elapsed().as_micros() as f64 / 1e3,
                rules = line.rules.join(","),
                "exchange"
            );
        }
        record.finish(outcome, code);
    }
}

impl Exchange {
    pub fn is_open(&self) -> bool {
        self.record.borrow().is_some()
    }

    pub fn with_route<T>(&self, look: impl FnOnce(&str) -> T) -> T {
        look(self.record.borrow().as_ref().map_or("", Record::route))
    }

    /// Forgets an earlier attempt's faults, and frees its worker.
    pub fn begin_attempt(&self) {
        self.lanes.take();
        self.is_corrupted.set(false);
        self.was_stopped.set(false);
    }

    pub fn note_timeout(&self) {
        self.caller.proxy.meter.timed_out_slow.fetch_add((!self.was_stopped.get()).into(), Relaxed);
    }

    pub fn reach_upstream(&self) {
        self.record.borrow_mut().iter_mut().for_each(Record::reach_upstream);
    }

    pub fn note_corrupted(&self) {
        self.is_corrupted.set(true);
    }

    pub fn note_fired(&self, firing: &Firing) {
        self.log.iter().for_each(|line| line.borrow_mut().rules.push(firing.name().clone()));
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

pub fn outcome_of(blame: &Blame) -> Outcome {
    match blame {
        Blame::Rule(_) => Outcome::Injected,
        Blame::Timeout(_) | Blame::Guard(_) => Outcome::Guarded,
        Blame::Upstream(_) => Outcome::UpstreamError,
        Blame::Caller => Outcome::Abandoned,
    }
}

impl LogLine {
    fn about(request: Option<&Parts>) -> LogLine {
        let (method, path) = request.map(|request| (request.method.to_string(), request.uri.path().to_owned())).unzip();
        LogLine { method, path, rules: Vec::new() }
    }
}

const HOLDS: [Hold; 4] = [Hold::Stopped(Scope::Connection), Hold::Stopped(Scope::Stream), Hold::Slowed, Hold::Queued];

/// How many holders there are of each kind.
#[derive(Default)]
pub struct Holds([Cell<u32>; HOLDS.len()]);

impl Holds {
    pub fn worst(&self) -> Hold {
        self.0.iter().position(|count| count.get() > 0).map_or(Hold::Free, |kind| HOLDS[kind])
    }

    fn change(&self, from: Hold, to: Hold) {
        for (kind, count) in HOLDS.into_iter().zip(&self.0) {
            count.update(|count| count + u32::from(kind == to) - u32::from(kind == from));
        }
    }
}

/// One party's hold on an exchange, let go on drop.
pub struct Holder {
    pub exchange: Rc<Exchange>,
    hold: Hold,
}

impl Holder {
    pub fn new(exchange: &Rc<Exchange>) -> Holder {
        Holder { exchange: exchange.clone(), hold: Hold::Free }
    }

    /// `running` is the task that says so.
    pub fn set(&mut self, hold: Hold, running: &Waker) {
        let before = std::mem::replace(&mut self.hold, hold);
        if before != hold {
            self.exchange.holds.change(before, hold);
            self.exchange.caller.holds.change(before, hold);
            self.exchange.note_cause();
            self.exchange.was_stopped.update(|so_far| so_far || matches!(hold, Hold::Stopped(_)));
            // Its task must start to watch for the caller leaving, or end a silence.
            if before == Hold::Free || [before, hold].contains(&Hold::Stopped(Scope::Connection)) {
                self.exchange.caller.wake(running);
            }
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.set(Hold::Free, Waker::noop());
    }
}
