//! Lies between h2 and the socket, for three things that h2 leaves no other way to do.
//!
//! - **A window for each stream.** h2 has one size for all, and changing that in mid-transfer breaks with peers that use
//!   a new size before they confirm it. So h2 is told a large size and the peer a small one, and tarpit does the granting.
//! - **A late answer to a caller's PING.** h2 answers at once.
//! - **A count of refused requests.** h2 resets a malformed one and tells nobody.

use std::cell::{Cell, RefCell};
use std::io;
use std::io::IoSlice;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::window::NARROW;
use crate::net::Socket;

// RFC 9113, section 6.
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const PROTOCOL_ERROR: [u8; 4] = [0, 0, 0, 1];
const HEADER_SIZE: usize = 9;
const PREFACE_SIZE: usize = 24;
/// Beyond this many bytes of them, PINGs are answered at once.
const MAX_HELD: usize = 1 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
}

pub struct Frames {
    pub socket: Socket,
    role: Role,
    /// What is still to be written of the current frame.
    unwritten: Cell<usize>,
    /// No other frame may come between those of one head.
    is_within_head: Cell<bool>,
    /// Our own frames, which go out between two of h2's.
    inserted: RefCell<Vec<u8>>,
    /// A grant for a stream whose head has not been written yet.
    early_grant: Cell<Option<(u32, u32)>>,
    /// Answers to PINGs, kept back until the upstream has answered too.
    held: RefCell<Vec<u8>>,
    /// What is still to be read of the current frame, and what has been read of the next one's start.
    unread: Cell<usize>,
    start: RefCell<Vec<u8>>,
    /// Whether DATA was written since this was last taken.
    pub has_sent_data: Cell<bool>,
    /// Streams that were reset with PROTOCOL_ERROR, less those that tarpit itself reset so.
    pub refusals: Cell<i32>,
}

#[derive(Clone, Copy)]
struct Header {
    /// Of the whole frame.
    size: usize,
    kind: u8,
    flags: u8,
    stream: u32,
}

impl Header {
    fn of(frame: &[u8]) -> Option<Header> {
        let [a, b, c, kind, flags, stream @ ..] = *frame.first_chunk::<HEADER_SIZE>()?;
        Some(Header {
            size: HEADER_SIZE + u32::from_be_bytes([0, a, b, c]) as usize,
            kind,
            flags,
            stream: u32::from_be_bytes(stream),
        })
    }

    /// Each frame that begins in `bytes`, with where it does, given where the first does.
    fn all(bytes: &[u8], first: usize) -> impl Iterator<Item = (usize, Header)> {
        let at = |at: usize| Some((at, Header::of(bytes.get(at..)?)?));
        std::iter::successors(at(first), move |(start, header)| at(start + header.size))
    }
}

impl Frames {
    pub fn new(socket: Socket, role: Role) -> Rc<Frames> {
        let (is_within_head, inserted, early_grant, held, start, has_sent_data, refusals) = Default::default();
        let [unwritten, unread] =
            [Role::Client, Role::Server].map(|side| Cell::new(if role == side { PREFACE_SIZE } else { 0 }));
        Rc::new(Frames {
            socket,
            role,
            unwritten,
            is_within_head,
            inserted,
            early_grant,
            held,
            unread,
            start,
            has_sent_data,
            refusals,
        })
    }

    /// Lets the peer send so many more bytes on a stream. Like the next two, it goes out at the connection's next poll.
    pub fn grant(&self, stream: u32, bytes: u32) {
        if bytes > 0 {
            self.inserted.borrow_mut().extend(
                [[0, 0, 4, WINDOW_UPDATE].as_slice(), &[0], &stream.to_be_bytes(), &bytes.to_be_bytes()].concat(),
            );
        }
    }

    pub fn grant_after_head(&self, stream: u32, bytes: u32) {
        self.early_grant.set(Some((stream, bytes)));
    }

    pub fn release_pongs(&self) {
        self.inserted.borrow_mut().append(&mut self.held.borrow_mut());
    }

    pub fn holds_pongs(&self) -> bool {
        !self.held.borrow().is_empty()
    }

    fn poll_send_inserted(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inserted = self.inserted.borrow_mut();
        while !inserted.is_empty() && self.unwritten.get() == 0 && !self.is_within_head.get() {
            let sent = ready!(self.socket.poll_write(cx, &[IoSlice::new(&inserted)]))?;
            inserted.drain(..sent);
        }
        Poll::Ready(Ok(()))
    }

    /// h2 puts all frames into the first piece, except perhaps the last frame's payload.
    fn write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send_inserted(cx))?;
        let first = pieces.first().map_or(&[][..], |first| first);
        let written = match Header::all(first, self.unwritten.get()).find(|(_, header)| self.is_ours_to_send(*header)) {
            Some((0, header)) => {
                self.take(header, first.get(..header.size).ok_or(io::ErrorKind::InvalidInput)?);
                return Poll::Ready(Ok(header.size));
            }
            Some((at, _)) => ready!(self.socket.poll_write(cx, &[IoSlice::new(&first[..at])]))?,
            None => ready!(self.socket.poll_write(cx, pieces))?,
        };
        let mut end = self.unwritten.get();
        for (at, header) in Header::all(first, end).take_while(|(at, _)| *at < written) {
            end = at + header.size;
            self.note_written(header, &first[at + HEADER_SIZE..]);
        }
        self.unwritten.set(end.saturating_sub(written));
        Poll::Ready(Ok(written))
    }

    fn is_ours_to_send(&self, Header { kind, flags, stream, .. }: Header) -> bool {
        match (kind, flags) {
            (PING, ACK) => self.role == Role::Server && self.held.borrow().len() < MAX_HELD,
            (WINDOW_UPDATE, _) => stream != 0,
            (kind, flags) => (kind, flags) == (SETTINGS, 0),
        }
    }

    fn take(&self, header: Header, frame: &[u8]) {
        match header.kind {
            PING => self.held.borrow_mut().extend(frame),
            SETTINGS => {
                let mut frame = frame.to_vec();
                let sizes = frame[HEADER_SIZE..]
                    .chunks_exact_mut(6)
                    .filter(|setting| setting.starts_with(&INITIAL_WINDOW_SIZE));
                sizes.for_each(|setting| setting[2..].copy_from_slice(&(NARROW as u32).to_be_bytes()));
                self.inserted.borrow_mut().extend(frame);
            }
            _ => {}
        }
    }

    fn note_written(&self, header: Header, payload: &[u8]) {
        match header.kind {
            DATA => self.has_sent_data.set(true),
            HEADERS | CONTINUATION => {
                self.is_within_head.set(header.flags & END_HEADERS == 0);
                if let Some((stream, bytes)) = self.early_grant.get().filter(|(stream, _)| *stream == header.stream) {
                    self.early_grant.take();
                    self.grant(stream, bytes);
                }
            }
            RST_STREAM if payload.starts_with(&PROTOCOL_ERROR) => self.refusals.update(|count| count + 1),
            _ => {}
        }
    }

    /// Padding uses up a stream's window, but h2 drops it unseen, so it is granted back here.
    fn note_read(&self, mut bytes: &[u8]) {
        let mut start = self.start.borrow_mut();
        while let Some(rest) = bytes.get(self.unread.get()..).filter(|rest| !rest.is_empty()) {
            let wanted = HEADER_SIZE.saturating_sub(start.len()).clamp(1, rest.len());
            start.extend(&rest[..wanted]);
            bytes = &rest[wanted..];
            self.unread.set(0);
            let Some(header) = Header::of(&start) else { continue };
            let is_padded = header.kind == DATA && header.flags & PADDED != 0 && header.size > HEADER_SIZE;
            match start.get(HEADER_SIZE) {
                None if is_padded => continue,
                padding => padding.iter().for_each(|padding| self.grant(header.stream, 1 + u32::from(**padding))),
            }
            self.unread.set(header.size - start.len());
            start.clear();
        }
        self.unread.update(|unread| unread - bytes.len());
    }
}

pub struct Io(pub Rc<Frames>);

impl AsyncRead for Io {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // A peer that reads nothing must not be able to make grants pile up.
        if self.0.inserted.borrow().len() > NARROW {
            ready!(self.0.poll_send_inserted(cx))?;
        }
        let before = into.filled().len();
        ready!(self.0.socket.poll_read(cx, into))?;
        self.0.note_read(&into.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.write(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.write(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.0.poll_send_inserted(cx))?;
        self.0.socket.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.socket.poll_shutdown(cx)
    }
}
