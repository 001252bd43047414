//! Toxiproxy's toxics. Each becomes one rule, on a lease without end that also keeps the toxic's own form.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Failure;
use super::body::{self, Object};
use crate::admin::Call;
use crate::proxy::{Engine, Leaseholder, ProxyStatus, Terms};
use crate::rule::Rule;
use crate::syntax::Node;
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

#[derive(Serialize, Deserialize)]
pub struct Toxic {
    attributes: Map<String, Value>,
    name: String,
    #[serde(rename = "type")]
    kind: String,
    stream: String,
    toxicity: Value,
}

/// Upstream first, and then in the order of their making.
pub fn all(proxy: &ProxyStatus) -> Vec<Toxic> {
    let notes = proxy.notes.iter().filter(|(holder, _)| matches!(holder, Leaseholder::Toxic(_)));
    let mut toxics: Vec<_> = notes.filter_map(|(_, note)| Toxic::deserialize(note).ok()).collect();
    toxics.sort_by_key(|toxic| !toxic.is_upstream());
    toxics
}

pub async fn get(engine: &Engine, proxy: &str, name: &str) -> Result<Toxic, Failure> {
    all(&engine.status_of(proxy).await?).into_iter().find(|toxic| toxic.name == name).ok_or_else(not_found)
}

pub fn not_found() -> Failure {
    Failure(StatusCode::NOT_FOUND, "toxic not found".into())
}

pub async fn create(engine: &Engine, proxy: &str, call: &Call, source: &str) -> Result<Toxic, Failure> {
    let (existing, object): (_, Object) = (all(&engine.status_of(proxy).await?), body::parse(&call.body)?);
    let (kind, stream) =
        (object.text("type")?.unwrap_or_default(), object.get("stream")?.unwrap_or("downstream".to_owned()));
    if !["upstream", "downstream"].iter().any(|known| known.eq_ignore_ascii_case(&stream)) {
        return Err(Failure::bad("stream was invalid, can be either upstream or downstream"));
    }
    let (_, attributes) =
        TYPES.iter().find(|(known, _)| *known == kind).ok_or_else(|| Failure::bad("invalid toxic type"))?;
    let name = object.text("name")?.unwrap_or_else(|| format!("{kind}_{stream}"));
    if existing.iter().any(|toxic| toxic.name == name) {
        return Err(Failure(StatusCode::CONFLICT, "toxic already exists".into()));
    }
    let attributes = attributes.iter().map(|name| (name.to_string(), 0.into())).collect();
    Toxic { attributes, name, kind, stream, toxicity: 1.into() }.put(engine, proxy, &object, source).await
}

pub async fn update(engine: &Engine, proxy: &str, name: &str, call: &Call, source: &str) -> Result<Toxic, Failure> {
    get(engine, proxy, name).await?.put(engine, proxy, &body::parse(&call.body)?, source).await
}

impl Toxic {
    fn is_upstream(&self) -> bool {
        self.stream.eq_ignore_ascii_case("upstream")
    }

    /// Takes on `changes`, and puts the result in force.
    async fn put(mut self, engine: &Engine, proxy: &str, changes: &Object, source: &str) -> Result<Toxic, Failure> {
        // Go writes a whole float without a point, and some clients insist on that.
        let float = |number: f64| {
            if number.fract() == 0.0 && number.abs() < 1e15 { json!(number as i64) } else { json!(number) }
        };
        self.toxicity = changes.get("toxicity")?.map_or(self.toxicity, float);
        let attributes: Object = changes.get("attributes")?.unwrap_or_default();
        for (name, value) in &mut self.attributes {
            let given = if self.kind == "packet_loss" {
                attributes.get(name)?.map(float)
            } else {
                attributes.get::<i64>(name)?.map(Value::from)
            };
            *value = given.unwrap_or(value.take());
        }
        let setup = engine.proxy(proxy)?.setup();
        let mut rules = Vec::new();
        if let Some(keys) = self.as_rule()? {
            let (rule, _) = setup
                .with_context(|context| Rule::read(&Node::from_json(&keys), context))
                .map_err(|mistake| Failure::bad(mistake.into_message()))?;
            rules.push(rule.named(&self.name));
        }
        let terms = Terms {
            holder: Leaseholder::Toxic(self.name.clone()),
            rules,
            guards: Vec::new(),
            length: None,
            note: json!(self),
        };
        engine.put_lease(proxy, terms, source).await?;
        Ok(self)
    }

    /// Toxiproxy checks no ranges, so a value out of range counts as the nearest one within.
    fn as_rule(&self) -> Result<Option<Value>, Failure> {
        let at = if self.is_upstream() { "request" } else { "response" };
        let number = |name: &str| self.attributes[name].as_i64().unwrap_or(0);
        let share = |value: &Value| format!("{}%", value.as_f64().unwrap_or(0.0).clamp(0.0, 1.0) * 100.0);
        let ms = |millis: i64| format!("{}ms", millis.clamp(0, MAX_DURATION.as_millis() as i64));
        let (fault, keys) = match self.kind.as_str() {
            "latency" if number("jitter") > 0 => {
                let (latency, jitter) = (number("latency"), number("jitter"));
                (
                    "delay",
                    json!({ "min": ms(latency.saturating_sub(jitter)), "max": ms(latency.saturating_add(jitter)) }),
                )
            }
            "latency" => ("delay", json!({ "by": ms(number("latency")) })),
            "bandwidth" if number("rate") > 0 => {
                ("throttle", json!({ "rate": format!("{}KB/s", number("rate").min(1_000_000_000)) }))
            }
            "bandwidth" => ("hang", json!({})),
            "slow_close" => ("delay", json!({ "by": ms(number("delay")), "bytes": "all" })),
            "timeout" if number("timeout") > 0 => ("discard", json!({ "close_after": ms(number("timeout")) })),
            "timeout" => ("discard", json!({})),
            "reset_peer" => ("reset", json!({ "after": ms(number("timeout")) })),
            "slicer" if number("average_size") <= 0 => return Err(Failure::bad("average_size must be greater than 0")),
            "slicer" if !(0..=number("average_size")).contains(&number("size_variation")) => {
                return Err(Failure::bad("size_variation must be at least 0 and at most average_size"));
            }
            "slicer" => (
                "drip",
                json!({ "size": number("average_size").min(1 << 20), "gap": format!("{}us", number("delay").clamp(1, 1 << 40)) }),
            ),
            "limit_data" => ("close", json!({ "bytes": number("bytes").clamp(0, 1 << 40) })),
            "packet_loss" => (
                "discard",
                json!({ "share": share(&self.attributes["loss_rate"]), "burst": share(&self.attributes["correlation"]) }),
            ),
            _ => return Ok(None),
        };
        let mut rule = json!({ fault: keys });
        rule[fault]["at"] = at.into();
        if self.toxicity.as_f64().is_some_and(|toxicity| toxicity < 1.0) {
            rule["chance"] = share(&self.toxicity).into();
        }
        Ok(Some(rule))
    }
}
