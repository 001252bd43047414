//! Renders plain data.

mod summary;
mod table;

pub use summary::{ProxySummary, RuleSummary, summary};
