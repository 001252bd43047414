//! The series of one proxy, route, rule or guard. They leave the registry when their owner is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};

use super::families::Families;

type Remove = Box<dyn Fn(&[String]) + Send>;

pub struct Series {
    pub families: Arc<Families>,
    /// The labels that all of them begin with.
    pub labels: Vec<String>,
    /// A function to remove each series, by family and labels.
    made: Mutex<BTreeMap<(u64, Vec<String>), Remove>>,
}

impl Series {
    pub fn new(families: &Arc<Families>, labels: &[&str]) -> Series {
        let labels = labels.iter().map(|&label| label.to_owned()).collect();
        Series { families: families.clone(), labels, made: Mutex::default() }
    }

    /// Makes the series if it is new.
    pub fn get<T: MetricVecBuilder + 'static>(&self, family: &MetricVec<T>, more_labels: &[&str]) -> T::M {
        let labels: Vec<_> = self.labels.iter().cloned().chain(more_labels.iter().map(|&label| label.into())).collect();
        let (series, family) = (family.with_label_values(&labels), family.clone());
        let key = (family.desc().first().map_or(0, |description| description.id), labels);
        self.made.lock().entry(key).or_insert_with(|| Box::new(move |labels| drop(family.remove_label_values(labels))));
        series
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        self.made.get_mut().iter().for_each(|((_, labels), remove)| remove(labels));
    }
}
