//! One direction of a TCP connection.
//!
//! Without faults, bytes go through one large buffer that all connections of a worker share, so a connection owns
//! memory only while its receiver is slow. A large transfer is spliced, and never leaves the kernel.

use std::cell::RefCell;
use std::io::IoSlice;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::ReadBuf;

use super::turns::Turns;
use crate::fault::{Abort, Item};
use crate::net::buffer::Charge;
use crate::net::{Socket, Spliced, buffer};
use crate::relay::Side;

const READ_SIZE: usize = 256 << 10;
/// Once `--max-buffer` is used up.
const SPARING_READ_SIZE: usize = 4 << 10;

/// After a read of this size, the next is spliced. For less, a copy is cheaper.
const WORTH_SPLICING: usize = 16 << 10;

thread_local! {
    static SHARED: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_SIZE].into());
}

pub struct Ends<'a> {
    pub side: Side,
    pub from: &'a Socket,
    pub to: &'a Socket,
    /// What a reset by the sender means.
    pub on_reset: &'a dyn Fn() -> Abort,
}

#[derive(Default)]
pub struct Pipe {
    /// Read, and not yet taken by the fault chain.
    inbox: Option<Item>,
    /// Past the fault chain, and not yet taken by the receiver.
    outbox: Bytes,
    /// Likewise.
    spliced: Option<Spliced>,
    is_bulk: bool,
    charge: Charge,
    phase: PipeState,
    has_moved: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PipeState {
    #[default]
    Reading,
    /// The sender has ended, and the fault chain has yet to pass that on.
    Emptying,
    Closing,
    Done,
    /// The receiver is gone.
    Failed,
}

impl Pipe {
    /// Resolves when this direction is over.
    pub fn poll(&mut self, cx: &mut Context<'_>, ends: &Ends, turns: &mut Turns) -> Poll<Result<(), Abort>> {
        let polled = self.pump(cx, ends, turns);
        self.charge.set(
            self.inbox.as_ref().map_or(0, Item::size)
                + self.outbox.len()
                + self.spliced.as_ref().map_or(0, Spliced::len),
        );
        polled
    }

    pub fn has_failed(&self) -> bool {
        self.phase == PipeState::Failed
    }

    pub fn is_blocked(&self) -> bool {
        !self.outbox.is_empty() || self.spliced.is_some()
    }

    /// Whether bytes have moved since the last call.
    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.has_moved)
    }

    fn pump(&mut self, cx: &mut Context<'_>, ends: &Ends, turns: &mut Turns) -> Poll<Result<(), Abort>> {
        while !matches!(self.phase, PipeState::Done | PipeState::Failed) {
            if let Some(spliced) = &mut self.spliced {
                if ready!(ends.to.poll_splice_out(cx, spliced)).is_err() {
                    self.phase = PipeState::Failed;
                }
                self.spliced = None;
                continue;
            }
            if !self.outbox.is_empty() {
                let mut outbox = std::mem::take(&mut self.outbox);
                outbox.advance(self.send(cx, ends, turns, &outbox));
                if !outbox.is_empty() {
                    self.outbox = outbox;
                    return Poll::Pending;
                }
                continue;
            }
            if ready!(ends.to.poll_flush(cx)).is_err() || self.phase == PipeState::Closing {
                let _ = ready!(ends.to.poll_shutdown(cx));
                self.phase = PipeState::Done;
                break;
            }
            let can_read = self.phase == PipeState::Reading && self.inbox.is_none();
            let would_block =
                can_read && SHARED.with_borrow_mut(|shared| self.read(cx, ends, turns, shared)).is_pending();
            if self.phase == PipeState::Failed {
                break;
            }
            if self.spliced.is_some() {
                continue;
            }
            if self.is_blocked() {
                return Poll::Pending;
            }
            match turns.poll_chain(cx, ends.side, &mut self.inbox) {
                Poll::Ready(Item::Data(data)) => self.outbox = data,
                Poll::Ready(Item::Aborted(abort)) => return Poll::Ready(Err(abort)),
                Poll::Ready(_) => {
                    turns.note_end(ends.side);
                    self.phase = PipeState::Closing;
                }
                Poll::Pending if would_block || self.phase == PipeState::Emptying || self.inbox.is_some() => {
                    return Poll::Pending;
                }
                Poll::Pending => {}
            }
        }
        Poll::Ready(Ok(()))
    }

    fn read(&mut self, cx: &mut Context<'_>, ends: &Ends, turns: &mut Turns, shared: &mut [u8]) -> Poll<()> {
        if self.is_bulk
            && turns.is_clear(ends.side)
            && buffer::has_room()
            && let Some(spliced) = ends.from.poll_splice_in(cx, ends.to)
        {
            return spliced.map(|spliced| self.take_spliced(ends, turns, spliced));
        }
        let mut read = ReadBuf::new(&mut shared[..if buffer::has_room() { READ_SIZE } else { SPARING_READ_SIZE }]);
        let last = match (ready!(ends.from.poll_read(cx, &mut read)), read.filled()) {
            (Err(_), _) => Item::Aborted((ends.on_reset)()),
            (Ok(()), []) => Item::End,
            (Ok(()), data) => {
                turns.trace_bytes(ends.side, data);
                self.is_bulk = data.len() >= WORTH_SPLICING;
                if turns.note_read(ends.side, data) {
                    self.inbox = Some(Item::Data(Bytes::copy_from_slice(data)));
                } else {
                    let sent = self.send(cx, ends, turns, data);
                    self.outbox = Bytes::copy_from_slice(&data[sent..]);
                }
                return Poll::Ready(());
            }
        };
        if ends.side == Side::Response {
            turns.trace_bytes(ends.side, &[]);
        }
        (self.inbox, self.phase) = (Some(last), PipeState::Emptying);
        Poll::Ready(())
    }

    /// These very bytes may begin a turn that draws a fault.
    fn take_spliced(&mut self, ends: &Ends, turns: &mut Turns, spliced: Spliced) {
        self.is_bulk = spliced.len() >= WORTH_SPLICING;
        if turns.note_read(ends.side, &[]) {
            self.inbox = Some(spliced.into_bytes().map_or_else(|_| Item::Aborted((ends.on_reset)()), Item::Data));
        } else {
            turns.note_sending(ends.side);
            (self.spliced, self.has_moved) = (Some(spliced), true);
        }
    }

    /// Returns how much is disposed of. If that is not all, the task is woken when more can be.
    fn send(&mut self, cx: &mut Context<'_>, ends: &Ends, turns: &mut Turns, data: &[u8]) -> usize {
        // Before the write, so that a caller who has its reply finds it counted.
        turns.note_sending(ends.side);
        self.has_moved = true;
        let mut sent = 0;
        while sent < data.len() {
            match ends.to.poll_write(cx, &[IoSlice::new(&data[sent..])]) {
                Poll::Ready(Ok(written)) => sent += written,
                // What the receiver sent before it failed is still to be read, so the other direction reports it.
                Poll::Ready(Err(_)) => (self.phase, sent) = (PipeState::Failed, data.len()),
                Poll::Pending => break,
            }
        }
        sent
    }
}
