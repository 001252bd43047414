//! Converts between the YAML tree and the API's JSON.

use serde_json::Value as Json;

use super::{Node, Value};

impl Node {
    /// Variables are not substituted in JSON input.
    pub fn from_json(json: &Json) -> Node {
        let blank = Node::literal("the request", "");
        blank.holding(json)
    }

    /// With the values of variables filled in.
    pub fn to_json(&self) -> Json {
        self.json(false)
    }

    /// With variables as they were written, since their values may be secret.
    pub fn to_json_as_written(&self) -> Json {
        self.json(true)
    }

    fn holding(&self, json: &Json) -> Node {
        let text = |text: &str| Value::Text { text: text.into(), written: None };
        let value = match json {
            Json::Null => Value::Null,
            Json::String(string) => text(string),
            Json::Array(items) => Value::List(items.iter().map(|item| self.holding(item)).collect()),
            Json::Object(map) => Value::Map(
                map.iter()
                    .map(|(key, value)| (Node { value: text(key), ..self.clone() }, self.holding(value)))
                    .collect(),
            ),
            other => text(&other.to_string()),
        };
        Node { value, ..self.clone() }
    }

    fn json(&self, as_written: bool) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Text { written: Some(written), .. } if as_written => Json::from(&**written),
            // Text becomes a number or a boolean only if that prints as the same text.
            Value::Text { text, .. } => match (text.parse::<u32>(), text.parse::<bool>()) {
                (Ok(number), _) if number.to_string() == **text => number.into(),
                (_, Ok(flag)) => flag.into(),
                _ => Json::from(&**text),
            },
            Value::List(items) => items.iter().map(|item| item.json(as_written)).collect(),
            Value::Map(entries) => {
                entries.iter().map(|(key, value)| (key.text().unwrap_or_default(), value.json(as_written))).collect()
            }
        }
    }
}
