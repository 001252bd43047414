//! A request body that can be sent again from its first byte. It is copied as it streams, so nothing waits for it.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use crate::fault::{Body, Item, Source};
use crate::net::buffer;
use crate::net::buffer::Charge;

pub struct Recording(Rc<RefCell<Tape>>);

struct Tape {
    source: Body,
    copy: Vec<u8>,
    last: Option<Item>,
    charge: Charge,
    limit: usize,
    /// False once a byte has passed without being copied.
    is_whole: bool,
    /// Only the newest playback may read on.
    playbacks: u32,
}

impl Recording {
    pub fn new(source: Body, limit: usize) -> Recording {
        let tape = Tape {
            source,
            copy: Vec::new(),
            last: None,
            charge: Charge::default(),
            limit,
            is_whole: true,
            playbacks: 0,
        };
        Recording(Rc::new(RefCell::new(tape)))
    }

    /// The body from its start, or `None` if part of it is no longer at hand. Earlier playbacks stop where they are.
    pub fn play(&self) -> Option<Body> {
        let mut tape = self.0.borrow_mut();
        if !tape.is_whole {
            return None;
        }
        tape.playbacks += 1;
        if tape.copy.is_empty() && tape.last.is_none() && tape.source.is_end() {
            return Some(Body::default());
        }
        let copied = Bytes::copy_from_slice(&tape.copy);
        Some(Body::new(Playback { tape: self.0.clone(), number: tape.playbacks, copied }))
    }
}

/// Nothing will be played again, so the copy is no longer needed.
impl Drop for Recording {
    fn drop(&mut self) {
        let mut tape = self.0.borrow_mut();
        (tape.is_whole, tape.copy, tape.charge) = Default::default();
    }
}

struct Playback {
    tape: Rc<RefCell<Tape>>,
    number: u32,
    copied: Bytes,
}

impl Source for Playback {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let tape = &mut *self.tape.borrow_mut();
        if tape.playbacks != self.number {
            return Poll::Pending;
        }
        if !self.copied.is_empty() {
            return Poll::Ready(Item::Data(std::mem::take(&mut self.copied)));
        }
        if let Some(last) = &tape.last {
            return Poll::Ready(last.clone());
        }
        let item = ready!(tape.source.poll_item(cx));
        match &item {
            Item::Data(data) if tape.is_whole && tape.copy.len() + data.len() <= tape.limit && buffer::has_room() => {
                tape.copy.extend_from_slice(data);
            }
            Item::Data(_) | Item::Aborted(_) => (tape.is_whole, tape.copy) = (false, Vec::new()),
            _ => tape.last = Some(item.clone()),
        }
        tape.charge.set(tape.copy.capacity());
        Poll::Ready(item)
    }

    fn is_end(&self) -> bool {
        let tape = self.tape.borrow();
        self.is_caught_up(&tape) && matches!(tape.last, None | Some(Item::End)) && tape.source.is_end()
    }

    fn is_spent(&self) -> bool {
        let tape = self.tape.borrow();
        self.is_caught_up(&tape) && tape.source.is_spent()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.tape.borrow_mut().source.poll_held(cx);
    }
}

impl Playback {
    fn is_caught_up(&self, tape: &Tape) -> bool {
        self.copied.is_empty() && tape.playbacks == self.number
    }
}
