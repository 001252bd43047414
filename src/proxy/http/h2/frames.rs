//! Follows the frames that h2 writes to a caller. h2 answers PINGs and refuses malformed requests by itself, and
//! tells nobody of either.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Socket;

const HEADER: usize = 9;
const PONG: [u8; 5] = [0, 0, 8, 6, 1];
const PONG_SIZE: usize = HEADER + 8;
/// Beyond this many, PINGs are answered at once.
const MAX_HELD_PONGS: usize = 64;

pub struct Frames {
    socket: Socket,
    /// What is still to be written of the current frame.
    left: Cell<usize>,
    /// No other frame may come between those of one head.
    is_within_head: Cell<bool>,
    /// Answers to PINGs, kept back until the upstream has answered too.
    held: RefCell<Vec<u8>>,
    released: RefCell<Vec<u8>>,
    /// Whether DATA was written since this was last taken.
    pub has_sent_data: Cell<bool>,
    /// Streams that were reset with PROTOCOL_ERROR, less those that tarpit itself reset so.
    pub refusals: Cell<i32>,
}

impl Frames {
    pub fn new(socket: Socket) -> Frames {
        let (left, is_within_head, held, released, has_sent_data, refusals) = Default::default();
        Frames { socket, left, is_within_head, held, released, has_sent_data, refusals }
    }

    pub fn holds_pongs(&self) -> bool {
        !self.held.borrow().is_empty()
    }

    /// They go out at the connection's next poll.
    pub fn release_pongs(&self) {
        self.released.borrow_mut().append(&mut self.held.borrow_mut());
    }

    fn poll_send_released(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut released = self.released.borrow_mut();
        while !released.is_empty() && self.left.get() == 0 && !self.is_within_head.get() {
            let sent = ready!(self.socket.poll_write(cx, &[IoSlice::new(&released)]))?;
            released.drain(..sent);
        }
        Poll::Ready(Ok(()))
    }

    /// h2 puts every frame's header into the first piece. A later piece is only ever the last frame's payload.
    fn write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send_released(cx))?;
        let first = pieces.first().map_or(&[][..], |first| first);
        let may_hold = self.held.borrow().len() + self.released.borrow().len() < MAX_HELD_PONGS * PONG_SIZE;
        let pong = starts(first, self.left.get()).find(|at| may_hold && first[*at..].starts_with(&PONG));
        let written = match (pong, first.get(..PONG_SIZE)) {
            (Some(0), Some(pong)) => {
                self.held.borrow_mut().extend(pong);
                return Poll::Ready(Ok(PONG_SIZE));
            }
            (Some(at @ 1..), _) => ready!(self.socket.poll_write(cx, &[IoSlice::new(&first[..at])]))?,
            _ => ready!(self.socket.poll_write(cx, pieces))?,
        };
        let mut end = self.left.get();
        for at in starts(first, end).take_while(|at| *at < written) {
            end = at + size(&first[at..]);
            self.note(&first[at..]);
        }
        self.left.set(end.saturating_sub(written));
        Poll::Ready(Ok(written))
    }

    fn note(&self, frame: &[u8]) {
        const END_HEADERS: u8 = 4;
        match frame[3..] {
            [0, ..] => self.has_sent_data.set(true),
            // HEADERS and CONTINUATION.
            [1 | 9, flags, ..] => self.is_within_head.set(flags & END_HEADERS == 0),
            // RST_STREAM with PROTOCOL_ERROR.
            [3, _, _, _, _, _, 0, 0, 0, 1, ..] => self.refusals.update(|count| count + 1),
            _ => {}
        }
    }
}

/// Where frames begin in `bytes`, given where the first does.
fn starts(bytes: &[u8], first: usize) -> impl Iterator<Item = usize> {
    let if_whole = |at: usize| Some(at).filter(|at| at + HEADER <= bytes.len());
    std::iter::successors(if_whole(first), move |at| if_whole(at + size(&bytes[*at..])))
}

fn size(frame: &[u8]) -> usize {
    HEADER + u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize
}

impl AsyncRead for &Frames {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_read(cx, into)
    }
}

impl AsyncWrite for &Frames {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.write(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_released(cx))?;
        self.socket.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_shutdown(cx)
    }
}
