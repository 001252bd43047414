//! What every protocol works with: a destination, the downstream connection, and the exchanges between them.
//!
//! A connection stays on one single-threaded worker. It reads its destination's [`Snapshot`] at each exchange, so a
//! change applies at once and does not queue behind traffic.

pub mod connection;
mod destination;
pub mod downstream;
mod exchange;
#[cfg(test)]
pub mod fixture;
mod hold;
mod holder;
mod original;
mod snapshot;
mod tenure;
#[cfg(test)]
mod tests;
mod trace;
mod upstream;
mod usage;
mod worker;

pub use connection::{Connection, PARTING_TIME, PROMPT_FIN};
pub use destination::{Destination, Readers};
pub use downstream::Frontend;
pub use exchange::{Exchange, ExchangeGuard, Side, outcome_of};
pub use holder::Holder;
pub use original::{Dial, Original};
pub use snapshot::{Routes, Snapshot};
pub use tenure::TenureWatch;
pub use trace::{Event, Trace};
pub use upstream::{Upstream, finish};
pub use worker::Workers;
