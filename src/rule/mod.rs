//! Decides which faults hit which traffic: a function of the traffic, the rules, the seed and the time. No I/O.

mod armed;
mod index;
mod plan;
mod set;
#[cfg(test)]
mod tests;
mod timetable;

pub use armed::Armed;
pub use index::Index;
pub use plan::Plan;
pub use set::{Drawn, RuleSet};
