//! Experiments: phases of faults under load, run afresh for each variant, measured and judged.
//!
//! Everything runs over real sockets. The load and the stand-in services each have a thread of their own, apart from
//! the proxies' workers and from this module's control of the phases.

mod audit;
mod condition;
mod expect;
mod findings;
mod load;
mod meters;
mod phase_runner;
mod plan;
mod process;
mod remote;
mod runner;
mod sampler;
mod scenario;
mod service;
mod story;
mod target;
mod timeline;
mod variant;
mod verdict;
mod watch;

pub use audit::{Audit, Dependency};
pub use phase_runner::Progress;
pub use plan::Plan;
pub use runner::Runner;
