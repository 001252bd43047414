//! The `spool` guard: it takes a request in, stores it, delivers it later, and keeps the reply.
//!
//! The rest of tarpit sees a process's [`Spools`], a proxy's [`Spool`], and the [`Transport`] that deliveries take.

pub mod api;
mod delivery;
mod handle;
mod intake;
mod metrics;
mod registry;
mod reply;
mod store;
mod worker;

pub use delivery::Transport;
pub use handle::Spool;
pub use intake::{Received, asks_for_reply, fetch_reply, path_to_show};
pub use registry::Spools;
#[cfg(any(fuzzing, test))]
pub use store::Id;
