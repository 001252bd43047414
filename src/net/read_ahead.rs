//! Bytes that were read from a held connection in order to see its peer leave: a FIN waits behind them.
//!
//! Half a view of many uploads would show no FIN at all. So beyond a small amount, connections take turns, and each
//! in its turn is read as far as the limit.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use tokio::io::ReadBuf;
use tokio::sync::{AcquireError, Semaphore, SemaphorePermit};

use super::buffer;
use super::buffer::Charge;

const MAX: usize = 1 << 20;
const WITHOUT_A_TURN: usize = 32 << 10;

/// A quarter of `--max-buffer`, so that held uploads leave room for other traffic.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new((buffer::limit() / 4 / MAX).max(1)));

#[derive(Default)]
pub(super) struct ReadAhead {
    bytes: VecDeque<u8>,
    charge: Charge,
    turn: Option<Turn>,
}

enum Turn {
    Awaited(Pin<Box<dyn Future<Output = Result<SemaphorePermit<'static>, AcquireError>>>>),
    Taken { _permit: Option<SemaphorePermit<'static>> },
}

impl ReadAhead {
    pub fn bytes(&self) -> &VecDeque<u8> {
        &self.bytes
    }

    pub fn contiguous(&mut self) -> &[u8] {
        self.bytes.make_contiguous()
    }

    /// Whether more may be read now. If not, the task is woken when its turn comes.
    pub fn may_grow(&mut self, cx: &mut Context<'_>) -> bool {
        match self.bytes.len() {
            0 => return true,
            ..WITHOUT_A_TURN if Charge::total() < buffer::limit() / 4 => return true,
            MAX.. => return false,
            _ => {}
        }
        let turn = self.turn.get_or_insert_with(|| Turn::Awaited(Box::pin(TURNS.acquire())));
        if let Turn::Awaited(awaited) = turn
            && let Poll::Ready(permit) = awaited.as_mut().poll(cx)
        {
            *turn = Turn::Taken { _permit: permit.ok() };
        }
        matches!(turn, Turn::Taken { .. })
    }

    /// Whether reading may have stopped short of what the peer has sent.
    pub fn may_hide_fin(&self) -> bool {
        self.turn.is_some()
    }

    pub fn push_back(&mut self, bytes: &[u8]) {
        // Doubling would take twice the limit for the last few bytes.
        if self.bytes.len() + bytes.len() > self.bytes.capacity().max(MAX) {
            self.bytes.reserve_exact(bytes.len());
        }
        self.bytes.extend(bytes);
        self.charge.set(self.bytes.capacity());
    }

    pub fn push_front(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.bytes.rotate_right(bytes.len());
    }

    pub fn read(&mut self, into: &mut ReadBuf<'_>) {
        let (front, _) = self.bytes.as_slices();
        let taken = front.len().min(into.remaining());
        into.put_slice(&front[..taken]);
        self.bytes.drain(..taken);
        if self.bytes.is_empty() {
            *self = ReadAhead::default();
        }
    }
}
