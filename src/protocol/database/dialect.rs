//! What the relay needs of a database's protocol: where messages end, and which exchange each belongs to.
//!
//! A dialect does no I/O. It is shown the start of each message once, and the rest of that message passes unseen.

use crate::metrics::Code;
use crate::spec::{Command, Protocol, ServerError};

/// The most of one message that a dialect may ask to see.
pub const MAX_VIEW: usize = 1 << 20;

pub trait Dialect {
    const PROTOCOL: Protocol;
    /// Makes the server send the replies that it has, where it would wait for more requests first.
    const FLUSH: &[u8] = b"";

    /// `bytes` is not empty. After [`Stop::Incomplete`] or [`Stop::Unknown`], the same bytes are shown again or not at all.
    fn read_request(&mut self, bytes: &[u8]) -> Result<Request, Stop>;

    /// Describes the exchange that the latest request began. `bytes` is what that was read from.
    fn describe<T>(&self, bytes: &[u8], look: impl FnOnce(&Command) -> T) -> T;

    /// Returns what to send in place of the exchange that the latest request began. That makes the server do what it
    /// would after `error`, and its reply is rewritten into `error`. `commits` says that the exchange is a COMMIT.
    fn inject(&mut self, error: &ServerError, commits: bool) -> Vec<u8>;

    /// Gives exactly one [`ReplyRole::Ends`] for each [`RequestRole::Begins`], in the same order.
    fn read_reply(&mut self, bytes: &[u8]) -> Result<Reply, Stop>;

    /// What another connection sends to cancel this one's statement.
    fn cancel_key(&self) -> Option<&[u8]> {
        None
    }
}

#[derive(Debug, PartialEq)]
pub enum Stop {
    Incomplete,
    /// The connection cannot be read from here on, for this reason.
    Unknown(&'static str),
}

#[derive(Debug, PartialEq)]
pub struct Request {
    /// It may go beyond the bytes that have come.
    pub length: u64,
    pub role: RequestRole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestRole {
    /// `waits` says that the server may hold its reply on purpose.
    Begins {
        waits: bool,
    },
    /// It prepares the exchange that follows, and is held with that.
    Prelude,
    /// More of the latest exchange, such as the rows of a COPY.
    Continues,
    /// More of an exchange that an injected error has replaced.
    Dropped,
    Aside,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub length: u64,
    pub role: ReplyRole,
    /// What the caller gets in its place.
    pub rewritten: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplyRole {
    /// Of the oldest open exchange, as the next three are.
    Part,
    /// The server now waits for the caller.
    Pauses,
    Ends(Code),
    /// An injected error after which a real server would close the connection.
    Closes(Code),
    Aside,
}

impl Reply {
    pub fn passed(length: usize, role: ReplyRole) -> Reply {
        Reply { length: length as u64, role, rewritten: None }
    }

    pub fn rewritten(length: usize, role: ReplyRole, into: Vec<u8>) -> Reply {
        Reply { length: length as u64, role, rewritten: Some(into) }
    }
}

/// The first `length` bytes, or the first [`MAX_VIEW`] of those.
pub fn view(bytes: &[u8], length: usize) -> Result<&[u8], Stop> {
    bytes.get(..length.min(MAX_VIEW)).ok_or(Stop::Incomplete)
}

/// Takes a string that ends with a zero byte, or else all that is left.
pub fn take_string<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let (string, rest) = memchr::memchr(0, bytes).map_or((*bytes, &[][..]), |at| (&bytes[..at], &bytes[at + 1..]));
    *bytes = rest;
    string
}
