//! One direction of traffic passing through the faults that fired on it, in file order.
//!
//! The receiver pulls, each filter pulls from the one before it, and the first pulls from the source. So delays add
//! up, the first fault that ends the stream keeps the later ones from firing, and a slow receiver slows the sender.

mod corrupt;
mod delay;
mod discard;
mod filter;
mod lead;
mod messages;
mod pace;
mod starve;
mod stop;
#[cfg(test)]
mod tests;

use std::task::{Context, Poll};

use filter::Filter;

use super::firing::Firing;
use super::stream::{Item, Source};
use crate::spec::Framing;
use crate::spec::Scope;
use crate::spec::Step;

/// How a fault chain is keeping the caller waiting, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    #[default]
    Free,
    Queued,
    /// Bytes will move on by themselves.
    Slowed,
    /// A fault has stopped the bytes, and they will not move on by themselves.
    Stopped(Scope),
}

/// What a filter does to the stream once its point is reached.
trait Effect {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item>;

    /// Whether the effect holds items, or is still blocking the stream.
    fn is_busy(&self, firing: &Firing) -> bool;

    fn hold(&self) -> Hold;

    /// A TCP turn begins.
    fn next_turn(&mut self) {}

    /// Stops applying the fault to new items. Returns whether the effect should still receive them.
    fn retire(&mut self) -> bool {
        false
    }
}

#[derive(Default)]
pub struct FaultChain {
    filters: Vec<Filter>,
}

impl FaultChain {
    /// Adds a fault, for the whole stream or for the current TCP turn.
    pub fn add(&mut self, firing: Firing, for_turn: bool) {
        let place = self.filters.partition_point(|filter| filter.firing.order < firing.order);
        // Most fault chains have one filter, and a vector would reserve four.
        self.filters.reserve_exact(usize::from(self.filters.is_empty()));
        self.filters.insert(place, Filter::new(firing, for_turn));
    }

    /// Says what `messages` counts, where that is not gRPC's.
    pub fn set_framing(&mut self, framing: Framing) {
        self.filters.iter_mut().for_each(|filter| filter.framing = framing);
    }

    pub fn may_end_with_own_message(&self) -> bool {
        self.filters.iter().any(|filter| matches!(filter.firing.fault.step, Step::LastEvent { .. }))
    }

    /// Whether there is no fault left, so that the fault chain can be bypassed.
    pub fn is_clear(&self) -> bool {
        self.filters.is_empty()
    }

    /// Whether no filter holds an item.
    pub fn is_empty(&self) -> bool {
        self.filters.iter().all(Filter::is_empty)
    }

    /// `on_fired` is told of each rule that takes effect.
    pub fn poll(&mut self, cx: &mut Context<'_>, source: &mut dyn Source, on_fired: &dyn Fn(&Firing)) -> Poll<Item> {
        let polled = Feed { filters: &mut self.filters, source, on_fired }.poll_item(cx);
        self.filters.retain(|filter| !filter.is_done());
        polled
    }

    /// Meaningful after a poll that returned `Pending`.
    pub fn hold(&self) -> Hold {
        self.filters.iter().map(Filter::hold).max().unwrap_or_default()
    }

    /// The faults that are in effect.
    pub fn acting(&self) -> impl Iterator<Item = &Firing> {
        self.filters.iter().filter(|filter| filter.is_acting()).map(|filter| &filter.firing)
    }

    /// Whether a fault that was drawn for this TCP turn has yet to act.
    pub fn awaits_point_in_turn(&self) -> bool {
        self.filters.iter().any(Filter::awaits_point_in_turn)
    }

    /// Whether a byte has been changed since the last call.
    pub fn take_corrupted(&mut self) -> bool {
        self.filters.iter_mut().fold(false, |any, filter| any | std::mem::take(&mut filter.firing.has_corrupted))
    }

    /// Retires the faults that were drawn for this TCP turn, and starts a new turn for the others.
    pub fn end_turn(&mut self) {
        self.filters.iter_mut().for_each(Filter::end_turn);
        self.filters.retain(|filter| !filter.is_done());
    }

    /// Retires the delays that held the head, so that they do not delay later bytes.
    pub fn end_head_delays(&mut self) {
        self.filters.iter_mut().filter(|filter| filter.delays_head()).for_each(Filter::retire);
    }

    pub fn free_workers(&mut self) {
        self.filters.retain(|filter| !filter.occupies_worker());
    }

    /// The stream has ended. Only busy workers remain, until the fault chain is dropped with its exchange.
    pub fn keep_only_workers(&mut self) {
        self.filters.retain(Filter::occupies_worker);
    }
}

/// The source as seen through some filters.
struct Feed<'a> {
    filters: &'a mut [Filter],
    source: &'a mut dyn Source,
    on_fired: &'a dyn Fn(&Firing),
}

impl Source for Feed<'_> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        match self.filters.split_last_mut() {
            Some((last, filters)) => last.poll(cx, &mut Feed { filters, source: self.source, on_fired: self.on_fired }),
            None => self.source.poll_item(cx),
        }
    }

    fn is_spent(&self) -> bool {
        self.source.is_spent() && self.filters.iter().all(Filter::is_empty)
    }
}
