//! One party's hold on an exchange.

use std::rc::Rc;
use std::task::Waker;

use super::downstream::OpenExchange;
use super::exchange::Exchange;
use crate::fault::Hold;
use crate::spec::Scope;

/// One party's hold on an exchange, let go on drop.
pub struct Holder {
    pub exchange: Rc<Exchange>,
    hold: Hold,
}

impl Holder {
    pub fn new(exchange: &Rc<Exchange>) -> Holder {
        Holder { exchange: exchange.clone(), hold: Hold::Free }
    }

    /// `running` is the task that says so.
    pub fn set(&mut self, hold: Hold, running: &Waker) {
        let before = std::mem::replace(&mut self.hold, hold);
        if before != hold {
            self.exchange.holds.change(before, hold);
            self.exchange.downstream.holds.change(before, hold);
            self.exchange.note_cause();

            // Its task must start to watch for the caller leaving, or end a silence.
            if before == Hold::Free || [before, hold].contains(&Hold::Stopped(Scope::Connection)) {
                self.exchange.downstream.wake(running);
            }
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.set(Hold::Free, Waker::noop());
    }
}
