//! The caller's side of a spool: handing a request in, and fetching its reply.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, LOCATION, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use serde_json::json;

use super::Spool;
use crate::fault::{Body, Break, Item, Reply, Source};
use crate::guard::{Answered, Next, Posted, Waiter};
use crate::net::buffer::{self, Charge};
use crate::spool::{Content, Head, Id, Line, State};
use crate::units::Size;

/// On the proxy's own listener, followed by a message's id.
const PATH: &str = "/_tarpit/spool/";
pub const MESSAGE_ID: HeaderName = HeaderName::from_static("x-tarpit-message-id");
const STATE: HeaderName = HeaderName::from_static("x-tarpit-message-state");

pub enum Unread {
    TooLarge,
    /// Within `--max-buffer`.
    NoRoom,
    Broken(Break),
}

/// The whole of a body, which counts against `--max-buffer` for as long as `charge` lives. Trailers are left out.
/// One that `may_be_refused` is, once that is used up.
pub async fn read_body(
    body: &mut Body,
    limit: u64,
    charge: &mut Charge,
    may_be_refused: bool,
) -> Result<Bytes, Unread> {
    let mut bytes = BytesMut::new();
    loop {
        match poll_fn(|cx| body.poll_item(cx)).await {
            Item::Data(data) if (bytes.len() + data.len()) as u64 > limit => return Err(Unread::TooLarge),
            // Alone, it may exceed the bound, or a small one would refuse the same message for ever.
            _ if may_be_refused && !buffer::has_room_beside(charge) => return Err(Unread::NoRoom),
            Item::Data(data) => bytes.extend_from_slice(&data),
            Item::Broken(broken) => return Err(Unread::Broken(broken)),
            _ => return Ok(bytes.freeze()),
        }
        charge.set(bytes.capacity());
    }
}

/// The first spool among `guards`, if this asks for a reply.
pub fn spool_asked<'a>(guards: &'a [Arc<Posted>], head: &Parts) -> Option<&'a Arc<Posted>> {
    head.uri.path().starts_with(PATH).then(|| guards.iter().find(|posted| posted.guard.spool().is_some()))?
}

/// Answers such a request, past every guard and fault. `first` speaks for all, if none has the message.
pub async fn fetch_reply(guards: &[Arc<Posted>], first: &Posted, head: &Parts) -> Break {
    for (posted, spool) in guards.iter().filter_map(|posted| Some((posted, posted.guard.spool()?))) {
        if let Some(reply) = spool.fetch(head).await {
            return posted.answer(reply);
        }
    }
    first.answer(Reply::plain(StatusCode::NOT_FOUND, None, "there is no such message, or it has expired"))
}

impl Spool {
    pub(in crate::guard) async fn call(
        &self,
        posted: &Posted,
        next: impl Next,
        head: Box<Parts>,
        mut body: Body,
    ) -> Answered {
        let too_large = || {
            let why = format!("the body is over the spool's `max_body` of {}", Size(self.max_body));
            posted.refuse_with(Reply::plain(StatusCode::PAYLOAD_TOO_LARGE, None, &why))
        };
        let unavailable = |why: &str| posted.refuse_with(Reply::plain(StatusCode::SERVICE_UNAVAILABLE, None, why));
        let declared = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        if declared.is_some_and(|length| length > self.max_body) {
            return Err(too_large());
        }
        if head.headers.contains_key(EXPECT) && !body.is_end() {
            next.waiter().ask_for_body();
        }
        let ((client, upstream), mut charge) = (next.waiter().ends(), Charge::default());
        let body = read_body(&mut body, self.max_body, &mut charge, true).await.map_err(|unread| match unread {
            Unread::TooLarge => too_large(),
            Unread::NoRoom => unavailable("the spool has no memory left for the body: see --max-buffer"),
            Unread::Broken(broken) => broken,
        })?;
        charge.set(
            body.len() + head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>(),
        );
        // A parameter of the path may be a session's key.
        let request = format!("{} {}", head.method, head.uri.path().split(';').next().unwrap_or_default());
        let (method, target, is_http2) =
            (head.method.to_string(), head.uri.to_string(), head.version == Version::HTTP_2);
        let content =
            Content { head: Head::new(Line::Request { method, target, is_http2, client }, &head.headers), body };
        let store = self.store.get().filter(|_| next.waiter().has_spool_in(&self.dir));
        let (store, _queued) =
            (store.ok_or_else(|| unavailable("the spool has been removed"))?, next.waiter().queued());
        match store.add(upstream, request, (content, charge), self.max_size).await {
            Ok(Some(id)) => {
                posted.meter.count("stored");
                Err(posted.answer(notice(StatusCode::ACCEPTED, id, State::Waiting, 0)))
            }
            Ok(None) => Err(unavailable("the spool is full")),
            Err(cause) => Err(unavailable(&format!("the spool cannot be written: {cause}"))),
        }
    }

    /// The answer to a request for [`PATH`]. `None` if this spool has no such message.
    async fn fetch(&self, head: &Parts) -> Option<Arc<Reply>> {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            let headers = HeaderMap::from_iter([(ALLOW, HeaderValue::from_static("GET, HEAD"))]);
            return Some(Arc::new(Reply { status: Some(StatusCode::METHOD_NOT_ALLOWED), headers, ..Reply::default() }));
        }
        let id = head.uri.path().strip_prefix(PATH)?.parse().ok()?;
        let (entry, content) = match self.store.get()?.get(id, State::has_reply).await {
            Ok(found) => found?,
            Err(cause) => {
                return Some(Reply::plain(
                    StatusCode::SERVICE_UNAVAILABLE,
                    None,
                    &format!("the spool cannot be read: {cause}"),
                ));
            }
        };
        Some(match (entry.state, content) {
            (State::Waiting, _) => notice(StatusCode::ACCEPTED, id, State::Waiting, entry.tries),
            (State::Delivered, _) if entry.due <= self.expired_by_now() => return None,
            (_, Some(Content { head: head @ Head { line: Line::Reply { status }, .. }, body })) => {
                let mut headers = head.headers();
                label(&mut headers, id, State::Delivered);
                Arc::new(Reply { status: StatusCode::from_u16(status).ok(), grpc_status: None, headers, body })
            }
            _ => notice(StatusCode::BAD_GATEWAY, id, State::Dead, entry.tries),
        })
    }
}

/// About a message that has no reply.
fn notice(status: StatusCode, id: Id, state: State, tries: u32) -> Arc<Reply> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    label(&mut headers, id, state);
    if state == State::Waiting {
        headers.extend(format!("{PATH}{id}").try_into().map(|path| (LOCATION, path)));
        headers.insert(RETRY_AFTER, 1.into());
    }
    let body = format!("{}\n", json!({ "id": id.to_string(), "state": state.name(), "tries": tries })).into();
    Arc::new(Reply { status: Some(status), grpc_status: None, headers, body })
}

fn label(headers: &mut HeaderMap, id: Id, state: State) {
    for (name, value) in [(MESSAGE_ID, id.to_string().as_str()), (STATE, state.name()), (CACHE_CONTROL, "no-store")] {
        let _ = value.try_into().map(|value| headers.insert(name, value));
    }
}
