//! Divides a TCP connection into turns, each from the caller's bytes to the upstream's next byte, and draws its faults.
//!
//! Raw TCP does not say whether bytes need a reply. So a caller is known to be waiting only while a fault holds its
//! turn, in its first turn, or where the proxy has `always_replies`.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::fault::{Abort, Blame, FaultChain, Firing, Hold, Item};
use crate::metrics::{Outcome, Silence};
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::relay::connection::PROMPT_FIN;
use crate::relay::downstream::Downstream;
use crate::relay::{Event, ExchangeGuard, Holder, Side, Snapshot, outcome_of};
use crate::rule::Drawn;
use crate::spec::Stage;
use crate::spec::{MAX_BODY_START, Traffic};

/// A turn that may need no reply is in flight for this long, and again if a reply does come.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(500);
/// Bytes that follow an unanswered turn after this long are a new message.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Turns {
    downstream: Rc<Downstream>,
    chains: [FaultChain; 2],
    /// `None` in a tunnel, which has no turns and draws nothing new.
    rules: Option<Rules>,
    turn: Option<Wait>,
    /// Shows a caller who is stuck outside any turn: halfway through a reply, or before a greeting.
    stuck: Option<Wait>,
    /// Whether the current turn is taken to need a reply.
    needs_reply: bool,
    is_first_turn: bool,
    /// As of the last poll.
    hold: Hold,
    /// Wakes the task when the benefit of the doubt ends, and when a rule's time comes.
    alarm: Alarm,
    /// When the turn is to stop counting as in flight.
    doubt_ends: Option<Instant>,
    last_request: Instant,
    caller_has_closed: bool,
}

struct Rules {
    snapshot: Arc<Snapshot>,
    drawn: Drawn,
    draw_again_at: Option<Instant>,
}

struct Wait {
    holder: Holder,
    exchange: ExchangeGuard,
}

impl Turns {
    pub fn new(downstream: &Rc<Downstream>) -> Turns {
        let mut turns = Turns::without_rules(downstream, Default::default());
        let now = turns.last_request;
        turns.rules =
            Some(Rules { snapshot: downstream.destination.snapshot(), drawn: Drawn::new(), draw_again_at: Some(now) });
        turns.draw_for_connection(now);
        turns
    }

    /// For a connection that has been under way in another protocol, so that its next bytes may need no reply.
    pub fn midway(downstream: &Rc<Downstream>) -> Turns {
        let mut turns = Turns::new(downstream);
        turns.is_first_turn = false;
        turns
    }

    pub fn without_rules(downstream: &Rc<Downstream>, chains: [FaultChain; 2]) -> Turns {
        let last_request = Instant::now();
        Turns {
            downstream: downstream.clone(),
            chains,
            rules: None,
            turn: None,
            stuck: None,
            needs_reply: true,
            is_first_turn: true,
            hold: Hold::Free,
            doubt_ends: None,
            alarm: Alarm::default(),
            last_request,
            caller_has_closed: false,
        }
    }

    /// Bytes have arrived, which `data` has unless they were spliced. Returns whether they have to pass through the fault
    /// chain.
    pub fn note_read(&mut self, side: Side, data: &[u8]) -> bool {
        if self.rules.is_some() {
            let now = Instant::now();
            self.draw_for_connection(now);
            if side == Side::Request {
                let is_after_pause = now - std::mem::replace(&mut self.last_request, now) > PAUSE;
                let is_faulted = self.hold != Hold::Free || self.chains.iter().any(FaultChain::awaits_point_in_turn);
                if is_after_pause && !is_faulted && !self.always_replies() {
                    self.discard_turn();
                }
                if self.turn.is_none() {
                    self.begin_turn(data, now);
                }
            }
        }
        !self.chains[side as usize].is_clear()
    }

    /// Whether nothing needs to see this side's bytes.
    pub fn is_clear(&self, side: Side) -> bool {
        let is_matched =
            side == Side::Request && self.rules.as_ref().is_some_and(|rules| rules.snapshot.rules.reads_bodies());
        !is_matched && self.chains[side as usize].is_clear() && self.downstream.destination.readers.tap.is_none()
    }

    pub fn trace_bytes(&self, side: Side, data: &[u8]) {
        self.downstream.trace(|| match side {
            Side::Request => Event::Sent { bytes: data.len() as u64, begins_tls: data.starts_with(b"\x16\x03") },
            Side::Response => Event::Received { bytes: data.len() as u64 },
        });
    }

    pub fn poll_chain(&mut self, cx: &mut Context<'_>, side: Side, inbox: &mut Option<Item>) -> Poll<Item> {
        let on_fired = |firing: &Firing| self.turn.iter().for_each(|turn| turn.exchange.note_fired(firing));
        let polled = self.chains[side as usize].poll(cx, inbox, &on_fired);
        if self.chains[side as usize].take_corrupted() {
            self.turn.iter().for_each(|turn| turn.exchange.note_corrupted());
        }
        polled
    }

    pub fn note_sending(&mut self, side: Side) {
        match side {
            Side::Request => self.turn.iter().for_each(|turn| turn.exchange.reach_upstream()),
            Side::Response => {
                self.chains[Side::Request as usize].free_workers();
                self.end_turn(Outcome::Forwarded);
            }
        }
    }

    /// A FIN is about to be passed on.
    pub fn note_end(&mut self, side: Side) {
        match side {
            Side::Request => drop(self.note_caller_fin()),
            Side::Response if !self.is_known_to_wait() => self.discard_turn(),
            Side::Response if self.caller_has_closed => self.end_turn(Outcome::Forwarded),
            Side::Response => self.end_turn(Outcome::UpstreamError),
        }
    }

    /// Returns whether it means that the caller gave up.
    pub fn note_caller_fin(&mut self) -> bool {
        let is_news = !std::mem::replace(&mut self.caller_has_closed, true);
        if !self.is_known_to_wait() && self.last_request.elapsed() > PROMPT_FIN {
            self.discard_turn();
        }
        let gave_up = is_news && self.turn.is_some() && self.last_request.elapsed() > PROMPT_FIN;
        if gave_up {
            self.end_turn(Outcome::Abandoned);
        }
        gave_up
    }

    /// Resolves if a guard gives up on the turn. `is_blocked` says that the upstream is not taking the caller's bytes.
    pub fn poll_timeout(&mut self, cx: &mut Context<'_>, is_blocked: bool) -> Poll<Abort> {
        self.follow_clock(cx);
        let turn = self.turn.as_ref().filter(|_| is_blocked || self.is_known_to_wait());
        turn.map_or(Poll::Pending, |turn| turn.exchange.poll_deadline(cx))
    }

    pub fn note_abort(&mut self, abort: &Abort) {
        match abort.blame {
            Blame::Caller if !self.is_known_to_wait() => self.discard_turn(),
            _ => self.end_turn(outcome_of(&abort.blame)),
        }
    }

    fn is_known_to_wait(&self) -> bool {
        self.needs_reply || self.hold != Hold::Free
    }

    fn always_replies(&self) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.snapshot.upstream().always_replies)
    }

    /// The alarm is moved only when it has rung, so that a busy connection does not pay for it in each turn.
    fn follow_clock(&mut self, cx: &mut Context<'_>) {
        let draws_at = self.rules.as_ref().and_then(|rules| rules.draw_again_at);
        let Some(due) = self.doubt_ends.into_iter().chain(draws_at).min() else { return };
        if self.alarm.is_set_by(due) || self.alarm.poll_until(cx, due).is_pending() {
            return;
        }
        let now = Instant::now();
        if self.doubt_ends.take_if(|end| *end <= now).is_some() && !self.is_known_to_wait() {
            self.turn.iter().for_each(|turn| turn.exchange.suspend());
        }
        self.draw_for_connection(now);
        cx.waker().wake_by_ref();
    }

    fn discard_turn(&mut self) {
        self.doubt_ends = None;
        self.turn.take().into_iter().for_each(Wait::discard);
    }

    /// A connection that never reached its upstream counts as one exchange, even if the caller had not spoken yet.
    pub fn fail_to_start(&mut self, abort: &Abort) {
        if self.turn.is_none() && !self.caller_has_closed {
            self.turn = Some(self.wait(Instant::now()));
        }
        self.note_abort(abort);
    }

    /// Records how the fault chains are keeping the caller waiting, and returns it.
    pub fn note_hold(&mut self, running: &Waker) -> Hold {
        let hold = self.chains[0].hold().max(self.chains[1].hold());
        match (std::mem::replace(&mut self.hold, hold), hold) {
            (before, after) if self.needs_reply || self.turn.is_none() || before == after => {}
            // Only from now on is the caller known to wait.
            (Hold::Free, _) => self.start_timeouts(Instant::now()),
            (_, Hold::Free) => self.doubt_ends = Some(Instant::now() + BENEFIT_OF_DOUBT),
            _ => {}
        }
        match (self.turn.is_none() && matches!(hold, Hold::Stopped(_)), &self.stuck) {
            (true, None) => self.stuck = Some(self.wait(Instant::now())),
            (false, Some(_)) => self.end_stuck(),
            _ => {}
        }
        self.turn.iter_mut().chain(&mut self.stuck).for_each(|wait| wait.holder.set(hold, running));
        hold
    }

    /// An idle connection draws for a rule as soon as that is armed.
    pub fn notice_new_rules(&mut self) {
        if self
            .rules
            .as_ref()
            .is_some_and(|rules| !Arc::ptr_eq(&self.downstream.destination.snapshot.load(), &rules.snapshot))
        {
            self.draw_for_connection(Instant::now());
        }
    }

    fn draw_for_connection(&mut self, now: Instant) {
        let Some(rules) = &mut self.rules else { return };
        let current = self.downstream.destination.snapshot.load();
        if Arc::ptr_eq(&current, &rules.snapshot) && rules.draw_again_at.is_none_or(|at| now < at) {
            return;
        }
        (rules.snapshot, rules.draw_again_at) =
            (Arc::clone(&current), current.rules.next_change_for_connections(&self.downstream.traffic(), now));
        let firings = current.rules.for_connection(&self.downstream.traffic(), now, &mut rules.drawn);
        self.add(firings, false);
    }

    fn begin_turn(&mut self, data: &[u8], now: Instant) {
        self.chains.iter_mut().for_each(FaultChain::end_turn);
        self.needs_reply = std::mem::take(&mut self.is_first_turn) || self.always_replies();
        self.doubt_ends = (!self.needs_reply).then(|| now + BENEFIT_OF_DOUBT);
        let turn = self.wait(now);
        self.chains.iter().flat_map(FaultChain::acting).for_each(|firing| turn.exchange.note_fired(firing));
        self.turn = Some(turn);
        self.start_timeouts(now);
        let Some(Rules { snapshot, .. }) = &self.rules else { return };
        let traffic = Traffic { body: Some(&data[..data.len().min(MAX_BODY_START)]), ..self.downstream.traffic() };
        self.add(snapshot.rules.for_turn(&traffic, now), true);
    }

    fn start_timeouts(&self, now: Instant) {
        let (Some(turn), Some(Rules { snapshot, .. })) = (&self.turn, &self.rules) else { return };
        turn.exchange.clear_deadline();
        turn.exchange.start_timeouts(snapshot, &self.downstream.traffic(), now);
    }

    fn end_turn(&mut self, outcome: Outcome) {
        self.doubt_ends = None;
        if let Some(turn) = self.turn.take() {
            turn.exchange.settle(outcome);
        }
    }

    fn end_stuck(&mut self) {
        self.stuck.take().into_iter().for_each(Wait::discard);
    }

    fn add(&mut self, firings: Vec<Firing>, for_turn: bool) {
        for firing in firings {
            self.chains[usize::from(firing.fault.point.stage == Stage::Response)].add(firing, for_turn);
        }
    }

    fn wait(&self, now: Instant) -> Wait {
        let (silence, snapshot) = (
            if self.needs_reply { Silence::Waiting } else { Silence::Unclear },
            self.downstream.destination.snapshot.load(),
        );
        let exchange = ExchangeGuard::expecting(silence, &self.downstream, &snapshot, &self.downstream.traffic(), now);
        Wait { holder: Holder::new(&exchange), exchange }
    }
}

impl Wait {
    fn discard(self) {
        drop(self.holder);
        self.exchange.discard();
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        if !self.is_known_to_wait() && self.downstream.cut().is_none() {
            self.discard_turn();
        }
        self.end_stuck();
    }
}
