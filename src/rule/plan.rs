//! The faults that were drawn for one exchange.

use std::sync::Arc;

use super::armed::Armed;
use crate::fault::{FaultChain, Firing};
use crate::net::Instant;
use crate::spec::{Framing, Stage, Statuses, Step};

#[derive(Default)]
pub struct Plan {
    pub request: FaultChain,
    pub response: FaultChain,
    /// The `edit`s, which act on the whole answer before its chain does.
    pub edits: Vec<Firing>,
    /// Rules that match only if an HTTP answer has one of some statuses, or is a stream of messages.
    pub(super) undecided: Vec<(Arc<Armed>, usize, Box<Statuses>)>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.request.is_clear() && self.response.is_clear() && self.edits.is_empty() && self.undecided.is_empty()
    }

    pub fn may_edit_body(&self) -> bool {
        let undecided = self.undecided.iter().map(|(armed, ..)| &armed.rule.fault);
        let mut faults = self.edits.iter().map(|firing| &firing.fault).chain(undecided);
        faults.any(|fault| matches!(&fault.step, Step::Edit(edit) if !edit.fields.is_empty()))
    }

    /// Draws the rules that waited for the head of the answer.
    pub fn decide(&mut self, status: u16, framing: Option<Framing>) {
        for (armed, order, statuses) in std::mem::take(&mut self.undecided) {
            let now = Instant::now();
            let window =
                armed.window(now).filter(|_| statuses.contains(status) && armed.rule.fault.suits_framing(framing));
            window
                .and_then(|window| armed.draw(order, window, now, None))
                .into_iter()
                .for_each(|firing| self.add(firing));
        }
    }

    pub(super) fn add(&mut self, firing: Firing) {
        match (&firing.fault.step, firing.fault.point.stage) {
            (Step::Edit(_), _) => self.edits.push(firing),
            (_, Stage::Request) => self.request.add(firing, false),
            _ => self.response.add(firing, false),
        }
    }
}
