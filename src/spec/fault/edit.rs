//! `edit`: the real answer, with a header or a JSON field changed or missing.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, StatusCode};
use serde_json::Value;

use super::respond::{read_header_name, read_headers, read_status};
use super::{Point, Protocol, Stage, Step};
use crate::spec::yaml::{ConfigError, Node};

const MAX_PATH: usize = 32;

#[derive(Debug, Default, PartialEq)]
pub struct Edit {
    pub status: Option<StatusCode>,
    pub headers: HeaderMap,
    pub removed_headers: Vec<HeaderName>,
    /// Each field's path, and its new value as JSON, or `None` to remove it. `*` stands for every member.
    pub fields: Vec<(Vec<String>, Option<String>)>,
}

pub(super) fn read(node: &Node, _: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields = node.fields(&["status", "headers", "json", "remove_headers", "remove_json"])?;
    let mut edit = Edit {
        status: fields.read("status", read_status)?,
        headers: fields.with("headers", read_headers)?.unwrap_or_default(),
        removed_headers: fields
            .with("remove_headers", |names| names.one_or_more(read_header_name))?
            .unwrap_or_default(),
        fields: Vec::new(),
    };
    for (path, value) in fields.with("json", Node::entries)?.unwrap_or_default() {
        edit.fields.push((path.read(read_path)?, Some(json_of(value)?.to_string())));
    }
    let removed = fields.with("remove_json", |paths| paths.one_or_more(|path| path.read(read_path)))?;
    edit.fields.extend(removed.into_iter().flatten().map(|path| (path, None)));
    if edit == Edit::default() {
        return Err(node.error("`edit` needs `status`, `headers`, `json`, `remove_headers` or `remove_json`"));
    }
    Ok((Point::before(Stage::Response), Step::Edit(Arc::new(edit))))
}

/// `items.0.price`, or a JSON Pointer for names that have dots.
fn read_path(text: &str) -> Result<Vec<String>, String> {
    let path: Vec<String> = match text.trim().strip_prefix('/') {
        Some(pointer) => pointer.split('/').map(|name| name.replace("~1", "/").replace("~0", "~")).collect(),
        None => text
            .trim()
            .trim_start_matches("$.")
            .replace('[', ".")
            .replace(']', "")
            .trim_start_matches('.')
            .split('.')
            .map(Into::into)
            .collect(),
    };
    match path.len() <= MAX_PATH && path.iter().all(|name| !name.is_empty()) {
        true => Ok(path),
        false => Err(format!(
            "`{text}` is not a field: write up to {MAX_PATH} names with dots between them, as in `items.0.price`"
        )),
    }
}

/// Text that is JSON stands for that, so `5` is a number and `'"5"'` a string.
fn json_of(node: &Node) -> Result<Value, ConfigError> {
    Ok(match node.text() {
        _ if node.is_null() => Value::Null,
        _ if node.is_list() => node.list()?.iter().map(json_of).collect::<Result<_, _>>()?,
        Ok(text) => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        Err(_) => {
            let member = |(name, value): &(Node, Node)| Ok((name.text()?.to_owned(), json_of(value)?));
            Value::Object(node.entries()?.iter().map(member).collect::<Result<_, ConfigError>>()?)
        }
    })
}

/// The alternate form adds the values, which may be secret.
impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_whole = f.alternate();
        let set = |name: String, value: String| if is_whole { format!("{name}={value}") } else { name };
        let status = self.status.iter().map(|status| format!("status {}", status.as_u16()));
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| set(format!("header {name}"), value.as_bytes().escape_ascii().to_string()));
        let removed = self.removed_headers.iter().map(|name| format!("no header {name}"));
        let fields = self.fields.iter().map(|(path, value)| match value {
            Some(value) => set(format!("field {}", path.join(".")), value.clone()),
            None => format!("no field {}", path.join(".")),
        });
        f.write_str(&status.chain(headers).chain(removed).chain(fields).collect::<Vec<_>>().join(", "))
    }
}
