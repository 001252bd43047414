//! Toxiproxy's toxics, from its API or from a file. Each stands for one rule.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fault::{Ending, Fault, Latency, Loss, Offset, Pace, Point, Scope, Stage, Step};
use super::rule::Rule;
use crate::units::MAX_DURATION;

/// Each type, and its attributes.
const TYPES: [(&str, &[&str]); 9] = [
    ("latency", &["latency", "jitter"]),
    ("bandwidth", &["rate"]),
    ("slow_close", &["delay"]),
    ("timeout", &["timeout"]),
    ("reset_peer", &["timeout"]),
    ("slicer", &["average_size", "size_variation", "delay"]),
    ("limit_data", &["bytes"]),
    ("packet_loss", &["loss_rate", "correlation"]),
    ("noop", &[]),
];

/// The messages are Toxiproxy's own, because its clients compare them.
#[derive(Debug)]
pub enum ToxicError {
    WrongType(String),
    Invalid(&'static str),
}

impl From<&'static str> for ToxicError {
    fn from(cause: &'static str) -> ToxicError {
        ToxicError::Invalid(cause)
    }
}

/// A JSON object as Go reads it: keys in any letter case, null for absent, and unknown keys ignored.
#[derive(Default, Deserialize)]
pub struct GoObject(Map<String, Value>);

impl GoObject {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ToxicError> {
        let found = self.0.iter().rev().find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_null());
        found
            .map(|(_, value)| T::deserialize(value).map_err(|error| ToxicError::WrongType(format!("{key}: {error}"))))
            .transpose()
    }

    /// An empty text counts as none.
    pub fn text(&self, key: &str) -> Result<Option<String>, ToxicError> {
        Ok(self.get::<String>(key)?.filter(|text| !text.is_empty()))
    }
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Toxic {
    attributes: Map<String, Value>,
    pub name: String,
    #[serde(rename = "type")]
    kind: String,
    stream: String,
    toxicity: Value,
}

impl Toxic {
    /// A toxic with every attribute at zero. [`Toxic::updated`] sets them.
    pub fn new(keys: &GoObject) -> Result<Toxic, ToxicError> {
        let (kind, stream) =
            (keys.text("type")?.unwrap_or_default(), keys.get("stream")?.unwrap_or("downstream".to_owned()));
        if !["upstream", "downstream"].iter().any(|known| known.eq_ignore_ascii_case(&stream)) {
            return Err("stream was invalid, can be either upstream or downstream".into());
        }
        let (_, attributes) = TYPES.iter().find(|(known, _)| *known == kind).ok_or("invalid toxic type")?;
        let name = keys.text("name")?.unwrap_or_else(|| format!("{kind}_{stream}"));
        let attributes = attributes.iter().map(|name| (name.to_string(), 0.into())).collect();
        Ok(Toxic { attributes, name, kind, stream, toxicity: 1.into() })
    }

    pub fn updated(mut self, changes: &GoObject) -> Result<Toxic, ToxicError> {
        // Go writes a whole float without a point, and some clients insist on that.
        let float = |number: f64| {
            if number.fract() == 0.0 && number.abs() < 1e15 { json!(number as i64) } else { json!(number) }
        };
        self.toxicity = changes.get("toxicity")?.map_or(self.toxicity, float);
        let attributes: GoObject = changes.get("attributes")?.unwrap_or_default();
        for (name, value) in &mut self.attributes {
            let given = match self.kind.as_str() {
                "packet_loss" => attributes.get(name)?.map(float),
                _ => attributes.get::<i64>(name)?.map(Value::from),
            };
            *value = given.unwrap_or(value.take());
        }
        match self.kind.as_str() {
            "slicer" if self.number("average_size") <= 0 => Err("average_size must be greater than 0".into()),
            "slicer" if !(0..=self.number("average_size")).contains(&self.number("size_variation")) => {
                Err("size_variation must be at least 0 and at most average_size".into())
            }
            _ => Ok(self),
        }
    }

    pub fn is_upstream(&self) -> bool {
        self.stream.eq_ignore_ascii_case("upstream")
    }

    /// Toxiproxy checks no ranges, so a value out of range counts as the nearest one within. A `noop` has no rule.
    pub fn rule(&self) -> Option<Rule> {
        let within = |name, lowest: i64, highest: i64| self.number(name).clamp(lowest, highest) as u64;
        let millis = |name| Duration::from_millis(within(name, 0, MAX_DURATION.as_millis() as i64));
        let share = |value: &Value| value.as_f64().unwrap_or(0.0).clamp(0.0, 1.0);
        let first_byte = Some(Offset::Bytes(0));
        let (kind, offset, step) = match self.kind.as_str() {
            "latency" => (
                "delay",
                None,
                Step::Delay(match (millis("latency"), millis("jitter")) {
                    (by, Duration::ZERO) => Latency::Fixed(by),
                    (mean, jitter) if jitter <= mean => Latency::Uniform { min: mean - jitter, max: mean + jitter },
                    (mean, jitter) => Latency::Jitter { mean, jitter },
                }),
            ),
            "bandwidth" => match within("rate", 0, 1_000_000_000) {
                0 => ("hang", None, Step::Stall),
                kilobytes => {
                    ("throttle", first_byte, Step::Pace(Pace::Rate { rate: kilobytes * 1_000, shared: false }))
                }
            },
            "slow_close" => ("delay", Some(Offset::All), Step::Delay(Latency::Fixed(millis("delay")))),
            "timeout" => {
                let close_after = Some(millis("timeout")).filter(|time| !time.is_zero());
                ("discard", first_byte, Step::Discard(Loss::Everything { close_after }))
            }
            "reset_peer" => {
                let ending = Ending::Reset { scope: Scope::Stream, code: None };
                ("reset", None, Step::End { after: millis("timeout"), ending })
            }
            "slicer" => {
                let gap = Duration::from_micros(within("delay", 1, 1 << 40));
                ("drip", first_byte, Step::Pace(Pace::Pieces { size: within("average_size", 1, 1 << 20), gap }))
            }
            "limit_data" => {
                let step = Step::End { after: Duration::ZERO, ending: Ending::Close(Scope::Connection) };
                ("close", Some(Offset::Bytes(within("bytes", 0, 1 << 40))), step)
            }
            "packet_loss" => {
                let [share, burst] = ["loss_rate", "correlation"].map(|name| share(&self.attributes[name]));
                ("discard", first_byte, Step::Discard(Loss::Reads { share, burst }))
            }
            _ => return None,
        };
        let point = Point { stage: if self.is_upstream() { Stage::Request } else { Stage::Response }, offset };
        let chance = Some(share(&self.toxicity)).filter(|chance| *chance < 1.0);
        Some(Rule::always(&self.name, Fault { kind, point, step }).with_chance(chance))
    }

    fn number(&self, attribute: &str) -> i64 {
        self.attributes[attribute].as_i64().unwrap_or(0)
    }
}
