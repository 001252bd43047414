//! Something that the measurements show.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    pub kind: String,
    /// The name of a proxy, a service or a load.
    pub subject: String,
    pub text: String,
    /// The figures that it rests on.
    pub evidence: BTreeMap<String, f64>,
}

impl Finding {
    pub fn new(kind: &str, subject: &str, text: String, evidence: &[(impl ToString, f64)]) -> Finding {
        let evidence = evidence.iter().map(|(name, value)| (name.to_string(), (value * 1e4).round() / 1e4)).collect();
        Finding { kind: kind.to_owned(), subject: subject.to_owned(), text, evidence }
    }
}
