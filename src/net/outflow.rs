//! Bounds what the kernel keeps for a peer that has stopped reading, which would otherwise be megabytes.
//!
//! A transfer that is moving gets a long queue while there is room to reserve it, because that needs far fewer writes.

use socket2::Socket;

use super::buffer::{self, Reservation};
use super::intake::MOVING;
use super::{Instant, sys};

/// A connection that has written less needs no bound.
pub(super) const SHORT_QUEUE: usize = 32 << 10;
const LONG_QUEUE: usize = 2 << 20;

pub(super) struct Outflow {
    queue: usize,
    /// Bytes written, and since when.
    moved: (usize, Instant),
    /// Whether anything was written since the last review.
    is_active: bool,
    /// What a long queue may come to hold.
    reserved: Reservation,
}

impl Outflow {
    pub fn new(socket: &Socket) -> Outflow {
        let mut outflow =
            Outflow { queue: 0, moved: (0, Instant::now()), is_active: false, reserved: Reservation::default() };
        outflow.set_queue(SHORT_QUEUE, socket);
        outflow
    }

    /// Returns whether the queue has just become long. [`Outflow::review`] must then be called from time to time.
    pub fn note_written(&mut self, bytes: usize, socket: &Socket) -> bool {
        (self.is_active, self.moved.0) = (true, self.moved.0 + bytes);
        if self.moved.0 < MOVING.0 || self.queue == LONG_QUEUE {
            return false;
        }
        let (_, since) = std::mem::replace(&mut self.moved, (0, Instant::now()));
        let widens = self.moved.1 - since < MOVING.1 && buffer::unreserved() > LONG_QUEUE + buffer::limit() / 4;
        if widens {
            self.set_queue(LONG_QUEUE, socket);
        }
        widens
    }

    /// Gives a long queue up once it is idle and empty. Returns whether it is still long.
    pub fn review(&mut self, socket: &Socket) -> bool {
        if !std::mem::take(&mut self.is_active) && sys::unacknowledged(socket).unwrap_or(0) <= SHORT_QUEUE {
            self.moved = (0, Instant::now());
            self.set_queue(SHORT_QUEUE, socket);
        }
        self.queue == LONG_QUEUE
    }

    fn set_queue(&mut self, length: usize, socket: &Socket) {
        self.queue = length;
        self.reserved.set(length - SHORT_QUEUE);
        // On failure the kernel's own sizing stays, which costs only memory.
        let _ = sys::limit_unsent(socket, length as u32);
    }
}
