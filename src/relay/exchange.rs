//! One exchange in flight: a request on HTTP, a turn on TCP. It is counted exactly once, when its [`ExchangeGuard`] is dropped.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::destination::Readers;
use super::downstream::{Downstream, OpenExchange};
use super::hold::Holds;
use super::snapshot::Snapshot;
use super::trace::Event;
use super::worker;
use crate::fault::{Abort, Blame, FaultChain, Firing, Hold};
use crate::grpc;
use crate::guard::ActiveGuard;
use crate::metrics::{Cause, Code, Details, InFlight, Outcome, Record, RouteMeter, Silence};
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::spec::Traffic;

/// An exchange that begins later than this after a hold at `accept` was not waiting behind it.
const HANDSHAKE_TIME: Duration = Duration::from_millis(100);

pub struct Exchange {
    pub downstream: Rc<Downstream>,
    /// What the caller has been told so far.
    pub code: Cell<Code>,
    pub is_grpc: bool,
    pub is_streaming: bool,
    /// Fault chains whose stream has ended, for their workers or for the tunnel that follows an upgrade.
    pub chains: RefCell<[FaultChain; 2]>,
    route: Arc<RouteMeter>,
    slot: usize,
    /// `None` for one that is not counted.
    in_flight: RefCell<Option<InFlight>>,
    pub holds: Holds,
    outcome: Cell<Option<Outcome>>,
    is_corrupted: Cell<bool>,

    /// Rises whenever an attempt is over, and when the exchange is.
    attempt: Cell<u32>,
    /// Set if a guard or a drawn fault may yet act on it.
    pub is_intervened: Cell<bool>,
    deadline: RefCell<Option<Box<Deadline>>>,
}

/// A direction, and the index of its fault chain.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Request,
    Response,
}

/// When a timeout guard gives up.
struct Deadline {
    at: Instant,
    guard: Arc<ActiveGuard>,
    alarm: Alarm,
}

/// Keeps an exchange in flight.
pub struct ExchangeGuard(Rc<Exchange>);

impl ExchangeGuard {
    pub fn new(downstream: &Rc<Downstream>, snapshot: &Snapshot, traffic: &Traffic, now: Instant) -> ExchangeGuard {
        ExchangeGuard::expecting(Silence::Waiting, downstream, snapshot, traffic, now)
    }

    pub fn expecting(
        silence: Silence,
        downstream: &Rc<Downstream>,
        snapshot: &Snapshot,
        traffic: &Traffic,
        now: Instant,
    ) -> ExchangeGuard {
        let exchange = ExchangeGuard::uncounted(downstream, snapshot, traffic);
        let silence = if exchange.is_streaming { Silence::Streaming } else { silence };
        let Readers { log, tap } = &downstream.destination.readers;
        let details = (*log || tap.is_some()).then(|| {
            let request =
                traffic.request.map(|head| (head.method.clone(), crate::spool::path_to_show(head).to_owned()));
            Box::new(Details {
                destination: downstream.destination.name.clone(),
                route: exchange.route().into(),
                command: traffic.command.map(|command| command.describe()),
                request,
                ..Details::default()
            })
        });
        let record = Record { details, is_grpc: exchange.is_grpc, ..Record::new(downstream.peer, silence, now) };
        let mut in_flight = InFlight::begin(exchange.route.clone(), worker::index(), record);
        if let Some((since, _)) = downstream.held_at_accept.take().filter(|(_, until)| now < *until + HANDSHAKE_TIME) {
            in_flight.backdate(since);
        }
        exchange.in_flight.replace(Some(in_flight));
        exchange
    }

    /// For a spool's delivery, which meets the faults but keeps no caller waiting.
    pub fn uncounted(downstream: &Rc<Downstream>, snapshot: &Snapshot, traffic: &Traffic) -> ExchangeGuard {
        let (route, is_streaming) = snapshot.routes.choose(traffic);

        ExchangeGuard(Rc::new_cyclic(|weak| Exchange {
            slot: downstream.exchanges.borrow_mut().insert(Weak::<Exchange>::clone(weak)),
            downstream: downstream.clone(),
            code: Cell::new(Code::None),
            is_grpc: traffic.request.is_some_and(|request| grpc::is_grpc(&request.headers)),
            is_streaming,
            route: route.clone(),
            chains: RefCell::default(),
            in_flight: RefCell::default(),
            holds: Holds::default(),
            outcome: Cell::default(),
            is_corrupted: Cell::default(),

            attempt: Cell::default(),
            is_intervened: Cell::default(),
            deadline: RefCell::default(),
        }))
    }

    /// Ends a wait that turned out not to be an exchange of its own.
    pub fn discard(self) {
        self.in_flight.take();
    }
}

impl Exchange {
    /// For HTTP/1, which has one at a time.
    pub fn only_one_of(downstream: &Downstream) -> Option<Rc<Exchange>> {
        let open: Rc<dyn Any> = downstream.exchanges.borrow().iter().find_map(|(_, exchange)| exchange.upgrade())?;
        open.downcast().ok()
    }

    /// Counts it now, although its traffic may go on.
    pub fn conclude(&self) {
        let Some(mut in_flight) = self.in_flight.take() else { return };
        let outcome = match self.outcome.get().unwrap_or(self.downstream.fate.get()) {
            Outcome::Forwarded if self.is_corrupted.get() => Outcome::Injected,
            outcome => outcome,
        };
        if outcome == Outcome::Abandoned && in_flight.record.stopped_at.is_none() {
            self.downstream.destination.meter.abandoned_slow.fetch_add(1, Relaxed);
        }
        let code =
            if self.is_grpc && outcome == Outcome::Abandoned { Code::Grpc(grpc::CANCELLED) } else { self.code.get() };
        let record = in_flight.finish(outcome, code);
        if self.downstream.destination.readers.log {
            record.log();
        }
        self.downstream.trace(|| Event::Ended(record.clone()));
    }

    /// Counts `count` pipelined statements that shared this exchange, and have ended just now.
    pub fn count_alike(&self, code: Code, count: u64) {
        if count > 0 {
            self.measure(|in_flight| {
                in_flight.count_alike(self.outcome.get().unwrap_or(Outcome::Forwarded), code, count)
            });
        }
    }

    /// Sets the deadlines of the guards that cover it, on a protocol whose only guard is `timeout`.
    pub fn start_timeouts(&self, snapshot: &Snapshot, traffic: &Traffic, now: Instant) {
        for guard in snapshot.guards.iter().filter(|guard| guard.covers(traffic)) {
            guard.turn_limit().inspect(|limit| self.set_deadline(now + *limit, guard));
        }
    }

    pub fn attempt(&self) -> u32 {
        self.attempt.get()
    }

    /// Frees what the latest attempt's faults still hold, such as a worker.
    pub fn end_attempt(&self) {
        self.attempt.update(|attempt| attempt + 1);
        self.chains.take();
        self.clear_deadline();
    }

    pub fn clear_deadline(&self) {
        self.deadline.take();
    }

    pub fn suspend(&self) {
        self.measure(InFlight::suspend);
    }

    /// The earliest deadline stands.
    pub fn set_deadline(&self, at: Instant, guard: &Arc<ActiveGuard>) {
        let mut deadline = self.deadline.borrow_mut();
        if deadline.as_ref().is_none_or(|known| at < known.at) {
            *deadline = Some(Box::new(Deadline { at, guard: guard.clone(), alarm: Alarm::default() }));
        }
    }

    /// Resolves if a guard gives up on it. One that has been cut short already is not counted again.
    pub fn poll_deadline(&self, cx: &mut Context<'_>) -> Poll<Abort> {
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
        self.measure(InFlight::begin_attempt);
    }

    pub fn note_timeout(&self) {
        self.measure(|InFlight { record, .. }| {
            record.timed_out = true;
            self.downstream.destination.meter.timed_out_slow.fetch_add(record.stopped_at.is_none().into(), Relaxed);
        });
    }

    /// So many more bytes of the response's body are on their way to the caller.
    pub fn note_answered(&self, bytes: usize) {
        self.describe(|details| details.response_bytes += bytes as u64);
    }

    pub fn reach_upstream(&self) {
        self.measure(|in_flight| in_flight.record.reached_upstream = true);
    }

    pub fn note_corrupted(&self) {
        self.is_corrupted.set(true);
    }

    pub fn note_fired(&self, firing: &Firing) {
        self.describe(|details| details.rules.push(firing.name().clone()));
    }

    /// The first verdict stands.
    pub fn settle(&self, outcome: Outcome) {
        self.outcome.update(|known| known.or(Some(outcome)));
    }

    fn measure(&self, change: impl FnOnce(&mut InFlight)) {
        self.in_flight.borrow_mut().as_mut().map(change);
    }

    fn describe(&self, change: impl FnOnce(&mut Details)) {
        self.measure(|in_flight| _ = in_flight.record.details.as_deref_mut().map(change));
    }
}

impl OpenExchange for Exchange {
    fn route(&self) -> &str {
        self.route.name()
    }
    fn note_cause(&self) {
        let hold = self.holds.worst();
        let cause = match hold {
            _ if self.downstream.outage().is_some() => Cause::Injected,
            Hold::Free => Cause::Upstream,
            Hold::Queued => Cause::Queued,
            Hold::Slowed | Hold::Stopped(_) => Cause::Injected,
        };
        self.measure(|in_flight| in_flight.wait_on(cause, matches!(hold, Hold::Stopped(_))));
    }
}

impl Deref for ExchangeGuard {
    type Target = Rc<Exchange>;

    fn deref(&self) -> &Rc<Exchange> {
        &self.0
    }
}

impl Drop for ExchangeGuard {
    fn drop(&mut self) {
        self.downstream.exchanges.borrow_mut().remove(self.slot);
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
