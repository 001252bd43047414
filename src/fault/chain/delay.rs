//! A delay line: each item leaves a fixed time after it arrived, so a stream is shifted once and keeps its rate.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::stream::{Abort, Blame, Item, Source};
use crate::net::buffer::Charge;
use crate::net::{Instant, buffer};
use crate::spec::Latency;

/// A smaller slice is copied, since it would keep the whole read buffer behind it alive.
const COPY_BELOW: usize = 4 << 10;

pub(super) struct Delay {
    latency: Latency,
    /// Drawn once for each exchange.
    delay: Option<Duration>,
    /// When the exchange's first item is due. Up to then the caller waits for tarpit, and after that for the upstream.
    adds_time_until: Option<Instant>,
    line: VecDeque<(Instant, Item)>,
    charge: Charge,
}

impl Delay {
    pub fn new(latency: Latency) -> Delay {
        Delay {
            latency,
            delay: None,
            adds_time_until: None,
            line: VecDeque::with_capacity(1),
            charge: Charge::default(),
        }
    }

    fn push(&mut self, firing: &mut Firing, mut item: Item) {
        let now = Instant::now();
        let due = match (&item, self.delay) {
            // An earlier fault has ended the exchange, and wins.
            (Item::Aborted(Abort { blame: Blame::Rule(_), .. }), _) => now,
            (_, Some(delay)) => now + delay,
            (_, None) => {
                let delay = self.latency.sample(&mut firing.rng);
                let delay = firing.ramp.map_or(delay, |ramp| delay.mul_f64(ramp.strength(now)));
                self.delay = Some(delay);
                *self.adds_time_until.insert(now + delay)
            }
        };
        if let Item::Data(data) = &mut item
            && data.len() < COPY_BELOW
        {
            *data = Bytes::copy_from_slice(data);
        }
        self.charge.set(self.charge.bytes() + weight(&item));
        self.line.push_back((due, item));
    }
}

impl Effect for Delay {
    /// Reads freely while nothing is due, and then one item for each that leaves. A slow receiver thus does not
    /// fill the line, and a fast one does not run it dry and pay the delay again.
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item> {
        loop {
            let has_room = self.line.back().is_none_or(|(_, item)| !item.is_last() && buffer::has_room());
            let arrived = has_room && input.poll_item(cx).map(|item| self.push(firing, item)).is_ready();
            if let Some((due, item)) = self.line.pop_front_if(|(due, _)| firing.is_due(*due)) {
                self.charge.set(self.charge.bytes() - weight(&item));
                self.adds_time_until.take_if(|until| *until == due);
                return Poll::Ready(item);
            }
            if !arrived {
                return Poll::Pending;
            }
        }
    }

    fn is_busy(&self, _: &Firing) -> bool {
        !self.line.is_empty()
    }

    fn hold(&self) -> Hold {
        if self.adds_time_until.is_some() { Hold::Slowed } else { Hold::Free }
    }

    fn next_turn(&mut self) {
        self.delay = None;
    }

    /// Later bytes pass undelayed, in order. They are still read, or their own delay would start late.
    fn retire(&mut self) -> bool {
        self.delay = Some(Duration::ZERO);
        true
    }
}

fn weight(item: &Item) -> usize {
    match item {
        Item::Data(data) => data.len() + size_of::<(Instant, Item)>(),
        _ => 0,
    }
}
