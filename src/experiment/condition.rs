//! A condition on what was measured.

use std::cmp::Ordering;
use std::fmt;

use crate::analysis::{Key, Unit};
use crate::units;

pub struct Condition {
    /// The phase's index and name. `None` means the whole run.
    pub phase: Option<(usize, String)>,
    pub key: Key,
    pub unit: Unit,
    /// All must hold.
    pub comparisons: Vec<Comparison>,
    /// The index of the list entry that this came from. An abort needs all of an entry's conditions to hold.
    pub entry: usize,
}

#[derive(Clone)]
pub struct Comparison {
    pub allowed: &'static [Ordering],
    pub bound: f64,
    pub written: String,
}

impl Condition {
    /// As in "load browse success >= 99%".
    pub fn comparison(&self) -> String {
        let Key { subject, name, measure } = &self.key;
        let comparisons: Vec<_> = self.comparisons.iter().map(|comparison| comparison.written.as_str()).collect();
        format!("{} {name} {measure} {}", subject.word(), comparisons.join(" and "))
    }

    /// Formats `value` with enough digits that the figure agrees with the verdict.
    pub fn show(&self, value: f64) -> String {
        let agrees =
            |shown: &String| read_quantity(shown, self.unit).is_ok_and(|read| self.holds(read) == self.holds(value));
        (0..9).map(|more| self.unit.show_with(value, more)).find(agrees).unwrap_or_else(|| self.unit.show(Some(value)))
    }

    pub fn holds(&self, value: f64) -> bool {
        // So that 7 of 100 equals 7%, although neither is exact in binary.
        let rounded = |number: f64| (number * 1e9).round();
        self.comparisons
            .iter()
            .all(|comparison| comparison.allowed.contains(&rounded(value).total_cmp(&rounded(comparison.bound))))
    }
}

pub fn read_quantity(text: &str, unit: Unit) -> Result<f64, String> {
    let number = || {
        text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| format!("`{text}` is not a number"))
    };
    match unit {
        Unit::Count | Unit::Number => number(),
        Unit::Share => units::share(text),
        Unit::Milliseconds => Ok(units::duration(text)?.as_secs_f64() * 1e3),
        Unit::PerSecond => number().or_else(|_| units::frequency(text)),
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.phase.as_ref().map_or("whole run", |(_, name)| name), self.comparison())
    }
}
