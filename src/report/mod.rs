//! Renders plain data: for a terminal, as HTML, as JSON and as JUnit.

mod data;
mod html;
mod json;
mod junit;
mod measure;
mod summary;
mod table;
mod terminal;

pub use data::{Check, Figures, Phase, Report, Series, Status, Sweep, Variant};
pub use html::html;
pub use json::json;
pub use junit::junit;
pub use measure::{Key, MEASURES, Subject, Unit};
pub use summary::{GuardSummary, ProxySummary, RuleSummary, summary};
pub use table::table;
pub use terminal::terminal;
