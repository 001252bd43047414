//! Which keys of a matcher mean something where it is applied.

use crate::spec::fault::Stage;
use crate::spec::protocol::Protocol::{self, Any, Dns, Http, Mysql, Postgres, Redis, Tcp};
use crate::spec::yaml::{ConfigError, Fields};

/// The keys about an exchange, each with its protocols and their name.
const OF_EXCHANGES: [(&[&str], &[Protocol], &str); 7] = [
    (&["method", "path", "headers", "query", "grpc", "status"], &[Http], "an HTTP"),
    (&["host"], &[Http, Dns], "an HTTP or DNS"),
    (&["route"], &[Http, Postgres, Mysql, Redis, Dns], "an HTTP, database or DNS"),
    (&["body"], &[Http, Tcp], "an HTTP or raw TCP"),
    (&["sql", "database", "user"], &[Postgres, Mysql], "a `postgres://` or `mysql://`"),
    (&["command", "key"], &[Redis], "a `redis://`"),
    (&["type"], &[Dns], "a `dns://`"),
];

/// What can be known where a matcher is applied.
#[derive(Clone, Copy)]
pub struct MatchContext<'a> {
    pub protocol: Protocol,
    pub stage: Stage,
    /// The proxy's route names. With `None`, any name is accepted.
    pub routes: Option<&'a [String]>,
    pub knows_callers: bool,
    /// Whether it is a rule's, and not a route's or a guard's.
    pub is_for_rule: bool,
}

impl MatchContext<'_> {
    /// For a proxy of which only the protocol is known.
    pub fn new(protocol: Protocol) -> Self {
        MatchContext { protocol, stage: Stage::Request, routes: None, knows_callers: true, is_for_rule: false }
    }

    pub(super) fn check(self, fields: &Fields) -> Result<(), ConfigError> {
        for (keys, protocols, name) in OF_EXCHANGES {
            if self.protocol != Any && !protocols.contains(&self.protocol) {
                let advice = if self.protocol == Tcp {
                    ", which can match only on `client`, `body` and the connection"
                } else {
                    ""
                };
                fields.forbid(keys, &(self.protocol.is_not(name) + advice))?;
            }
            if self.stage == Stage::Accept {
                fields.forbid(keys, "is not known yet at `accept`: use `at: request`")?;
            }
        }
        if self.stage == Stage::Request {
            fields.forbid(&["status"], "is known only to a fault with `at: response`")?;
        }
        if self.protocol.is_datagram() || self.stage == Stage::Accept {
            fields.forbid(&["connection", "age"], "needs a connection that is open already")?;
        }
        if !self.is_for_rule {
            fields.forbid(&["body", "connection", "age"], "can choose only for a rule")?;
        }
        if !self.knows_callers {
            fields.forbid(&["caller"], "is known only to a proxy with `intercept`: here, match on `client`")?;
        }
        Ok(())
    }
}
