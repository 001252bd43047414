//! The JSON Schema of the files, and the OpenAPI description, which shares its definitions.

use serde_json::Value;

use crate::spec::yaml;
use crate::spec::yaml::ConfigError;

pub fn file_schema() -> Result<Value, ConfigError> {
    Ok(yaml::parse("schema.yaml", include_bytes!("schema.yaml"))?.to_json())
}

pub fn openapi() -> Result<Value, ConfigError> {
    let mut description = yaml::parse("openapi.yaml", include_bytes!("openapi.yaml"))?.to_json();
    let shared = include_str!("schema.yaml").replace("#/$defs/", "#/components/schemas/");
    if let Value::Object(definitions) = yaml::parse("schema.yaml", shared.as_bytes())?.to_json()["$defs"].take() {
        definitions.into_iter().for_each(|(name, schema)| description["components"]["schemas"][name] = schema);
    }
    description["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    Ok(description)
}
