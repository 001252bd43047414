//! Renders plain data: for a terminal, as HTML, as JSON and as JUnit.

mod card;
mod data;
mod html;
mod json;
mod junit;
mod summary;
mod table;
mod terminal;

pub use card::{Answer, Card, Probe, Question};
pub use data::{Check, Report, Series, Status, Sweep, Variant};
pub use html::{html, live_page};
pub use json::json;
pub use junit::junit;
pub use summary::{calls, noting_skip, skipped, summary};
pub use table::table;
pub use terminal::{findings, terminal};
