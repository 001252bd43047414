//! The caller's side of a spool: handing a request in, and fetching its reply.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, LOCATION, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use serde_json::json;

use super::Spool;
use super::handle::expired_by_now;
use super::store::{Content, Head, Id, Line, State};
use crate::fault::{Abort, Body, Item, Source};
use crate::guard::ActiveGuard;
use crate::net::buffer;
use crate::net::buffer::Charge;
use crate::spec::{LocalReply, SpoolConfig};
use crate::units::Size;

/// The path at which the proxy's listener serves replies. A message's id follows it.
const PATH: &str = "/_tarpit/spool/";
pub const MESSAGE_ID: HeaderName = HeaderName::from_static("x-tarpit-message-id");
const STATE: HeaderName = HeaderName::from_static("x-tarpit-message-state");

pub enum Unread {
    TooLarge,
    /// `--max-buffer` is used up.
    NoRoom,
    Aborted(Abort),
}

/// Reads a whole body without its trailers. It counts against `--max-buffer` while `charge` lives. With
/// `may_be_refused`, the read fails once that buffer is used up.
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
            // A body that is alone in the buffer may exceed the limit, or a small limit would refuse it for ever.
            _ if may_be_refused && !buffer::has_room_beside(charge) => return Err(Unread::NoRoom),
            Item::Data(data) => bytes.extend_from_slice(&data),
            Item::Aborted(abort) => return Err(Unread::Aborted(abort)),
            _ => return Ok(bytes.freeze()),
        }
        charge.set(bytes.capacity());
    }
}

/// A request's path as a log may show it. A message's id is the key to its reply, so only its number stays.
pub fn path_to_show(head: &Parts) -> &str {
    let path = head.uri.path();
    path.split_once('-').filter(|_| asks_for_reply(head)).map_or(path, |(up_to_number, _)| up_to_number)
}

pub fn asks_for_reply(head: &Parts) -> bool {
    head.uri.path().starts_with(PATH)
}

/// Answers a request for a stored reply, bypassing guards and faults. `None` if the proxy has no spool.
pub async fn fetch_reply(spools: &[Spool], head: &Parts) -> Option<Abort> {
    for spool in spools {
        if let Some(reply) = spool.fetch(head).await {
            return Some(spool.guard.as_ref()?.answer(reply));
        }
    }
    let unknown = LocalReply::plain(StatusCode::NOT_FOUND, None, "there is no such message, or it has expired");
    Some(spools.first()?.guard.as_ref()?.answer(unknown))
}

/// A request that has been read whole for a spool guard.
pub struct Received<'a> {
    guard: &'a ActiveGuard,
    config: &'a SpoolConfig,
    /// The method and the path.
    request: String,
    content: (Content, Charge),
}

impl<'a> Received<'a> {
    /// `ask_for_body` tells a caller who has sent `Expect` to go on, as the upstream otherwise would.
    pub async fn read(
        (guard, config): (&'a ActiveGuard, &'a SpoolConfig),
        client: IpAddr,
        head: Box<Parts>,
        mut body: Body,
        ask_for_body: impl FnOnce(),
    ) -> Result<Received<'a>, Abort> {
        let too_large = || {
            let why = format!("the body is over the spool's `max_body` of {}", Size(config.max_body));
            guard.refuse_with(LocalReply::plain(StatusCode::PAYLOAD_TOO_LARGE, None, &why))
        };
        let declared = head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        if declared.is_some_and(|length| length > config.max_body) {
            return Err(too_large());
        }
        if head.headers.contains_key(EXPECT) && !body.is_end() {
            ask_for_body();
        }
        let mut charge = Charge::default();
        let body = read_body(&mut body, config.max_body, &mut charge, true).await.map_err(|unread| match unread {
            Unread::TooLarge => too_large(),
            Unread::NoRoom => unavailable(guard, "the spool has no memory left for the body: see --max-buffer"),
            Unread::Aborted(abort) => abort,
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
        Ok(Received { guard, config, request, content: (content, charge) })
    }

    /// Returns the caller's reply. `spools` are those that the proxy has now, whatever it had when the request began.
    pub async fn store(self, spools: &[Spool]) -> Abort {
        let Received { guard, config, request, content } = self;
        let spool = spools.iter().find(|spool| spool.settings().is_some_and(|(_, present)| present.dir == config.dir));
        let Some(Spool { store, present: Some(present), .. }) = spool else {
            return unavailable(guard, "the spool has been removed");
        };
        match store.add(present.upstream.clone(), request, content, config.max_size).await {
            Ok(Some(id)) => {
                guard.meter.count("stored");
                guard.answer(notice(StatusCode::ACCEPTED, id, State::Waiting, 0))
            }
            Ok(None) => unavailable(guard, "the spool is full"),
            Err(cause) => unavailable(guard, &format!("the spool cannot be written: {cause}")),
        }
    }
}

fn unavailable(guard: &ActiveGuard, why: &str) -> Abort {
    guard.refuse_with(LocalReply::plain(StatusCode::SERVICE_UNAVAILABLE, None, why))
}

impl Spool {
    /// The answer to a request for [`PATH`]. `None` if this spool has no such message.
    async fn fetch(&self, head: &Parts) -> Option<Arc<LocalReply>> {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            let headers = HeaderMap::from_iter([(ALLOW, HeaderValue::from_static("GET, HEAD"))]);
            return Some(Arc::new(LocalReply {
                status: Some(StatusCode::METHOD_NOT_ALLOWED),
                headers,
                ..LocalReply::default()
            }));
        }
        let id = head.uri.path().strip_prefix(PATH)?.parse().ok()?;
        let (entry, content) = match self.store.get(id, State::has_reply).await {
            Ok(found) => found?,
            Err(cause) => {
                return Some(LocalReply::plain(
                    StatusCode::SERVICE_UNAVAILABLE,
                    None,
                    &format!("the spool cannot be read: {cause}"),
                ));
            }
        };
        Some(match (entry.state, content) {
            (State::Waiting, _) => notice(StatusCode::ACCEPTED, id, State::Waiting, entry.tries),
            (State::Delivered, _) if entry.due <= expired_by_now(self.settings()?.1) => return None,
            (_, Some(Content { head: head @ Head { line: Line::Reply { status }, .. }, body })) => {
                let mut headers = head.headers();
                label(&mut headers, id, State::Delivered);
                Arc::new(LocalReply {
                    error: None,
                    status: StatusCode::from_u16(status).ok(),
                    grpc_status: None,
                    headers,
                    body,
                })
            }
            _ => notice(StatusCode::BAD_GATEWAY, id, State::Dead, entry.tries),
        })
    }
}

/// A JSON status for a message that has no reply.
fn notice(status: StatusCode, id: Id, state: State, tries: u32) -> Arc<LocalReply> {
    let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
    label(&mut headers, id, state);
    if state == State::Waiting {
        headers.extend(format!("{PATH}{id}").try_into().map(|path| (LOCATION, path)));
        headers.insert(RETRY_AFTER, 1.into());
    }
    let body = format!("{}\n", json!({ "id": id.to_string(), "state": state.name(), "tries": tries })).into();
    Arc::new(LocalReply { error: None, status: Some(status), grpc_status: None, headers, body })
}

fn label(headers: &mut HeaderMap, id: Id, state: State) {
    for (name, value) in [(MESSAGE_ID, id.to_string().as_str()), (STATE, state.name()), (CACHE_CONTROL, "no-store")] {
        let _ = value.try_into().map(|value| headers.insert(name, value));
    }
}

#[test]
fn a_log_shows_no_key_to_a_reply() {
    for (path, shown) in [("/_tarpit/spool/2-16684adb", "/_tarpit/spool/2"), ("/a-b", "/a-b")] {
        assert_eq!(path_to_show(&http::Request::get(path).body(()).unwrap().into_parts().0), shown);
    }
}
