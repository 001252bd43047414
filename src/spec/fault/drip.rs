//! `drip`: small pieces with gaps between them. An idle timer never fires, so only a deadline saves the caller.

use super::{Pace, Point, Protocol, Step};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::Size;

const MAX_PIECE: u64 = 16 << 20;

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    if !node.is_map() {
        return Err(node.error("`drip` needs a size and a gap: write `drip: { size: 1B, gap: 1s }`"));
    }
    let fields = node.fields(&[&["size", "gap"], Point::KEYS].concat())?;
    let size = fields.require("size", "1B")?.read(|text| match units::size(text)? {
        size @ 1..=MAX_PIECE => Ok(size),
        _ => Err(format!("`{text}` is not a size from 1B to {}", Size(MAX_PIECE))),
    })?;
    let gap = fields.require("gap", "1s")?.read(units::period)?;
    Ok((Point::read_in_body(&fields, protocol)?, Step::Pace(Pace::Pieces { size, gap })))
}
