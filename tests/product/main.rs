//! The built program, driven over real sockets on loopback. Time is asserted from below, and only loosely from above.

mod cli;
mod content;
mod control;
mod departures;
mod docs;
mod experiments;
mod findings;
mod gateway;
mod guards;
mod http2;
mod http_faults;
mod http_wire;
mod incidents;
#[cfg(target_os = "linux")]
mod intercept;
mod leases;
mod limits;
mod pressure;
mod property;
mod reload;
mod remote;
mod sockets;
mod spool;
mod support;
mod tcp;
mod tenure;
mod toxiproxy;
