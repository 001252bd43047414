//! Learns where a program's connection was going, and gives it to the proxy whose pattern matches.
//!
//! There are two ways in. `command/` traps the `connect`s of a program that tarpit starts. `gateway/` takes connections
//! from proxy clients and from netfilter. From `connection.rs` on, both are the same.

#[cfg(target_os = "linux")]
mod command;
mod connection;
mod gateway;
mod interceptor;
mod misses;
mod names;
mod obstacles;
mod table;
mod tls;

#[cfg(target_os = "linux")]
pub use command::Commands;
pub use gateway::open_gateway;
pub use interceptor::{Interceptor, Request};
#[cfg(not(target_os = "linux"))]
pub use obstacles::Commands;
pub use table::{Claim, MAX_DESTINATIONS, SHARED_PROXY, Selection, Table};
