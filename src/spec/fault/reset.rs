//! `reset`: TCP RST, or on HTTP/2 a reset stream or a GOAWAY.

use h2::Reason;

use super::ending::Scope;
use super::{Ending, Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;

/// RFC 9113, section 7.
const CODES: [(&str, Reason); 14] = [
    ("NO_ERROR", Reason::NO_ERROR),
    ("PROTOCOL_ERROR", Reason::PROTOCOL_ERROR),
    ("INTERNAL_ERROR", Reason::INTERNAL_ERROR),
    ("FLOW_CONTROL_ERROR", Reason::FLOW_CONTROL_ERROR),
    ("SETTINGS_TIMEOUT", Reason::SETTINGS_TIMEOUT),
    ("STREAM_CLOSED", Reason::STREAM_CLOSED),
    ("FRAME_SIZE_ERROR", Reason::FRAME_SIZE_ERROR),
    ("REFUSED_STREAM", Reason::REFUSED_STREAM),
    ("CANCEL", Reason::CANCEL),
    ("COMPRESSION_ERROR", Reason::COMPRESSION_ERROR),
    ("CONNECT_ERROR", Reason::CONNECT_ERROR),
    ("ENHANCE_YOUR_CALM", Reason::ENHANCE_YOUR_CALM),
    ("INADEQUATE_SECURITY", Reason::INADEQUATE_SECURITY),
    ("HTTP_1_1_REQUIRED", Reason::HTTP_1_1_REQUIRED),
];

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = fields(node, "at", &[Point::KEYS, &["after", "scope", "code"]])?;
    let point = Point::read(&fields, Stage::Request, protocol)?;
    let scope = Scope::read(&fields, point, protocol)?;
    let code = fields.with("code", |code| match code.text()?.trim().parse::<u32>() {
        Ok(number) => Ok(Reason::from(number)),
        Err(_) => code.choice(&CODES),
    })?;
    let after = fields.read("after", units::duration)?.unwrap_or_default();
    Ok((point, Step::End { after, ending: Ending::Reset { scope, code } }))
}
