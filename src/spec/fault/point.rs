//! Where in an exchange a fault acts.

use std::fmt;

use super::{Protocol, refuse_unless_http};
use crate::spec::yaml::{ConfigError, Fields};
use crate::units;
use crate::units::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Accept,
    Request,
    Response,
}

/// How much passes, after the head, before the point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    Bytes(u64),
    Messages(u64),
    /// Every byte, so that only the end of the stream lies beyond.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    pub stage: Stage,
    /// `None` is before the head.
    pub offset: Option<Offset>,
}

/// How a stream divides into messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Grpc,
    ServerSentEvents,
    /// One JSON value on each line.
    Lines,
    WebSocket,
}

const STAGES: [(&str, Stage); 3] =
    [("accept", Stage::Accept), ("request", Stage::Request), ("response", Stage::Response)];

impl Point {
    pub const KEYS: &[&str] = &["at", "bytes", "messages"];

    pub const fn before(stage: Stage) -> Point {
        Point { stage, offset: None }
    }

    pub const fn after(stage: Stage, bytes: u64) -> Point {
        Point { stage, offset: Some(Offset::Bytes(bytes)) }
    }

    pub(super) fn read(fields: &Fields, default: Stage, protocol: Protocol) -> Result<Point, ConfigError> {
        refuse_unless_http(fields, &["messages"], protocol)?;
        let stage = fields.with("at", |at| at.choice(&STAGES))?.unwrap_or(default);
        if protocol.is_datagram() {
            fields.forbid(&["bytes"], &protocol.is_not("a connection to the"))?;
            if stage == Stage::Accept {
                return Err(fields.error("at", format!("`accept` {}", protocol.is_not("a connection to the"))));
            }
        }
        if stage == Stage::Accept {
            fields
                .forbid(&["bytes", "messages"], "cannot count at `accept`, where nothing is read: use `at: request`")?;
        }
        let bytes = |text: &str| {
            if text.trim().eq_ignore_ascii_case("all") { Ok(Offset::All) } else { units::size(text).map(Offset::Bytes) }
        };
        let offset = match (fields.read("bytes", bytes)?, fields.read("messages", units::whole)?) {
            (Some(_), Some(_)) => return Err(fields.error("messages", "give `bytes` or `messages`, not both")),
            (bytes, messages) => bytes.or(messages.map(Offset::Messages)),
        };
        Ok(Point { stage, offset })
    }

    /// For a fault that acts on bytes and lets the head pass.
    pub(super) fn read_in_body(fields: &Fields, protocol: Protocol) -> Result<Point, ConfigError> {
        match Point::read(fields, Stage::Response, protocol)? {
            Point { stage: Stage::Accept, .. } => {
                Err(fields.error("at", "no bytes flow at `accept`: use `at: request` or `at: response`"))
            }
            Point { offset: Some(Offset::All), .. } => {
                Err(fields.error("bytes", "no bytes are left after `all`: give a number"))
            }
            Point { stage, offset } => Ok(Point { stage, offset: offset.or(Some(Offset::Bytes(0))) }),
        }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(STAGES[self.stage as usize].0)?;
        match self.offset {
            None => Ok(()),
            Some(Offset::All) => f.write_str(" after all bytes"),
            Some(Offset::Bytes(0)) => f.write_str(" bytes"),
            Some(Offset::Bytes(bytes)) => write!(f, " after {}", Size(bytes)),
            Some(Offset::Messages(messages)) => write!(f, " after message {messages}"),
        }
    }
}
