//! What was measured in one phase of an experiment.

use std::collections::BTreeMap;

use super::measure::{Key, Subject};

/// A measure without samples is absent.
pub type Figures = BTreeMap<Key, f64>;

pub struct PhaseFigures {
    pub name: String,
    pub start: f64,
    pub end: f64,
    /// Descriptions of the phase's rules.
    pub faults: Vec<String>,
    pub guards: Vec<String>,
    pub figures: Figures,
}

impl PhaseFigures {
    pub fn figure(&self, subject: Subject, name: &str, measure: &'static str) -> Option<f64> {
        self.figures.get(&subject.key(name, measure)).copied()
    }
}
