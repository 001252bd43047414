//! Bounds what the kernel keeps for a peer that has stopped reading, which would otherwise be megabytes.
//!
//! A transfer that is moving gets a long queue while there is room to reserve it, because that needs far fewer writes.

use socket2::Socket;

use super::buffer::{self, Reservation};
use super::intake::MOVING;
use super::{Instant, sys};

/// A connection that has written less needs no bound.
pub(super) const SHORT_QUEUE: usize = 32 << 10;
const LONG_QUEUE: usize = 4 << 20;

pub(super) struct Outflow {
    queue: usize,
    /// Bytes written, and since when.
    moved: (usize, Instant),
    /// The queue's length, while it is full.
    reserved: Reservation,
}

impl Outflow {
    pub fn new(socket: &Socket) -> Outflow {
        let mut outflow = Outflow { queue: 0, moved: (0, Instant::now()), reserved: Reservation::default() };
        outflow.set_queue(SHORT_QUEUE, socket);
        outflow
    }

    pub fn note_blocked(&mut self) {
        self.reserved.set(self.queue - SHORT_QUEUE);
    }

    pub fn note_written(&mut self, bytes: usize, socket: &Socket) {
        self.reserved.set(0);
        self.moved.0 += bytes;
        if self.moved.0 >= MOVING.0 {
            let (_, since) = std::mem::replace(&mut self.moved, (0, Instant::now()));
            let is_moving = self.moved.1 - since < MOVING.1 && buffer::unreserved() > LONG_QUEUE;
            self.set_queue(if is_moving { LONG_QUEUE } else { SHORT_QUEUE }, socket);
        }
    }

    fn set_queue(&mut self, length: usize, socket: &Socket) {
        if std::mem::replace(&mut self.queue, length) != length {
            // On failure the kernel's own sizing stays, which costs only memory.
            let _ = sys::limit_unsent(socket, length as u32);
        }
    }
}
