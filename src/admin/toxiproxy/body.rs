//! JSON as Go reads it: keys in any letter case, null for absent, unknown keys and trailing text ignored.

use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Map, Value};

use super::Failure;

#[derive(Default, serde::Deserialize)]
pub struct Object(Map<String, Value>);

pub fn parse<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T, Failure> {
    match Deserializer::from_slice(body).into_iter::<Option<T>>().next() {
        Some(parsed) => parsed.map(Option::unwrap_or_default).map_err(bad_body),
        None => Err(bad_body("EOF")),
    }
}

impl Object {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Failure> {
        let found = self.0.iter().rev().find(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_null());
        found
            .map(|(_, value)| T::deserialize(value).map_err(|error| bad_body(format_args!("{key}: {error}"))))
            .transpose()
    }

    /// An empty text counts as none.
    pub fn text(&self, key: &str) -> Result<Option<String>, Failure> {
        Ok(self.get::<String>(key)?.filter(|text| !text.is_empty()))
    }
}

fn bad_body(detail: impl std::fmt::Display) -> Failure {
    Failure::bad(format!("bad request body: {detail}"))
}
