//! Listeners, and the life of an accepted connection up to the choice of its protocol.

mod accept;
mod listener;

pub use listener::{Listener, bind};
