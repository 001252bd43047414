//! tarpit is a fault-injecting reverse proxy for chaos testing. As a library, it puts a [`Proxy`] inside a test.
//!
//! ```
//! # fn main() -> Result<(), tarpit::Error> {
//! let proxy = tarpit::Proxy::start("tcp://localhost:5432")?;
//! proxy.set_rule("slow", "delay: 200ms, chance: 10%")?;
//! // Point the code under test at `proxy.address()`, and then:
//! assert_eq!(proxy.counters().abandoned, 0);
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

pub use embedded::{Counters, Error, Proxy};

// Each module imports only from those below it, which `tests/layout.rs` checks. ARCHITECTURE.md has the map.
#[doc(hidden)]
pub mod cli;

#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;

mod embedded;

mod experiment;

mod admin;

mod report;

mod analysis;

mod control;

mod intercept;

mod proxy;

mod protocol;

mod relay;

mod spool;

mod guard;

mod rule;

mod fault;

mod pool;

mod spec;

mod metrics;

mod net;

mod grpc;

mod units;
