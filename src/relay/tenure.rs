//! Rules that choose a connection by its age, and then stop or end it as a whole: idle, or in the middle of a stream.

use std::task::{Context, Poll};

use super::downstream::Downstream;
use crate::fault::{FaultChain, Hold, Item};
use crate::net::timer::Alarm;
use crate::net::{End, Instant};
use crate::rule::Drawn;

/// Takes no memory until there is such a rule.
#[derive(Default)]
pub struct TenureWatch(Option<Box<Watch>>);

#[derive(Default)]
struct Watch {
    drawn: Drawn,
    chain: FaultChain,
    /// Waits in the chain for as long as a fault holds the connection.
    marker: Option<Item>,
    due: Option<Instant>,
    alarm: Alarm,
}

impl TenureWatch {
    /// Freezes and thaws the connection, and resolves when a rule ends it.
    pub fn poll(&mut self, cx: &mut Context<'_>, downstream: &Downstream) -> Poll<End> {
        let has_new_rules =
            downstream.has_new_rules.take() && downstream.destination.snapshot.load().rules.acts_on_open_connections();
        if has_new_rules {
            self.0.get_or_insert_default().draw(downstream);
        }
        self.0.as_mut().map_or(Poll::Pending, |watch| watch.poll(cx, downstream))
    }
}

impl Watch {
    fn poll(&mut self, cx: &mut Context<'_>, downstream: &Downstream) -> Poll<End> {
        while self.due.is_some_and(|due| self.alarm.poll_until(cx, due).is_ready()) {
            self.draw(downstream);
        }
        let polled = self.chain.poll(cx, &mut self.marker, &|_| {});
        downstream.set_frozen(polled.is_pending() && self.chain.hold() != Hold::Free);
        match polled {
            Poll::Ready(Item::Aborted(abort)) => Poll::Ready(abort.ending.end()),
            _ => Poll::Pending,
        }
    }

    fn draw(&mut self, downstream: &Downstream) {
        let (rules, now) = (&downstream.destination.snapshot.load().rules, Instant::now());
        let exchange = downstream.exchanges.borrow().iter().find_map(|(_, exchange)| exchange.upgrade());
        let (is_under_way, head) = (exchange.is_some() || downstream.is_tunnel.get(), downstream.stream_head.borrow());
        let traffic = downstream.traffic().on_route(exchange.as_ref().map_or("", |exchange| exchange.route()));
        let traffic = match head.as_deref().filter(|_| is_under_way) {
            Some(head) => traffic.with_request(head),
            None => traffic,
        };
        for firing in rules.for_open_connection(&traffic, is_under_way, now, &mut self.drawn) {
            self.chain.add(firing, false);
            self.marker = Some(Item::Head);
        }
        self.due = rules.next_change_for_open_connection(traffic.opened.unwrap_or(now), now);
    }
}
