//! One direction of a database connection: messages go from its input to its output, through the faults of at most one
//! exchange at a time.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::ReadBuf;

use crate::fault::{Abort, FaultChain, Hold, Item};
use crate::net::Socket;
use crate::net::buffer::Charge;
use crate::relay::Holder;

const READ_SIZE: usize = 128 << 10;
/// An idle connection keeps buffers of up to this size.
const KEPT_CAPACITY: usize = 4 << 10;

thread_local! {
    static SHARED: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_SIZE].into());
}

#[derive(Default)]
pub struct Flow {
    input: Vec<u8>,
    /// The input up to here has been dealt with, and from `passed_from` on it has yet to be copied to the output.
    at: usize,
    passed_from: usize,
    output: Vec<u8>,
    sent: usize,
    /// How much of the current message is still to come, and whether it is thrown away.
    rest: u64,
    is_dropping: bool,
    pub faults: Option<Box<Faults>>,
    charge: Charge,
}

/// The faults of the exchange that is passing.
pub struct Faults {
    pub chain: FaultChain,
    pub holder: Holder,
    inbox: Option<Item>,
    /// Goes out before the first bytes that pass the chain.
    pub prelude: Vec<u8>,
    /// Whether the current message is the last that the chain is to see.
    pub is_last: bool,
    has_fed_end: bool,
    has_passed_any: bool,
}

#[derive(PartialEq)]
pub enum Progress {
    /// It waits for input, for its receiver or for a fault.
    Waiting,
    MessageMoved,
    /// The last message has left the fault chain.
    ChainEmptied,
}

impl Faults {
    pub fn new(chain: FaultChain, holder: Holder, is_last: bool) -> Box<Faults> {
        Box::new(Faults {
            chain,
            holder,
            inbox: None,
            prelude: Vec::new(),
            is_last,
            has_fed_end: false,
            has_passed_any: false,
        })
    }
}

impl Flow {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.input[self.at..]
    }

    #[inline]
    pub fn begin_message(&mut self, length: u64) {
        (self.rest, self.is_dropping) = (length, false);
    }

    /// Throws away what is left of the current message, and sends `bytes` in its place.
    pub fn replace_message(&mut self, bytes: &[u8]) {
        self.is_dropping = true;
        self.send(bytes);
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.collect();
        self.output.extend_from_slice(bytes);
    }

    /// Takes back the last `length` bytes that have passed since the latest read.
    pub fn take_back(&mut self, length: usize) -> Vec<u8> {
        self.collect();
        self.output.split_off(self.output.len().saturating_sub(length).max(self.sent))
    }

    pub fn hold(&self) -> Hold {
        self.faults.as_ref().map_or(Hold::Free, |faults| faults.chain.hold())
    }

    /// Whether more input would get it further.
    pub fn wants_input(&self) -> bool {
        let is_held = |faults: &Faults| faults.inbox.is_some() || faults.has_fed_end;
        self.is_flushed() && !self.faults.as_deref().is_some_and(is_held)
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty() && self.passed_from == self.at
    }

    /// Whether a byte of the exchange has got through its faults.
    pub fn has_passed_any(&self) -> bool {
        self.faults.as_ref().is_some_and(|faults| faults.has_passed_any)
    }

    pub fn pass_the_rest(&mut self) {
        if self.faults.is_none() && !self.is_dropping {
            self.at = self.input.len();
        }
    }

    /// Moves as much of the current message as can move.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<Progress, Abort> {
        if self.faults.is_some() {
            return self.advance_through_faults(cx);
        }
        let length = self.take_length();
        if self.is_dropping {
            self.collect();
            self.passed_from += length;
        }
        self.at += length;
        Ok(if self.rest == 0 { Progress::MessageMoved } else { Progress::Waiting })
    }

    fn advance_through_faults(&mut self, cx: &mut Context<'_>) -> Result<Progress, Abort> {
        self.collect();
        let Some(mut faults) = self.faults.take() else { return Ok(Progress::Waiting) };
        let progress = loop {
            if self.output.len() >= READ_SIZE {
                break Ok(Progress::Waiting);
            }
            if faults.inbox.is_none() {
                let length = self.take_length();
                let data = (length > 0 && !self.is_dropping)
                    .then(|| Item::Data(Bytes::copy_from_slice(&self.unread()[..length])));
                (self.at, self.passed_from) = (self.at + length, self.at + length);
                let is_over = data.is_none() && self.rest == 0 && faults.is_last && !faults.has_fed_end;
                (faults.inbox, faults.has_fed_end) =
                    (data.or(is_over.then_some(Item::End)), faults.has_fed_end || is_over);
            }
            let (was_fed, exchange) = (faults.inbox.is_some(), &faults.holder.exchange);
            let polled = faults.chain.poll(cx, &mut faults.inbox, &|firing| exchange.note_fired(firing));
            if faults.chain.take_corrupted() {
                exchange.note_corrupted();
            }
            match polled {
                Poll::Ready(Item::Data(data)) => {
                    faults.has_passed_any = true;
                    self.output.append(&mut faults.prelude);
                    self.output.extend_from_slice(&data);
                }
                Poll::Ready(Item::Aborted(abort)) => break Err(abort),
                Poll::Ready(_) => break Ok(Progress::ChainEmptied),
                Poll::Pending if was_fed && faults.inbox.is_none() => {}
                Poll::Pending if self.rest == 0 && !faults.is_last && faults.inbox.is_none() => {
                    break Ok(Progress::MessageMoved);
                }
                Poll::Pending => break Ok(Progress::Waiting),
            }
        };
        let hold =
            if matches!(progress, Ok(Progress::ChainEmptied) | Err(_)) { Hold::Free } else { faults.chain.hold() };
        faults.holder.set(hold, cx.waker());
        self.faults = Some(faults);
        progress
    }

    /// How much of the current message is in the input. That much is no longer counted as to come.
    #[inline]
    fn take_length(&mut self) -> usize {
        let length = self.rest.min(self.unread().len() as u64);
        self.rest -= length;
        length as usize
    }

    fn collect(&mut self) {
        self.output.extend_from_slice(&self.input[self.passed_from..self.at]);
        self.passed_from = self.at;
    }

    /// Returns false at the end of the stream.
    pub fn poll_read(&mut self, cx: &mut Context<'_>, from: &Socket) -> Poll<io::Result<bool>> {
        self.input.drain(..self.at);
        (self.at, self.passed_from) = (0, 0);
        let polled = SHARED.with_borrow_mut(|shared| {
            let mut read = ReadBuf::new(shared);
            ready!(from.poll_read(cx, &mut read))?;
            self.input.extend_from_slice(read.filled());
            Poll::Ready(Ok(!read.filled().is_empty()))
        });
        if polled.is_pending() && self.input.capacity().max(self.output.capacity()) > KEPT_CAPACITY {
            self.input.shrink_to(self.input.len() * 2);
            self.output = Vec::new();
        }
        self.charge.set(self.input.capacity().saturating_sub(KEPT_CAPACITY));
        polled
    }

    /// Resolves once all that has passed is written. Returns whether there was anything.
    pub fn poll_write(&mut self, cx: &mut Context<'_>, to: &Socket) -> Poll<io::Result<bool>> {
        let had_any = !self.is_flushed();
        while !self.is_flushed() {
            let (own, passed) = (&self.output[self.sent..], &self.input[self.passed_from..self.at]);
            let written = ready!(to.poll_write(cx, &[IoSlice::new(if own.is_empty() { passed } else { own })]))?;
            if own.is_empty() {
                self.passed_from += written;
            } else if written == own.len() {
                self.output.clear();
                self.sent = 0;
            } else {
                self.sent += written;
            }
        }
        to.poll_flush(cx).map_ok(|()| had_any)
    }

    /// Gives the bytes that have not been dealt with back to their socket.
    pub fn give_back(&mut self, from: &Socket) {
        self.collect();
        from.unread(&self.input.split_off(self.at));
    }
}
