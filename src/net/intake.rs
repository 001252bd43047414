//! Bounds what a connection's sender can pile up in the kernel's receive buffer and in tarpit's reads.
//!
//! Left alone, the kernel grows that buffer to many megabytes, and it fills as soon as the far side stalls. So a buffer
//! may grow only while there is room to reserve it. Half of that room is kept for transfers that are really moving.

use std::time::Duration;

use socket2::Socket;

use super::buffer::Reservation;
use super::{Instant, buffer, sys};

/// The kernel doubles it. With less, a 64 KiB segment on loopback would not fit, and its sender would stall.
const NARROW_BUFFER: usize = 40 << 10;
const USUAL_BUFFER: usize = 64 << 10;
const NARROW_READ: usize = 8 << 10;
/// A buffer that has grown beyond this is not shrunk, since the kernel would drop what is on its way.
const SHRINKABLE: usize = 256 << 10;
/// More than the buffers of a stalled receiver take in, and the time within which a moving transfer reads it.
pub(super) const MOVING: (usize, Duration) = (512 << 10, Duration::from_secs(1));

pub(super) struct Intake {
    width: Width,
    /// Of the kernel's buffer, as last seen.
    size: usize,
    /// Read since then.
    unsampled: usize,
    /// Read since when.
    moved: (usize, Instant),
    reserved: Reservation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Width {
    Growing,
    Frozen,
    Narrow,
}

impl Intake {
    /// A read of less is no sign of a large transfer.
    pub const LARGE_READ: usize = 4 << 10;

    pub fn new() -> Intake {
        Intake {
            width: Width::Growing,
            size: 0,
            unsampled: 0,
            moved: (0, Instant::now()),
            reserved: Reservation::default(),
        }
    }

    pub fn max_read(&self) -> usize {
        if self.width == Width::Narrow { NARROW_READ } else { usize::MAX }
    }

    /// The buffer is empty, and will be read again as soon as it is not.
    pub fn note_drained(&mut self) {
        self.reserved.set(0);
    }

    pub fn note_read(&mut self, bytes: usize, socket: &Socket) {
        self.unsampled += bytes;
        if self.unsampled > self.size / 2 {
            let now = Instant::now();
            if now - self.moved.1 > MOVING.1 {
                self.moved = (0, now);
            }
            self.moved.0 += std::mem::take(&mut self.unsampled);
            self.size = socket.recv_buffer_size().unwrap_or(0);
            let spared = if self.moved.0 >= MOVING.0 { 0 } else { buffer::limit() / 4 };
            self.set_width(width(self.width, buffer::unreserved() > spared, self.size), socket);
        }
        // What was read waits in tarpit too, once on each side of the proxy.
        self.reserved.set(if self.width == Width::Narrow { 0 } else { self.size + 2 * bytes });
    }

    fn set_width(&mut self, width: Width, socket: &Socket) {
        // On failure the kernel's own sizing stays, which costs only memory.
        let _ = match (std::mem::replace(&mut self.width, width), width) {
            (before, after) if before == after => Ok(()),
            (_, Width::Narrow) => socket.set_recv_buffer_size(NARROW_BUFFER),
            (Width::Narrow, _) => {
                socket.set_recv_buffer_size(USUAL_BUFFER).and(sys::lock_receive_buffer(socket, false))
            }
            _ => sys::lock_receive_buffer(socket, width == Width::Frozen),
        };
    }
}

fn width(current: Width, has_room: bool, size: usize) -> Width {
    match current {
        _ if has_room => Width::Growing,
        Width::Growing | Width::Frozen if size > SHRINKABLE => Width::Frozen,
        _ => Width::Narrow,
    }
}
