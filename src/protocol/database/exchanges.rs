//! The exchanges of one database connection that have yet to be answered, oldest first.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use crate::fault::{Abort, FaultChain};
use crate::metrics::{Code, Outcome, Silence};
use crate::net::Instant;
use crate::relay::downstream::Downstream;
use crate::relay::{Exchange, ExchangeGuard, Snapshot};
use crate::spec::Traffic;

/// Beyond this many, exchanges without a fault share an entry whatever else sets them apart.
const MANY: usize = 10_000;

#[derive(Default)]
pub struct Exchanges {
    open: VecDeque<Open>,
    /// How many of the oldest entry's exchanges have succeeded, and have yet to be counted.
    uncounted: u64,
}

/// One exchange, or a run of pipelined ones that arrived together and that nothing sets apart.
pub struct Open {
    pub exchange: ExchangeGuard,
    /// What is left of the request's faults once that has passed: a worker, or what acts on the rows of a COPY.
    pub request: FaultChain,
    pub response: FaultChain,
    count: u64,
    /// When it was read, if others may join it.
    joinable: Option<Instant>,
    waits: bool,
}

impl Exchanges {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn oldest(&mut self) -> Option<&mut Open> {
        self.open.front_mut()
    }

    pub fn latest(&mut self) -> Option<&mut Open> {
        self.open.back_mut()
    }

    /// Draws an exchange's faults. `waits` says that the server may hold its reply on purpose. Returns the request's faults,
    /// if it has any.
    #[inline]
    pub fn begin(
        &mut self,
        downstream: &Rc<Downstream>,
        snapshot: &Snapshot,
        traffic: Traffic,
        waits: bool,
        now: Instant,
    ) -> Option<(FaultChain, Rc<Exchange>)> {
        let route = snapshot.routes.choose(&traffic).0.name();
        let traffic = traffic.on_route(route);
        let plan = snapshot.rules.for_exchange(&traffic, now);
        let readers = &downstream.destination.readers;
        let is_plain = plan.is_empty() && !waits;
        let is_joinable = is_plain && snapshot.guards.is_empty() && !readers.log && readers.tap.is_none();
        let is_crowded = self.open.len() >= MANY && is_plain;
        match self.open.back_mut() {
            Some(latest)
                if is_joinable && latest.joinable == Some(now) && std::ptr::eq(latest.exchange.route(), route) =>
            {
                latest.count += 1
            }
            Some(latest)
                if is_crowded
                    && latest.request.is_clear()
                    && latest.response.is_clear()
                    && !latest.exchange.is_settled() =>
            {
                latest.count += 1
            }
            latest => {
                // Whatever stands behind a blocking command waits for that.
                let waits = waits || latest.is_some_and(|latest| latest.waits);
                let silence = if waits { Silence::Streaming } else { Silence::Waiting };
                let exchange = ExchangeGuard::expecting(silence, downstream, snapshot, &traffic, now);
                if !(waits || exchange.is_streaming) || !plan.is_empty() {
                    exchange.start_timeouts(snapshot, &traffic, now);
                }
                let faults = (!plan.request.is_clear()).then(|| (plan.request, Rc::clone(&exchange)));
                if faults.is_none() {
                    exchange.reach_upstream();
                }
                let (request, response, joinable) = (FaultChain::default(), plan.response, is_joinable.then_some(now));
                self.open.push_back(Open { exchange, request, response, count: 1, joinable, waits });
                return faults;
            }
        }
        None
    }

    /// The oldest exchange has been answered.
    #[inline]
    pub fn end(&mut self, code: Code) {
        match self.open.front_mut() {
            Some(oldest) if oldest.count > 1 => {
                oldest.count -= 1;
                if code == Code::Ok { self.uncounted += 1 } else { oldest.exchange.count_alike(code, 1) }
            }
            _ => {
                self.count();
                if let Some(oldest) = self.open.pop_front() {
                    oldest.exchange.code.set(code);
                    oldest.exchange.settle(Outcome::Forwarded);
                }
            }
        }
    }

    /// Counts what has ended since the last call.
    pub fn count(&mut self) {
        if let (uncounted @ 1.., Some(oldest)) = (std::mem::take(&mut self.uncounted), self.open.front()) {
            oldest.exchange.count_alike(Code::Ok, uncounted);
        }
    }

    /// Resolves if a guard gives up on an exchange.
    pub fn poll_timeout(&self, cx: &mut Context<'_>) -> Poll<Abort> {
        // Deadlines come in order, but for those of guards that match only some exchanges.
        let mut watched = self.open.iter().take(100).chain(self.open.back());
        watched.find_map(|open| Some(open.exchange.poll_deadline(cx)).filter(Poll::is_ready)).unwrap_or(Poll::Pending)
    }

    /// Ends them all, each of a run too. Without an outcome, they are not counted.
    pub fn end_all(&mut self, outcome: Option<Outcome>) {
        self.count();
        for open in self.open.drain(..) {
            let Some(outcome) = outcome else {
                open.exchange.discard();
                continue;
            };
            open.exchange.settle(outcome);
            open.exchange.count_alike(Code::None, open.count - 1);
        }
    }
}
