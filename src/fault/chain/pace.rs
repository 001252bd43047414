//! Lets bytes pass in pieces, on a timetable.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::{Effect, Hold};
use crate::fault::firing::Firing;
use crate::fault::line::SharedLine;
use crate::fault::stream::{Item, Source};
use crate::net::Instant;
use crate::net::buffer::Charge;
use crate::spec::Pace;

/// A piece is about this much of the rate: short enough to look smooth, long enough to cost little.
const PIECE_SECONDS: f64 = 0.01;
/// Streams that share a rate each get a piece at least this often, so that sharing does not look like a hang.
const ROUND_SECONDS: f64 = 0.25;

pub(super) struct Pacer {
    pace: Pace,
    own: SharedLine,
    /// The bytes left in the current piece of [`Pace::Pieces`], which may span several reads.
    piece_left: u64,
    waiting: Bytes,
    charge: Charge,
    /// The next bytes to leave: when, and how many.
    booked: Option<(Instant, u64)>,
}

impl Pacer {
    pub fn new(pace: Pace) -> Pacer {
        Pacer {
            pace,
            own: SharedLine::default(),
            piece_left: 0,
            waiting: Bytes::new(),
            charge: Charge::default(),
            booked: None,
        }
    }

    fn book(&mut self, firing: &Firing) -> (Instant, u64) {
        let (now, waiting) = (Instant::now(), self.waiting.len() as u64);
        match &self.pace {
            Pace::Rate { rate, shared } => {
                let sharers = if *shared { firing.active().max(1) } else { 1 };
                let piece = *rate as f64 * PIECE_SECONDS.min(ROUND_SECONDS / sharers as f64);
                let size = (piece as u64).clamp(1, waiting);
                let time = Duration::from_secs_f64(size as f64 / *rate as f64);
                (if *shared { firing.state.line.lock().book(time, now) } else { self.own.book(time, now) }, size)
            }
            Pace::Pieces { size, .. } if self.piece_left == 0 => (self.own.free_at.unwrap_or(now), waiting.min(*size)),
            Pace::Pieces { .. } => (now, waiting.min(self.piece_left)),
        }
    }

    fn note_sent(&mut self, sent: u64) {
        if let Pace::Pieces { size, gap } = self.pace {
            let now = Instant::now();
            // A piece that its sender left unfinished for a whole gap is over.
            if self.piece_left == 0 || self.own.free_at.is_some_and(|next| next <= now) {
                (self.piece_left, self.own.free_at) = (size, Some(now + gap));
            }
            self.piece_left -= sent;
        }
    }
}

impl Effect for Pacer {
    fn poll(&mut self, cx: &mut Context<'_>, firing: &mut Firing, input: &mut dyn Source) -> Poll<Item> {
        if self.waiting.is_empty() {
            match ready!(input.poll_item(cx)) {
                Item::Data(data) => self.waiting = data,
                other => return Poll::Ready(other),
            }
        }
        let (due, size) = self.booked.take().unwrap_or_else(|| self.book(firing));
        let piece = if firing.is_over() {
            Poll::Ready(std::mem::take(&mut self.waiting))
        } else if firing.is_due(due) {
            self.note_sent(size);
            Poll::Ready(self.waiting.split_to(size as usize))
        } else {
            self.booked = Some((due, size));
            Poll::Pending
        };
        self.charge.set(self.waiting.len());
        piece.map(Item::Data)
    }

    fn is_busy(&self, _: &Firing) -> bool {
        !self.waiting.is_empty()
    }

    fn hold(&self) -> Hold {
        if self.booked.is_some() { Hold::Slowed } else { Hold::Free }
    }

    fn next_turn(&mut self) {
        if matches!(self.pace, Pace::Rate { .. }) {
            // The pause between turns is not lateness to catch up on.
            self.own.free_at.take_if(|free_at| *free_at < Instant::now());
        }
    }
}
