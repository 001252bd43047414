//! `/api/spool`: listing, showing, retrying and purging stored messages.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::proxy::{Refusal, SpoolInUse};
use crate::spool::{Action, Content, Entry, Group, Id, Line, Millis, State};
use crate::syntax::unknown;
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

pub type Parameters = BTreeMap<String, String>;

/// A boolean in a query. One that is absent is false.
pub fn flag(given: &Parameters, name: &str) -> Result<bool, Refusal> {
    let value = given.get(name).map_or(Ok(false), |text| units::boolean(text));
    value.map_err(|cause| Refusal::Invalid(format!("{name}: {cause}")))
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
    /// The parameters that it takes.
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

pub async fn perform(
    mut spools: Vec<SpoolInUse>,
    verb: Verb,
    id: Option<&str>,
    given: &Parameters,
) -> Result<Value, Refusal> {
    if let Some(proxy) = given.get("proxy") {
        if spools.iter().all(|spool| spool.proxy != *proxy) {
            return Err(Refusal::NotFound(unknown(
                "proxy with a spool",
                proxy,
                spools.iter().map(|spool| spool.proxy.as_str()),
            )));
        }
        spools.retain(|spool| spool.proxy == *proxy);
    }
    let state = given.get("state").map(|state| state.trim().to_ascii_lowercase());
    if let Some(state) = state.as_deref().filter(|state| !STATES.contains(state)) {
        return Err(Refusal::Invalid(unknown("state", state, STATES.into_iter())));
    }
    let (redirects, with_body) = (flag(given, "redirect")?, flag(given, "body")?);
    let action = |spool: &SpoolInUse| match (verb, spool.present.clone()) {
        (Verb::Purge, _) => Action::Purge,
        (_, Some(present)) if redirects => Action::Redirect(present),
        (_, present) => Action::Retry(present),
    };
    let done = |count: usize| json!({ if verb == Verb::Purge { "purged" } else { "retried" }: count });
    if let Some(id) = id {
        let id = id.parse().map_err(Refusal::NotFound)?;
        let (spool, entry, content) = find(&spools, id).await?;
        return match verb {
            Verb::Read => Ok(show(spool, &entry, content, with_body)),
            _ if spool.store.act_on(id, action(spool)).await.map_err(Refusal::Failed)? => Ok(done(1)),
            _ if entry.state == State::Delivered => {
                Err(Refusal::Conflict("that message has been delivered, and its request is no longer kept".into()))
            }
            _ => Err(Refusal::Conflict(format!(
                "that message is for {}: `redirect` sends it to the new address",
                entry.destination
            ))),
        };
    }
    match (verb, state.as_deref()) {
        (Verb::Count, _) => Ok(json!({ "spools": spools.iter().map(count).collect::<Vec<_>>() })),
        (Verb::Read, state) => list(&spools, state, given).await,
        (_, None) => Err(Refusal::Invalid(format!("name a message, or a state: one of {}", STATES.join(", ")))),
        (_, state) => {
            let (mut chosen, mut applied) = (0, 0);
            for (spool, groups) in spools.iter().map(|spool| (spool, groups(spool, state))) {
                chosen += groups.iter().map(|group| group.count).sum::<i64>();
                applied += spool.store.act_on_all(groups, action(spool)).await.map_err(Refusal::Failed)?;
            }
            match (verb, chosen, applied) {
                (Verb::Retry, 1.., 0) if matches!(state, Some("stranded" | "dead")) => Err(Refusal::Conflict(
                    "those messages are for another upstream or `reply_to`: `redirect` sends them to the new one"
                        .into(),
                )),
                _ => Ok(done(applied)),
            }
        }
    }
}

async fn find(spools: &[SpoolInUse], id: Id) -> Result<(&SpoolInUse, Entry, Option<Content>), Refusal> {
    for spool in spools {
        if let Some((entry, content)) = spool.store.get(id, |_| true).await.map_err(Refusal::Failed)? {
            return Ok((spool, entry, content));
        }
    }
    Err(Refusal::NotFound("no spool has that message: it may have expired".into()))
}

async fn list(spools: &[SpoolInUse], state: Option<&str>, given: &Parameters) -> Result<Value, Refusal> {
    let number = |name, default| {
        given.get(name).map_or(Ok(default), |text: &String| units::whole(text)).map_err(Refusal::Invalid)
    };
    let (after, limit) = (number("after", 0)?.min(i64::MAX as u64) as i64, number("limit", 100)?);
    if limit > MAX_LISTED {
        return Err(Refusal::Invalid(format!("`limit` is at most {MAX_LISTED}: go on with `after`")));
    }
    let (mut messages, mut total) = (Vec::new(), 0);
    for spool in spools {
        let groups = groups(spool, state);
        total += groups.iter().map(|group| group.count).sum::<i64>();
        let entries = spool.store.list(groups, after, limit as usize).await.map_err(Refusal::Failed)?;
        messages.extend(entries.iter().map(|entry| describe(spool, entry)));
    }
    Ok(json!({ "total": total, "messages": messages }))
}

fn groups(spool: &SpoolInUse, state: Option<&str>) -> Vec<Group> {
    let mut groups = spool.store.groups();
    groups.retain(|group| {
        state.is_none_or(|state| state == group.state.shown(&group.destination, spool.present.as_ref()))
    });
    groups
}

fn count(spool: &SpoolInUse) -> Value {
    let mut counts = json!(spool.levels());
    (counts["proxy"], counts["guard"]) = (spool.proxy.as_str().into(), spool.guard.as_str().into());
    counts
}

fn describe(spool: &SpoolInUse, entry: &Entry) -> Value {
    let time = |millis: Millis| Timestamp::from_millisecond(millis).ok().map(|time| format!("{time:.3}"));
    let state = entry.state.shown(&entry.destination, spool.present.as_ref());
    json!({
        "id": entry.id.to_string(),
        "number": entry.id.number,
        "proxy": spool.proxy,
        "guard": spool.guard,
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

fn show(spool: &SpoolInUse, entry: &Entry, content: Option<Content>, with_body: bool) -> Value {
    let mut shown = describe(spool, entry);
    let Some(Content { head, body }) = content else { return shown };
    match &head.line {
        Line::Reply { status } => shown["status"] = (*status).into(),
        Line::Request { target, .. } => {
            let pairs = target.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
            // A word by itself may be a token.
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
