//! The keys of `timeout`.

use std::fmt;
use std::time::Duration;

use crate::spec::protocol::Protocol;
use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::Time;

#[derive(Clone, PartialEq)]
pub struct Timeout {
    /// The limit until the response's last byte.
    pub after: Option<Duration>,
    /// The limit until the response's head.
    first_byte: Option<Duration>,
    /// The longest silence allowed.
    pub idle: Option<Duration>,
    pub resets: bool,
}

impl Timeout {
    pub fn read(node: &Node, protocol: Protocol) -> Result<Timeout, ConfigError> {
        let fields = node.fields_or_short("after", &["after", "first_byte", "idle", "then"])?;
        let resets = fields.with("then", |then| then.choice(&[("respond", false), ("reset", true)]))?;
        if protocol != Protocol::Http {
            fields.forbid(&["idle"], &protocol.is_not("an HTTP"))?;
            if resets == Some(false) {
                return Err(
                    fields.error("then", format!("on {protocol}, a timeout has no way to respond: remove `then`"))
                );
            }
        }
        let timeout = Timeout {
            after: fields.read("after", units::period)?,
            first_byte: fields.read("first_byte", units::period)?,
            idle: fields.read("idle", units::period)?,
            resets: resets.unwrap_or(protocol != Protocol::Http),
        };
        match timeout.for_head().or(timeout.idle) {
            Some(_) => Ok(timeout),
            None => Err(node.error("`timeout` needs `after`, `first_byte` or `idle`")),
        }
    }

    pub fn for_head(&self) -> Option<Duration> {
        self.after.into_iter().chain(self.first_byte).min()
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("timeout")?;
        for (key, limit) in [("after", self.after), ("first_byte", self.first_byte), ("idle", self.idle)] {
            limit.iter().try_for_each(|limit| write!(f, " {key} {}", Time(*limit)))?;
        }
        f.write_str(if self.resets { ", then reset" } else { "" })
    }
}
