//! The part of a stream that comes before a fault's point.

use super::messages::Messages;
use crate::fault::stream::Item;
use crate::spec::Framing;
use crate::spec::Offset;

pub(super) struct Lead {
    /// What must still pass before the point. `None` if the point is before the head.
    left: Option<Offset>,
    has_passed_any: bool,
    messages: Option<Box<Messages>>,
}

impl Lead {
    pub fn new(offset: Option<Offset>) -> Lead {
        Lead { left: offset, has_passed_any: false, messages: None }
    }

    /// Whether what has passed ends exactly at the point.
    pub fn has_just_ended(&self) -> bool {
        self.has_passed_any && matches!(self.left, Some(Offset::Bytes(0) | Offset::Messages(0)))
    }

    /// Divides an item into what lies before the point and what lies beyond.
    pub fn split(&mut self, item: Item, framing: Framing) -> (Option<Item>, Option<Item>) {
        let parts = match item {
            Item::Head if self.left.is_none() => (None, Some(item)),
            Item::End | Item::Trailers(_) if self.left == Some(Offset::All) => (None, Some(item)),
            Item::Data(mut data) => {
                let before = data.split_to(self.count(&data, framing));
                [before, data].map(|part| (!part.is_empty()).then_some(Item::Data(part))).into()
            }
            _ => (Some(item), None),
        };
        self.has_passed_any |= parts.0.is_some();
        parts
    }

    /// How many of these bytes lie before the point.
    fn count(&mut self, data: &[u8], framing: Framing) -> usize {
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
                    let (taken, has_ended) = self.messages.get_or_insert_default().take(framing, &data[at..]);
                    (at, *left) = (at + taken, *left - u64::from(has_ended));
                }
                at
            }
        }
    }
}
