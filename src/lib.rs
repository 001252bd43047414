//! tarpit, a fault-injecting reverse proxy for chaos testing. ARCHITECTURE.md has the map.

// Each module imports only from those below it.
pub mod cli;

mod experiment;

mod admin;

mod report;

mod proxy;

mod config;

mod guard;

mod rule;

mod fault;

mod pool;

mod metrics;

mod net;

mod syntax;

mod units;
