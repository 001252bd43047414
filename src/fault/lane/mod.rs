//! One direction of traffic passing through the faults that fired on it, in file order.
//!
//! The receiver pulls, each station pulls from the one before it, and the first pulls from the source. So delays add
//! up, the first fault that ends the stream keeps the later ones from firing, and a slow receiver slows the sender.

mod flip;
mod lead;
mod lose;
mod occupy;
mod pace;
mod shift;
mod station;
mod stop;
#[cfg(test)]
mod tests;

use std::task::{Context, Poll};

pub use lose::Loss;
pub use pace::{Link, Pace};
use station::Station;

use super::{Firing, Item, Scope, Source};

/// How a lane is keeping the caller waiting, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    #[default]
    Free,
    Queued,
    /// Bytes will move on by themselves.
    Slowed,
    /// They will not.
    Stopped(Scope),
}

/// What a station does to the stream once its point is reached.
trait Effect {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item>;

    /// Whether items are inside, or must not pass yet.
    fn is_busy(&self, firing: &Firing) -> bool;

    fn hold(&self) -> Hold;

    /// A TCP turn begins.
    fn next_turn(&mut self) {}

    /// What arrives from now on is not this fault's business. Returns whether it still wants to take it in.
    fn retire(&mut self) -> bool {
        false
    }
}

#[derive(Default)]
pub struct Lane {
    stations: Vec<Station>,
}

impl Lane {
    /// Adds a fault, for the whole stream or for the current TCP turn.
    pub fn add(&mut self, firing: Firing, for_turn: bool) {
        let place = self.stations.partition_point(|station| station.firing.order < firing.order);
        // Most lanes have one station, and a vector would reserve four.
        self.stations.reserve_exact(usize::from(self.stations.is_empty()));
        self.stations.insert(place, Station::new(firing, for_turn));
    }

    /// Whether there is no fault left, so that the lane can be bypassed.
    pub fn is_clear(&self) -> bool {
        self.stations.is_empty()
    }

    /// Whether nothing is inside.
    pub fn is_empty(&self) -> bool {
        self.stations.iter().all(Station::is_empty)
    }

    /// `on_fired` is told of each rule that takes effect.
    pub fn poll(&mut self, cx: &mut Context<'_>, source: &mut dyn Source, on_fired: &dyn Fn(&Firing)) -> Poll<Item> {
        let polled = Feed { stations: &mut self.stations, source, on_fired }.poll_item(cx);
        self.stations.retain(|station| !station.is_done());
        polled
    }

    /// Meaningful after a poll that returned `Pending`.
    pub fn hold(&self) -> Hold {
        self.stations.iter().map(Station::hold).max().unwrap_or_default()
    }

    /// The faults that are in effect.
    pub fn acting(&self) -> impl Iterator<Item = &Firing> {
        self.stations.iter().filter(|station| station.is_acting()).map(|station| &station.firing)
    }

    /// Whether a byte has been changed since the last call.
    pub fn take_corrupted(&mut self) -> bool {
        self.stations.iter_mut().fold(false, |any, station| any | std::mem::take(&mut station.firing.has_corrupted))
    }

    /// Faults drawn for a TCP turn let go of new bytes, and the others see a new turn.
    pub fn end_turn(&mut self) {
        self.stations.iter_mut().for_each(Station::end_turn);
        self.stations.retain(|station| !station.is_done());
    }

    /// The delays that held the head shift nothing more.
    pub fn end_head_delays(&mut self) {
        self.stations.iter_mut().filter(|station| station.delays_head()).for_each(Station::retire);
    }

    pub fn free_workers(&mut self) {
        self.stations.retain(|station| !station.occupies_worker());
    }

    /// The stream has ended. Only busy workers remain, until the lane is dropped with its exchange.
    pub fn keep_only_workers(&mut self) {
        self.stations.retain(Station::occupies_worker);
    }
}

/// The source as seen through some stations.
struct Feed<'a> {
    stations: &'a mut [Station],
    source: &'a mut dyn Source,
    on_fired: &'a dyn Fn(&Firing),
}

impl Source for Feed<'_> {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        match self.stations.split_last_mut() {
            Some((last, stations)) => {
                last.poll(cx, &mut Feed { stations, source: self.source, on_fired: self.on_fired })
            }
            None => self.source.poll_item(cx),
        }
    }

    fn is_spent(&self) -> bool {
        self.source.is_spent() && self.stations.iter().all(Station::is_empty)
    }
}
