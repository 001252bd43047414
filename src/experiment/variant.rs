//! One run of an experiment, with what is expected of it.

use super::condition::Condition;
use super::scenario::Scenario;

pub struct Variant {
    pub name: String,
    /// Its name in `variants`, and each of its swept values, any of which selects it too.
    pub aliases: Vec<String>,
    pub scenario: Scenario,
    pub expect: Vec<Condition>,
    pub abort_if: Vec<Condition>,
}
