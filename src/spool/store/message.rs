//! A stored message. The numbers and names here are part of the format.

use std::fmt;
use std::hash::Hasher;
use std::net::IpAddr;
use std::str::FromStr;

use bytes::Bytes;
use encoding_rs::mem::{decode_latin1, encode_latin1_lossy};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// Milliseconds since 1970, which unlike an `Instant` hold across restarts.
pub type Millis = i64;

/// The due time of a message that has not been tried. Such messages go in the order of their numbers.
pub const UNTRIED: Millis = 0;

pub fn now() -> Millis {
    jiff::Timestamp::now().as_millisecond()
}

/// The number finds the message, and the secret proves a right to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id {
    pub number: i64,
    pub secret: [u8; 16],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Waiting = 0,
    /// Delivered, and its reply has yet to be posted.
    Replying = 1,
    Delivered = 2,
    Dead = 3,
    /// Delivered, but its reply could not be posted.
    DeadReply = 4,
}

/// What is known of a message without reading its content.
pub struct Entry {
    pub id: Id,
    pub state: State,
    /// The upstream that the message was accepted for. After delivery it is the `reply_to`, and finally empty.
    pub destination: String,
    pub accepted: Millis,
    /// When the tries began.
    pub since: Millis,
    /// When it is next tried, or when it was finished.
    pub due: Millis,
    pub tries: u32,
    /// The method and the path, without the query.
    pub request: String,
    /// Why the last try failed.
    pub failure: Option<String>,
    pub size: i64,
}

/// The request until it has been delivered, and from then on the reply.
#[derive(Clone)]
pub struct Content {
    pub head: Head,
    pub body: Bytes,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    #[serde(flatten)]
    pub line: Line,
    /// Values are stored as Latin-1, so that any byte survives.
    headers: Vec<(String, String)>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Request { method: String, target: String, is_http2: bool, client: IpAddr },
    Reply { status: u16 },
}

/// A proxy's current upstream and `reply_to`.
#[derive(Clone)]
pub struct Destinations {
    pub upstream: String,
    /// Empty if there is no `reply_to`.
    pub reply_to: String,
}

impl Destinations {
    pub fn of(&self, state: State) -> &str {
        match state {
            State::Waiting | State::Dead => &self.upstream,
            State::Replying | State::DeadReply => &self.reply_to,
            State::Delivered => "",
        }
    }
}

impl State {
    pub const ALL: [State; 5] = [State::Waiting, State::Replying, State::Delivered, State::Dead, State::DeadReply];

    pub fn name(self) -> &'static str {
        ["waiting", "replying", "delivered", "dead", "dead"][self as usize]
    }

    /// The state's name for users, which may be `stranded`.
    pub fn shown(self, destination: &str, present: Option<&Destinations>) -> &'static str {
        if self.is_stranded(destination, present) { "stranded" } else { self.name() }
    }

    /// Whether the message is bound for a destination that the proxy no longer uses.
    pub fn is_stranded(self, destination: &str, present: Option<&Destinations>) -> bool {
        !self.is_dead() && present.is_some_and(|present| present.of(self) != destination)
    }

    pub fn is_dead(self) -> bool {
        matches!(self, State::Dead | State::DeadReply)
    }

    pub fn has_reply(self) -> bool {
        !matches!(self, State::Waiting | State::Dead)
    }
}

impl Head {
    pub fn new(line: Line, headers: &HeaderMap) -> Head {
        let text =
            |(name, value): (&HeaderName, &HeaderValue)| (name.to_string(), decode_latin1(value.as_bytes()).into());
        Head { line, headers: headers.iter().map(text).collect() }
    }

    pub fn headers(&self) -> HeaderMap {
        let header = |(name, value): &(String, String)| {
            HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(&encode_latin1_lossy(value)).ok())
        };
        self.headers.iter().filter_map(header).collect()
    }
}

/// SQLite does not notice a changed byte inside a value.
pub(super) fn checksum(id: Id, head: &[u8], body: &[u8]) -> i64 {
    let mut hasher = SipHasher13::new_with_key(&id.secret);
    hasher.write(head);
    hasher.write(body);
    hasher.finish() as i64
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:032x}", self.number, u128::from_be_bytes(self.secret))
    }
}

impl FromStr for Id {
    type Err = String;

    fn from_str(text: &str) -> Result<Id, String> {
        let parts = text.trim().split_once('-');
        let id = parts.and_then(|(number, secret)| number.parse().ok().zip(u128::from_str_radix(secret, 16).ok()));
        id.map(|(number, secret)| Id { number, secret: secret.to_be_bytes() })
            .ok_or_else(|| format!("`{text}` is not a message id"))
    }
}
