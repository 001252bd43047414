//! The ways in which an exchange can be cut short.

use std::fmt;
use std::sync::Arc;

use h2::Reason;

use super::point::{Point, Stage};
use super::reply::LocalReply;
use super::{Protocol, refuse_unless_http};
use crate::net::End;
use crate::spec::yaml::{ConfigError, Fields};

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Reset {
        scope: Scope,
        code: Option<Reason>,
    },
    Close(Scope),
    Respond(Arc<LocalReply>),
    /// Bytes that are not HTTP, then FIN.
    Garbage,
}

/// What is hit on HTTP/2. Elsewhere, a stream is its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Stream,
    Connection,
}

impl Ending {
    /// Passes on the way in which a peer's connection ended.
    pub fn like(end: End, scope: Scope) -> Ending {
        match end {
            End::Fin => Ending::Close(scope),
            End::Reset => Ending::Reset { scope, code: None },
        }
    }

    /// How this ends a whole connection. A `Respond` that comes too late becomes a reset.
    pub fn end(&self) -> End {
        if matches!(self, Ending::Close(_) | Ending::Garbage) { End::Fin } else { End::Reset }
    }
}

impl Scope {
    pub(super) fn read(fields: &Fields, point: Point, protocol: Protocol) -> Result<Scope, ConfigError> {
        refuse_unless_http(fields, &["scope", "code"], protocol)?;
        if point.stage == Stage::Accept {
            fields.forbid(
                &["scope", "code"],
                "needs an HTTP/2 stream, and there is none at `accept`: use `at: request`",
            )?;
        }
        let scopes = [("stream", Scope::Stream), ("connection", Scope::Connection)];
        Ok(fields.with("scope", |scope| scope.choice(&scopes))?.unwrap_or(Scope::Stream))
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Scope::Connection { " the connection" } else { "" })
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ending::Reset { scope, code: None } => scope.fmt(f),
            Ending::Reset { scope, code: Some(code) } => write!(f, "{scope} with {code:?}"),
            Ending::Close(_) => Ok(()),
            Ending::Respond(reply) => reply.fmt(f),
            Ending::Garbage => f.write_str(" framing"),
        }
    }
}
