//! The part of a stream that comes before a fault's point.

use crate::fault::stream::Item;
use crate::spec::Offset;

/// A flag byte and a 32-bit length stand before each gRPC message.
const PREFIX_BYTES: u8 = 5;

pub(super) struct Lead {
    /// What must still pass before the point. `None` if the point is before the head.
    left: Option<Offset>,
    has_passed_any: bool,
    /// The current gRPC message's prefix bytes that have passed, and its payload bytes that have not.
    prefix_seen: u8,
    payload_left: u32,
}

impl Lead {
    pub fn new(offset: Option<Offset>) -> Lead {
        Lead { left: offset, has_passed_any: false, prefix_seen: 0, payload_left: 0 }
    }

    /// Whether what has passed ends exactly at the point.
    pub fn has_just_ended(&self) -> bool {
        self.has_passed_any && matches!(self.left, Some(Offset::Bytes(0) | Offset::Messages(0)))
    }

    /// Divides an item into what lies before the point and what lies beyond.
    pub fn split(&mut self, item: Item) -> (Option<Item>, Option<Item>) {
        let parts = match item {
            Item::Head if self.left.is_none() => (None, Some(item)),
            Item::End | Item::Trailers(_) if self.left == Some(Offset::All) => (None, Some(item)),
            Item::Data(mut data) => {
                let before = data.split_to(self.count(&data));
                [before, data].map(|part| (!part.is_empty()).then_some(Item::Data(part))).into()
            }
            _ => (Some(item), None),
        };
        self.has_passed_any |= parts.0.is_some();
        parts
    }

    /// How many of these bytes lie before the point.
    fn count(&mut self, data: &[u8]) -> usize {
        match &mut self.left {
            None => 0,
            Some(Offset::All) => data.len(),
            Some(Offset::Bytes(left)) => {
                let passing = (*left).min(data.len() as u64);
                *left -= passing;
                passing as usize
            }
            Some(Offset::Messages(left)) => {
                let mut at = 0;
                while *left > 0 && at < data.len() {
                    if self.prefix_seen < PREFIX_BYTES {
                        // The flag byte is shifted out by the four that follow.
                        self.payload_left = self.payload_left << 8 | u32::from(data[at]);
                        self.prefix_seen += 1;
                        at += 1;
                    } else {
                        let passing = (self.payload_left as usize).min(data.len() - at);
                        self.payload_left -= passing as u32;
                        at += passing;
                    }
                    if self.prefix_seen == PREFIX_BYTES && self.payload_left == 0 {
                        self.prefix_seen = 0;
                        *left -= 1;
                    }
                }
                at
            }
        }
    }
}
