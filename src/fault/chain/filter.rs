//! One fault in a chain: passes the stream up to its point, hands it to the effect, and steps aside when lifted.

use super::messages;
use std::task::{Context, Poll, ready};

use super::corrupt::Corrupt;
use super::delay::Delay;
use super::discard::Discard;
use super::lead::Lead;
use super::pace::Pacer;
use super::starve::Starve;
use super::stop::Stop;
use super::{Effect, Feed, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Item, Source};
use crate::net::buffer::Charge;
use crate::spec::Framing;
use crate::spec::Step;

pub(super) struct Filter {
    pub firing: Firing,
    pub framing: Framing,
    state: FilterState,
    /// Taken from the input, and next in line.
    stash: Option<Item>,
    charge: Charge,
    for_turn: bool,
    /// The effect is to finish what it holds, and then step aside.
    retired: bool,
    takes_input: bool,
}

enum FilterState {
    Before(Lead),
    Acting(Box<dyn Effect>),
    After,
}

impl Filter {
    pub fn new(firing: Firing, for_turn: bool) -> Filter {
        let state = FilterState::Before(Lead::new(firing.fault.point.offset));
        Filter {
            firing,
            framing: Framing::Grpc,
            state,
            stash: None,
            charge: Charge::default(),
            for_turn,
            retired: false,
            takes_input: true,
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, feed: &mut Feed<'_>) -> Poll<Item> {
        self.firing.notice_lift();
        let polled = self.advance(cx, feed);
        self.charge.set(self.stash.as_ref().map_or(0, Item::size));
        polled
    }

    fn advance(&mut self, cx: &mut Context<'_>, feed: &mut Feed<'_>) -> Poll<Item> {
        loop {
            self.step_aside_if_finished();
            let is_leaving = self.retired || self.firing.is_over();
            let mut input = Input { stash: &mut self.stash, feed, closed: false };
            match &mut self.state {
                FilterState::After => return input.poll_item(cx),
                FilterState::Acting(effect) => {
                    input.closed = !self.takes_input || self.firing.is_over();
                    let polled = effect.poll(cx, &mut self.firing, &mut input);
                    if polled.is_ready() {
                        return polled;
                    }
                    if !is_leaving || effect.is_busy(&self.firing) {
                        self.firing.park(cx);
                        return Poll::Pending;
                    }
                }
                FilterState::Before(lead) => {
                    // "N bytes, then stop" must not depend on a further byte arriving.
                    let stops = match self.firing.fault.step {
                        Step::Hang(_) | Step::Stall | Step::End { .. } | Step::LastEvent { .. } => true,
                        Step::Delay(_) | Step::Pace(_) | Step::Corrupt(_) | Step::Discard(_) => false,
                        Step::Starve { .. } | Step::Edit(_) | Step::Outage(_) => false,
                    };
                    let is_at_point = stops && lead.has_just_ended() && !input.is_spent();
                    if !is_at_point && !self.firing.fault.acts_on_idle_connections() {
                        let (passes, rest) = lead.split(ready!(input.poll_item(cx)), self.framing);
                        self.stash = rest;
                        if let Some(item) = passes {
                            return Poll::Ready(item);
                        }
                    }
                    if self.firing.begin() {
                        (feed.on_fired)(&self.firing);
                        self.state = effect(&self.firing, self.framing).map_or(FilterState::After, FilterState::Acting);
                    }
                }
            }
        }
    }

    fn step_aside_if_finished(&mut self) {
        if (self.retired || self.firing.is_over()) && !self.is_busy() {
            self.state = FilterState::After;
            self.firing.end();
        }
    }

    fn is_busy(&self) -> bool {
        matches!(&self.state, FilterState::Acting(effect) if effect.is_busy(&self.firing))
    }

    pub fn is_empty(&self) -> bool {
        self.stash.is_none() && !self.is_busy()
    }

    pub fn is_acting(&self) -> bool {
        matches!(self.state, FilterState::Acting(_)) && !self.retired
    }

    pub fn awaits_point_in_turn(&self) -> bool {
        self.for_turn && matches!(self.state, FilterState::Before(_))
    }

    pub fn is_done(&self) -> bool {
        self.stash.is_none() && matches!(self.state, FilterState::After)
    }

    pub fn hold(&self) -> Hold {
        if let FilterState::Acting(effect) = &self.state { effect.hold() } else { Hold::Free }
    }

    pub fn retire(&mut self) {
        self.retired = true;
        self.takes_input = if let FilterState::Acting(effect) = &mut self.state { effect.retire() } else { false };
        self.step_aside_if_finished();
    }

    pub fn end_turn(&mut self) {
        match &mut self.state {
            _ if self.for_turn => self.retire(),
            FilterState::Acting(effect) => effect.next_turn(),
            _ => {}
        }
    }

    pub fn delays_head(&self) -> bool {
        matches!(self.firing.fault.step, Step::Delay(_)) && self.firing.fault.point.offset.is_none()
    }

    pub fn occupies_worker(&self) -> bool {
        matches!(self.firing.fault.step, Step::Starve { .. }) && !self.is_busy()
    }
}

fn effect(firing: &Firing, framing: Framing) -> Option<Box<dyn Effect>> {
    Some(match &firing.fault.step {
        Step::Delay(latency) => Box::new(Delay::new(*latency)),
        Step::Hang(scope) => Box::new(Stop::Hang(Hold::Stopped(*scope))),
        Step::Stall => Box::new(Stop::Hang(Hold::Slowed)),
        Step::End { after, ending } => Box::new(Stop::end(*after, ending.clone())),
        Step::Pace(pace) => Box::new(Pacer::new(*pace)),
        Step::Corrupt(share) => Box::new(Corrupt::new(*share)),
        Step::Discard(loss) => Box::new(Discard::new(*loss)),
        Step::Starve { hold, .. } => Box::new(Starve::new(firing.state.pool.as_ref()?, *hold)),
        Step::LastEvent { after, event } => {
            Box::new(Stop::last_words(*after, messages::encode(event, framing), framing))
        }
        Step::Edit(_) | Step::Outage(_) => return None,
    })
}

struct Input<'a, 'b> {
    stash: &'a mut Option<Item>,
    feed: &'a mut Feed<'b>,
    closed: bool,
}

impl Source for Input<'_, '_> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        if self.closed {
            return Poll::Pending;
        }
        self.stash.take().map_or_else(|| self.feed.poll_item(cx), Poll::Ready)
    }

    fn is_spent(&self) -> bool {
        self.stash.is_none() && self.feed.is_spent()
    }
}
