//! Values over time, for charts.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::Key;
use crate::report::Series;

#[derive(Default)]
pub struct Timeline {
    pub times: Vec<f64>,
    pub series: Vec<Series>,
    places: BTreeMap<Key, usize>,
}

impl Timeline {
    /// A series that has no value now gets a gap.
    pub fn add(&mut self, time: f64, values: impl IntoIterator<Item = (Key, Option<f64>)>) {
        self.times.push(time);
        for (key, value) in values {
            let place = *self.places.entry(key).or_insert_with_key(|Key { subject, name, measure }| {
                self.series.push(Series { subject: *subject, name: name.clone(), measure, values: Vec::new() });
                self.series.len() - 1
            });
            self.series[place].values.resize(self.times.len() - 1, None);
            self.series[place].values.push(value.map(|value| (value * 1e3).round() / 1e3));
        }
        self.series.iter_mut().for_each(|series| series.values.resize(self.times.len(), None));
    }
}

pub const TICK: Duration = Duration::from_millis(250);
