//! Carries out `edit` on an answer. All of the JSON that it does not name stays as the upstream wrote it.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::Response;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use serde_json::value::RawValue;

use super::peek::read_start;
use crate::fault::{Body, Firing, Source};
use crate::relay::Exchange;
use crate::spec::Step;
use crate::units::Size;

const MAX_JSON: usize = 8 << 20;

/// A rule counts as fired only if it has changed something. A stream of messages keeps its body.
pub async fn apply(edits: Vec<Firing>, response: &mut Response<Body>, is_stream: bool, exchange: &Exchange) {
    for mut firing in edits {
        let fault = firing.fault.clone();
        let Step::Edit(edit) = &fault.step else { continue };
        let mut json = None;
        if !edit.fields.is_empty() && !is_stream && !response.body().is_end() {
            let (start, is_whole) = read_start(response.body_mut(), MAX_JSON, None).await;
            json = str::from_utf8(&start).ok().filter(|_| is_whole).and_then(|text| edit_all(text, &edit.fields));
            if start.len() >= MAX_JSON {
                exchange
                    .downstream
                    .destination
                    .warn("edit", format_args!("an answer of over {} is not edited", Size(MAX_JSON as u64)));
            }
        }
        let changes_head = edit.status.is_some_and(|status| status != response.status())
            || !edit.headers.is_empty()
            || edit.removed_headers.iter().any(|name| response.headers().contains_key(name));
        if !(changes_head || json.is_some()) || !firing.begin() {
            continue;
        }
        exchange.note_fired(&firing);
        exchange.note_corrupted();
        if let Some(status) = edit.status {
            // The upstream's reason phrase belongs to its own status.
            response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
            *response.status_mut() = status;
        }
        let headers = response.headers_mut();
        edit.removed_headers.iter().for_each(|name| drop(headers.remove(name)));
        headers.extend(edit.headers.clone());
        if let Some(json) = json {
            headers.remove(TRANSFER_ENCODING);
            headers.insert(CONTENT_LENGTH, json.len().into());
            std::mem::replace(response.body_mut(), Body::full(Bytes::from(json))).discard_what_has_arrived();
        }
    }
}

/// `None` if nothing changes.
fn edit_all(json: &str, fields: &[(Vec<String>, Option<String>)]) -> Option<String> {
    fields.iter().fold(None, |edited: Option<String>, (path, value)| {
        edit_one(edited.as_deref().unwrap_or(json), path, value.as_deref()).or(edited)
    })
}

fn edit_one(json: &str, path: &[String], value: Option<&str>) -> Option<String> {
    let (wanted, deeper) = path.split_first()?;
    let is_array = json.trim_start().starts_with('[');
    let mut members: Vec<(String, &str)> = match is_array {
        true => serde_json::from_str::<Vec<&RawValue>>(json)
            .ok()?
            .iter()
            .enumerate()
            .map(|(at, item)| (at.to_string(), item.get()))
            .collect(),
        false => serde_json::from_str::<BTreeMap<String, &RawValue>>(json)
            .ok()?
            .into_iter()
            .map(|(name, item)| (name, item.get()))
            .collect(),
    };
    members.sort_by_key(|(_, text)| text.as_ptr());
    let is_wanted = |name: &String| wanted == "*" || name == wanted;
    let added = value.filter(|_| {
        deeper.is_empty() && !is_array && wanted != "*" && !members.iter().any(|(name, _)| is_wanted(name))
    });
    let (mut has_changed, mut written) = (added.is_some(), Vec::new());
    for (name, old) in members.into_iter().chain(added.map(|value| (wanted.clone(), value))) {
        let new = match (is_wanted(&name), deeper.is_empty()) {
            (false, _) => Some(old.to_owned()),
            (true, true) => value.map(str::to_owned),
            (true, false) => Some(edit_one(old, deeper, value).unwrap_or_else(|| old.to_owned())),
        };
        has_changed |= new.as_deref() != Some(old);
        written.extend(new.map(|new| if is_array { new } else { format!("{}:{new}", serde_json::Value::from(name)) }));
    }
    has_changed
        .then(|| if is_array { format!("[{}]", written.join(",")) } else { format!("{{{}}}", written.join(",")) })
}

#[test]
fn only_the_named_fields_change() {
    let json = r#"{"z": 1.10, "items": [{"id": 123456789012345678901, "p": 5}, {"id": 2}], "a": { "b": 1 }}"#;
    let edit = |path: &str, value| edit_one(json, &path.split('.').map(String::from).collect::<Vec<_>>(), value);
    assert_eq!(
        edit("items.*.p", None).unwrap(),
        r#"{"z":1.10,"items":[{"id":123456789012345678901},{"id": 2}],"a":{ "b": 1 }}"#
    );
    assert!(edit("items.1.p", Some("null")).unwrap().contains(r#"{"id":2,"p":null}"#));
    assert_eq!([edit("missing", None), edit("z.deeper", Some("1")), edit("a.b", Some("1"))], [None, None, None]);
}
