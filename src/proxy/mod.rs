//! Listeners, and the life of an accepted connection up to the choice of its protocol.

mod accept;
mod listener;

pub use accept::{draw_at_accept, pass_accept, supervise};
pub use listener::{Listener, accept_each, bind};
