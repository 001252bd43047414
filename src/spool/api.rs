//! For `/api/spool` and `tarpit spool`: listing, showing, retrying and purging stored messages.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::handle::Spool;
use super::store::{Action, Content, Entry, FILE, Group, Id, Line, Millis, State, Store};
use crate::spec::yaml::unknown;
use crate::units;

const STATES: [&str; 5] = ["waiting", "stranded", "replying", "delivered", "dead"];
const MAX_LISTED: u64 = 10_000;
const HIDDEN: &str = "(hidden)";
/// Any other header may be a credential, whatever it is called.
const HARMLESS: [&str; 14] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-encoding",
    "content-language",
    "content-length",
    "content-type",
    "date",
    "host",
    "server",
    "traceparent",
    "user-agent",
    "x-request-id",
];

#[derive(Debug)]
pub enum SpoolError {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    /// The disk has failed.
    Failed(String),
}

impl fmt::Display for SpoolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Invalid(why) | Self::NotFound(why) | Self::Conflict(why) | Self::Failed(why)) = self;
        f.write_str(why)
    }
}

impl std::error::Error for SpoolError {}

pub type Parameters = BTreeMap<String, String>;

/// A boolean in a query. One that is absent is false.
pub fn flag(given: &Parameters, name: &str) -> Result<bool, SpoolError> {
    let value = given.get(name).map_or(Ok(false), |text| units::boolean(text));
    value.map_err(|cause| SpoolError::Invalid(format!("{name}: {cause}")))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Count,
    /// One message, or a list.
    Read,
    Retry,
    Purge,
}

impl Verb {
    pub fn parameters(self, has_id: bool) -> &'static [&'static str] {
        match (self, has_id) {
            (Verb::Count, _) => &["proxy"],
            (Verb::Read, true) => &["body"],
            (Verb::Read, false) => &["proxy", "state", "after", "limit"],
            (Verb::Retry, true) => &["redirect"],
            (Verb::Retry, false) => &["proxy", "state", "redirect"],
            (Verb::Purge, true) => &[],
            (Verb::Purge, false) => &["proxy", "state"],
        }
    }
}

/// Like [`perform`], on a store that no tarpit has open.
pub async fn perform_in(dir: &Path, verb: Verb, id: Option<&str>, given: &Parameters) -> Result<Value, SpoolError> {
    if !dir.join(FILE).exists() {
        return Err(SpoolError::NotFound(format!("{} is not a spool: it has no {FILE}", dir.display())));
    }
    let store = Arc::new(Store::open(dir, verb != Verb::Purge).map_err(SpoolError::Failed)?);
    let alone = Spool { proxy: "-".into(), name: "-".into(), guard: None, present: None, store: store.clone() };
    let answer = perform(vec![alone], verb, id, given).await;
    store.close().await;
    answer
}

pub async fn perform(
    mut spools: Vec<Spool>,
    verb: Verb,
    id: Option<&str>,
    given: &Parameters,
) -> Result<Value, SpoolError> {
    if let Some(proxy) = given.get("proxy") {
        if spools.iter().all(|spool| spool.proxy != *proxy) {
            return Err(SpoolError::NotFound(unknown(
                "proxy with a spool",
                proxy,
                spools.iter().map(|spool| spool.proxy.as_str()),
            )));
        }
        spools.retain(|spool| spool.proxy == *proxy);
    }
    let state = given.get("state").map(|state| state.trim().to_ascii_lowercase());
    if let Some(state) = state.as_deref().filter(|state| !STATES.contains(state)) {
        return Err(SpoolError::Invalid(unknown("state", state, STATES.into_iter())));
    }
    let (redirects, with_body) = (flag(given, "redirect")?, flag(given, "body")?);
    let action = |spool: &Spool| match (verb, spool.present.clone()) {
        (Verb::Purge, _) => Action::Purge,
        (_, Some(present)) if redirects => Action::Redirect(present),
        (_, present) => Action::Retry(present),
    };
    let done = |count: usize| json!({ if verb == Verb::Purge { "purged" } else { "retried" }: count });
    if let Some(id) = id {
        let id = id.parse().map_err(SpoolError::NotFound)?;
        let (spool, entry, content) = find(&spools, id).await?;
        return match verb {
            Verb::Read => Ok(show(spool, &entry, content, with_body)),
            _ if spool.store.act_on(id, action(spool)).await.map_err(SpoolError::Failed)? => Ok(done(1)),
            _ if entry.state == State::Delivered => {
                Err(SpoolError::Conflict("that message has been delivered, and its request is no longer kept".into()))
            }
            _ => Err(SpoolError::Conflict(format!(
                "that message is for {}: `redirect` sends it to the new address",
                entry.destination
            ))),
        };
    }
    match (verb, state.as_deref()) {
        (Verb::Count, _) => Ok(json!({ "spools": spools.iter().map(count).collect::<Vec<_>>() })),
        (Verb::Read, state) => list(&spools, state, given).await,
        (_, None) => Err(SpoolError::Invalid(format!("name a message, or a state: one of {}", STATES.join(", ")))),
        (_, state) => {
            let (mut chosen, mut applied) = (0, 0);
            for (spool, groups) in spools.iter().map(|spool| (spool, groups(spool, state))) {
                chosen += groups.iter().map(|group| group.count).sum::<i64>();
                applied += spool.store.act_on_all(groups, action(spool)).await.map_err(SpoolError::Failed)?;
            }
            match (verb, chosen, applied) {
                (Verb::Retry, 1.., 0) if matches!(state, Some("stranded" | "dead")) => Err(SpoolError::Conflict(
                    "those messages are for another upstream or `reply_to`: `redirect` sends them to the new one"
                        .into(),
                )),
                _ => Ok(done(applied)),
            }
        }
    }
}

async fn find(spools: &[Spool], id: Id) -> Result<(&Spool, Entry, Option<Content>), SpoolError> {
    for spool in spools {
        if let Some((entry, content)) = spool.store.get(id, |_| true).await.map_err(SpoolError::Failed)? {
            return Ok((spool, entry, content));
        }
    }
    Err(SpoolError::NotFound("no spool has that message: it may have expired".into()))
}

async fn list(spools: &[Spool], state: Option<&str>, given: &Parameters) -> Result<Value, SpoolError> {
    let number = |name, default| {
        given.get(name).map_or(Ok(default), |text: &String| units::whole(text)).map_err(SpoolError::Invalid)
    };
    let (after, limit) = (number("after", 0)?.min(i64::MAX as u64) as i64, number("limit", 100)?);
    if limit > MAX_LISTED {
        return Err(SpoolError::Invalid(format!("`limit` is at most {MAX_LISTED}: go on with `after`")));
    }
    let (mut messages, mut total) = (Vec::new(), 0);
    for spool in spools {
        let groups = groups(spool, state);
        total += groups.iter().map(|group| group.count).sum::<i64>();
        let entries = spool.store.list(groups, after, limit as usize).await.map_err(SpoolError::Failed)?;
        messages.extend(entries.iter().map(|entry| describe(spool, entry)));
    }
    Ok(json!({ "total": total, "messages": messages }))
}

fn groups(spool: &Spool, state: Option<&str>) -> Vec<Group> {
    let mut groups = spool.store.groups();
    groups.retain(|group| {
        state.is_none_or(|state| state == group.state.shown(&group.destination, spool.present.as_ref()))
    });
    groups
}

fn count(spool: &Spool) -> Value {
    let mut counts = json!(spool.levels());
    (counts["proxy"], counts["guard"]) = (spool.proxy.as_str().into(), spool.name.as_str().into());
    counts
}

fn describe(spool: &Spool, entry: &Entry) -> Value {
    let time = |millis: Millis| Timestamp::from_millisecond(millis).ok().map(|time| format!("{time:.3}"));
    let state = entry.state.shown(&entry.destination, spool.present.as_ref());
    json!({
        "id": entry.id.to_string(),
        "number": entry.id.number,
        "proxy": spool.proxy,
        "guard": spool.name,
        "state": state,
        "has_reply": entry.state.has_reply(),
        "request": entry.request,
        "destination": Some(&entry.destination).filter(|destination| !destination.is_empty()),
        "accepted": time(entry.accepted),
        "tries": entry.tries,
        "next_try": time(entry.due.max(entry.since)).filter(|_| matches!(state, "waiting" | "replying")),
        "failure": entry.failure,
    })
}

fn show(spool: &Spool, entry: &Entry, content: Option<Content>, with_body: bool) -> Value {
    let mut shown = describe(spool, entry);
    let Some(Content { head, body }) = content else { return shown };
    match &head.line {
        Line::Reply { status } => shown["status"] = (*status).into(),
        Line::Request { target, .. } => {
            let pairs = target.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
            // A query parameter without a value may itself be a token.
            shown["query"] = pairs
                .map(|pair| pair.split_once('=').map_or(HIDDEN.into(), |(name, _)| format!("{name}={HIDDEN}")))
                .collect();
        }
    }
    let value = |name: &str, value: &[u8]| {
        if HARMLESS.contains(&name) && !value.contains(&b'@') {
            String::from_utf8_lossy(value).into_owned()
        } else {
            HIDDEN.into()
        }
    };
    shown["headers"] = head
        .headers()
        .iter()
        .map(|(name, text)| format!("{name}: {}", value(name.as_str(), text.as_bytes())))
        .collect();
    shown["body_bytes"] = body.len().into();
    if with_body {
        shown["body"] = String::from_utf8_lossy(&body).into();
    }
    shown
}
