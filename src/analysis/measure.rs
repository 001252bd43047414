//! What an experiment measures. The same names serve in expectations and in every report.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Load,
    Service,
    Proxy,
    Rule,
    Guard,
    Watch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Count,
    /// A fraction of one.
    Share,
    Milliseconds,
    PerSecond,
    Number,
}

pub const MEASURES: &[(Subject, &str, Unit)] = &[
    (Subject::Load, "sent", Unit::Count),
    (Subject::Load, "ok", Unit::Count),
    (Subject::Load, "failed", Unit::Count),
    (Subject::Load, "timed_out", Unit::Count),
    (Subject::Load, "stuck", Unit::Count),
    (Subject::Load, "success", Unit::Share),
    (Subject::Load, "throughput", Unit::PerSecond),
    (Subject::Load, "goodput", Unit::PerSecond),
    (Subject::Load, "mean", Unit::Milliseconds),
    (Subject::Load, "p50", Unit::Milliseconds),
    (Subject::Load, "p99", Unit::Milliseconds),
    (Subject::Load, "max", Unit::Milliseconds),
    (Subject::Load, "recovered_in", Unit::Milliseconds),
    (Subject::Service, "messages", Unit::Count),
    (Subject::Service, "rejected", Unit::Count),
    (Subject::Service, "wasted", Unit::Count),
    (Subject::Service, "busy_peak", Unit::Count),
    (Subject::Service, "queue_peak", Unit::Count),
    (Subject::Proxy, "requests", Unit::Count),
    (Subject::Proxy, "ok", Unit::Count),
    (Subject::Proxy, "stuck", Unit::Count),
    (Subject::Proxy, "success", Unit::Share),
    (Subject::Proxy, "in_flight_peak", Unit::Count),
    (Subject::Proxy, "wrongly_aborted", Unit::Count),
    (Subject::Rule, "fired", Unit::Count),
    (Subject::Guard, "actions", Unit::Count),
    (Subject::Guard, "backlog", Unit::Count),
    (Subject::Guard, "backlog_peak", Unit::Count),
    (Subject::Guard, "dead", Unit::Count),
    (Subject::Watch, "min", Unit::Number),
    (Subject::Watch, "max", Unit::Number),
    (Subject::Watch, "last", Unit::Number),
];

/// One measure of one named thing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub subject: Subject,
    pub name: String,
    pub measure: &'static str,
}

impl Subject {
    pub const ALL: [Subject; 6] =
        [Subject::Load, Subject::Service, Subject::Proxy, Subject::Rule, Subject::Guard, Subject::Watch];

    pub fn word(self) -> &'static str {
        ["load", "service", "proxy", "rule", "guard", "watch"][self as usize]
    }

    pub fn measures(self) -> impl Iterator<Item = (&'static str, Unit)> + Clone {
        MEASURES.iter().filter(move |(subject, ..)| *subject == self).map(|(_, measure, unit)| (*measure, *unit))
    }

    pub fn key(self, name: &str, measure: &'static str) -> Key {
        Key { subject: self, name: name.to_owned(), measure }
    }
}

impl Unit {
    /// Formats a value for people. A share is never rounded to 0% or 100%.
    pub fn show(self, value: Option<f64>) -> String {
        value.map_or("-".into(), |value| self.show_with(value, 0))
    }

    /// Formats a value with `more` digits than usual.
    pub fn show_with(self, value: f64, more: usize) -> String {
        let digits = |value: f64| if value >= 99.5 { 0 } else { usize::from(value < 9.995) + 1 };
        let step = 0.1_f64.powi(more as i32 + 1);
        match self {
            Unit::Milliseconds if value.is_infinite() => "never".into(),
            Unit::Milliseconds if value >= 999.5 => format!("{:.*} s", digits(value / 1e3) + more, value / 1e3),
            Unit::Milliseconds => format!("{value:.*} ms", digits(value).min(1) + more),
            Unit::Share if value == 0.0 || value == 1.0 => format!("{}%", value * 100.0),
            Unit::Share => format!("{:.*}%", more + 1, (value * 100.0).clamp(step, 100.0 - step)),
            Unit::PerSecond => format!("{value:.*}/s", digits(value).min(1) + more),
            Unit::Count | Unit::Number if more > 0 => format!("{value:.*}", more + 3),
            Unit::Count | Unit::Number => format!("{}", (value * 1e3).round() / 1e3),
        }
    }
}
