//! Carries faults out: a [`FaultChain`] does that in the same way on HTTP and TCP.

mod chain;
mod firing;
mod line;
mod stream;

pub use chain::{FaultChain, Hold};
pub use firing::{Firing, Ramp, RuleState};
pub use stream::{Abort, Blame, Body, Item, Layer, Source};
