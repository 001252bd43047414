//! Decides which faults hit which traffic: a function of the traffic, the rules, the seed and the time. No I/O.

mod armed;
mod index;
#[cfg(test)]
mod tests;
mod timetable;

pub use armed::{Armed, Drawn, Plan, RuleSet};
pub use index::Index;
