//! `corrupt`: flipped body bytes, or an answer that is not HTTP.

use std::time::Duration;

use super::{Ending, Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;

#[derive(Clone)]
enum What {
    Body,
    Framing,
}

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "what", &[&["what", "share"], Point::KEYS])?;
    let what = fields.with("what", |what| what.choice(&[("body", What::Body), ("framing", What::Framing)]))?;
    match what.unwrap_or(What::Body) {
        What::Body => match fields.read("share", units::share)?.unwrap_or(0.01) {
            0.0 => Err(fields.error("share", "a share of 0% corrupts nothing: write more")),
            share => Ok((Point::read_in_body(&fields, protocol)?, Step::Corrupt(share))),
        },
        What::Framing if protocol != Protocol::Http => {
            Err(fields.error("what", format!("`framing` {}: use `corrupt: body`", protocol.is_not("an HTTP"))))
        }
        What::Framing => {
            fields.forbid(
                &["share", "bytes", "messages"],
                "does not apply to `framing`, which replaces the whole answer",
            )?;
            let point = Point::read(&fields, Stage::Response, protocol)?;
            if point.stage == Stage::Accept {
                return Err(fields.error("at", "there is no request to answer at `accept`: use `at: request`"));
            }
            Ok((point, Step::End { after: Duration::ZERO, ending: Ending::Garbage }))
        }
    }
}
