//! Divides a TCP connection into turns, each from the caller's bytes to the upstream's next byte, and draws its faults.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::fault::{Break, Firing, Hold, Item, Lane, Stage};
use crate::guard::Posted;
use crate::metrics::Outcome;
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::proxy::Setup;
use crate::proxy::caller::Caller;
use crate::proxy::exchange::{Open, Side, outcome_of};
use crate::proxy::hold::Holder;
use crate::proxy::trace::Event;
use crate::rule::{Drawn, Traffic};

/// A FIN this soon after the caller's bytes is a half-close or a goodbye. A later one is a caller who stopped waiting.
const PROMPT_FIN: Duration = Duration::from_millis(20);

pub struct Turns {
    caller: Rc<Caller>,
    lanes: [Lane; 2],
    /// `None` in a tunnel, which has no turns and draws nothing new.
    rules: Option<Rules>,
    turn: Option<Wait>,
    /// Shows a caller who is stuck outside any turn: halfway through a reply, or before a greeting.
    stuck: Option<Wait>,
    /// When the turn times out, and by which guard.
    deadline: Option<(Instant, Arc<Posted>)>,
    alarm: Alarm,
    last_request: Instant,
    caller_has_closed: bool,
}

struct Rules {
    setup: Arc<Setup>,
    drawn: Drawn,
    draw_again_at: Option<Instant>,
}

struct Wait {
    holder: Holder,
    open: Open,
}

impl Turns {
    pub fn new(caller: &Rc<Caller>) -> Turns {
        let mut turns = Turns::without_rules(caller, Default::default());
        let now = turns.last_request;
        turns.rules = Some(Rules { setup: caller.proxy.setup(), drawn: Drawn::new(), draw_again_at: Some(now) });
        turns.draw_for_connection(now);
        turns
    }

    pub fn without_rules(caller: &Rc<Caller>, lanes: [Lane; 2]) -> Turns {
        let last_request = Instant::now();
        Turns {
            caller: caller.clone(),
            lanes,
            rules: None,
            turn: None,
            stuck: None,
            deadline: None,
            alarm: Alarm::default(),
            last_request,
            caller_has_closed: false,
        }
    }

    /// Bytes have arrived. Returns whether they have to pass through the lane.
    pub fn note_read(&mut self, side: Side) -> bool {
        if self.rules.is_some() {
            let now = Instant::now();
            self.draw_for_connection(now);
            if side == Side::Request {
                self.last_request = now;
                if self.turn.is_none() {
                    self.begin_turn(now);
                }
            }
        }
        !self.lanes[side as usize].is_clear()
    }

    pub fn trace_bytes(&self, side: Side, data: &[u8]) {
        self.caller.trace(|| match side {
            Side::Request => Event::Sent { bytes: data.len() as u64, begins_tls: data.starts_with(b"\x16\x03") },
            Side::Response => Event::Received { bytes: data.len() as u64 },
        });
    }

    pub fn poll_lane(&mut self, cx: &mut Context<'_>, side: Side, inbox: &mut Option<Item>) -> Poll<Item> {
        let on_fired = |firing: &Firing| self.turn.iter().for_each(|turn| turn.open.note_fired(firing));
        let polled = self.lanes[side as usize].poll(cx, inbox, &on_fired);
        if self.lanes[side as usize].take_corrupted() {
            self.turn.iter().for_each(|turn| turn.open.note_corrupted());
        }
        polled
    }

    pub fn note_sending(&mut self, side: Side) {
        match side {
            Side::Request => self.turn.iter().for_each(|turn| turn.open.reach_upstream()),
            Side::Response => {
                self.lanes[Side::Request as usize].free_workers();
                self.end_turn(Outcome::Forwarded);
            }
        }
    }

    /// A FIN is about to be passed on.
    pub fn note_end(&mut self, side: Side) {
        match side {
            Side::Request => drop(self.note_caller_fin()),
            Side::Response if self.caller_has_closed => self.end_turn(Outcome::Forwarded),
            Side::Response => self.end_turn(Outcome::UpstreamError),
        }
    }

    /// Returns whether it means that the caller gave up.
    pub fn note_caller_fin(&mut self) -> bool {
        let is_news = !std::mem::replace(&mut self.caller_has_closed, true);
        let gave_up = is_news && self.turn.is_some() && self.last_request.elapsed() > PROMPT_FIN;
        if gave_up {
            self.end_turn(Outcome::Abandoned);
        }
        gave_up
    }

    /// Resolves if a guard gives up on the turn.
    pub fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Break> {
        let (Some(turn), Some((deadline, guard))) = (&self.turn, &self.deadline) else {
            self.alarm.cancel();
            return Poll::Pending;
        };
        std::task::ready!(self.alarm.poll_until(cx, *deadline));
        turn.open.note_timeout();
        Poll::Ready(guard.time_out_turn())
    }

    pub fn note_broken(&mut self, broken: &Break) {
        self.end_turn(outcome_of(&broken.blame));
    }

    /// A connection that never reached its upstream counts as one exchange, even if the caller had not spoken yet.
    pub fn fail_to_start(&mut self, broken: &Break) {
        if self.turn.is_none() && !self.caller_has_closed {
            self.turn = Some(self.wait(Instant::now()));
        }
        self.note_broken(broken);
    }

    /// Records how the lanes are keeping the caller waiting, and returns it.
    pub fn note_hold(&mut self, running: &Waker) -> Hold {
        let hold = self.lanes[0].hold().max(self.lanes[1].hold());
        match (self.turn.is_none() && matches!(hold, Hold::Stopped(_)), &self.stuck) {
            (true, None) => self.stuck = Some(self.wait(Instant::now())),
            (false, Some(_)) => self.end_stuck(),
            _ => {}
        }
        self.turn.iter_mut().chain(&mut self.stuck).for_each(|wait| wait.holder.set(hold, running));
        hold
    }

    /// For rules that act without waiting for bytes.
    pub fn notice_new_rules(&mut self) {
        if self.rules.as_ref().is_some_and(|rules| !Arc::ptr_eq(&self.caller.proxy.setup.load(), &rules.setup)) {
            self.draw_for_connection(Instant::now());
        }
    }

    /// A rule armed since the last bytes draws now, which is the same as when it was armed: nothing has moved since.
    fn draw_for_connection(&mut self, now: Instant) {
        let Some(rules) = &mut self.rules else { return };
        let current = self.caller.proxy.setup.load();
        if Arc::ptr_eq(&current, &rules.setup) && rules.draw_again_at.is_none_or(|at| now < at) {
            return;
        }
        (rules.setup, rules.draw_again_at) = (Arc::clone(&current), current.rules.next_change_for_connections(now));
        let firings = current.rules.for_connection(&Traffic::connection(self.caller.peer.ip()), now, &mut rules.drawn);
        self.add(firings, false);
    }

    fn begin_turn(&mut self, now: Instant) {
        self.lanes.iter_mut().for_each(Lane::end_turn);
        let turn = self.wait(now);
        self.lanes.iter().flat_map(Lane::acting).for_each(|firing| turn.open.note_fired(firing));
        self.turn = Some(turn);
        let (Some(Rules { setup, .. }), traffic) = (&self.rules, Traffic::connection(self.caller.peer.ip())) else {
            return;
        };
        let covering = setup.guards.iter().filter(|guard| guard.covers(&traffic));
        self.deadline =
            covering.filter_map(|guard| Some((now + guard.turn_limit()?, guard.clone()))).min_by_key(|(at, _)| *at);
        self.add(setup.rules.for_turn(&traffic, now), true);
    }

    fn end_turn(&mut self, outcome: Outcome) {
        if let Some(turn) = self.turn.take() {
            turn.open.settle(outcome);
        }
    }

    fn end_stuck(&mut self) {
        if let Some(Wait { holder, open }) = self.stuck.take() {
            drop(holder);
            open.discard();
        }
    }

    fn add(&mut self, firings: Vec<Firing>, for_turn: bool) {
        for firing in firings {
            self.lanes[usize::from(firing.fault.point.stage == Stage::Response)].add(firing, for_turn);
        }
    }

    fn wait(&self, now: Instant) -> Wait {
        let open =
            Open::new(&self.caller, &self.caller.proxy.setup.load(), &Traffic::connection(self.caller.peer.ip()), now);
        Wait { holder: Holder::new(&open), open }
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.end_stuck();
    }
}
