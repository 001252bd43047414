//! One request from its head to the end of its answer, as the caller experiences and the metrics count it.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use http::header::{CONTENT_LENGTH, CONTENT_TYPE, DATE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use jiff::fmt::rfc2822::DateTimePrinter;

use super::attempt::Attempts;
use super::upstreams::Upstreams;
use super::{Interim, translate};
use crate::fault::{Blame, Body, Break, Ending, Item, Lane, Reply, Source};
use crate::metrics::{Code, Outcome};
use crate::net::Instant;
use crate::proxy::exchange::{Open, outcome_of};
use crate::rule::Traffic;

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The body for the caller. The exchange is in flight until this is dropped.
pub struct Answer {
    body: Body,
    open: Open,
    /// How it counts if it is delivered whole.
    outcome: Outcome,
}

/// An error means that the caller gets no answer, and says what it gets instead.
pub async fn answer(
    upstreams: &Rc<Upstreams>,
    head: Box<Parts>,
    body: Body,
    interim: Interim<'_>,
) -> Result<Response<Answer>, Break> {
    let caller = &upstreams.caller;
    let open =
        Open::new(caller, &caller.proxy.setup.load(), &Traffic::request(caller.peer.ip(), &head), Instant::now());
    let is_head = head.method == Method::HEAD;
    let result = match translate::is_plainly_framed(&head.headers) {
        // An upstream might read any other coding differently, and see another request in the body.
        false => Err(translate::refusal(
            StatusCode::NOT_IMPLEMENTED,
            "the only transfer coding that is passed on is `chunked`",
        )),
        true => Attempts { upstreams, exchange: &open, interim, client: caller.peer.ip() }.guarded(head, body).await,
    };
    let (mut response, outcome) = match result {
        Ok(response) => (response, Outcome::Forwarded),
        Err(Break { ending: Ending::Respond(reply), blame }) => {
            (own_answer(&reply, &blame, open.is_grpc), outcome_of(&blame))
        }
        Err(broken) => {
            open.settle(outcome_of(&broken.blame));
            return Err(broken);
        }
    };
    if is_head && outcome != Outcome::Forwarded {
        *response.body_mut() = Body::default();
    }
    if is_head || matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        open.settle(outcome);
    }
    open.code.set(match open.is_grpc {
        true => grpc_code(response.headers()).unwrap_or_else(|| grpc_code_for(response.status())),
        false => Code::Http(response.status().as_u16()),
    });
    Ok(response.map(|body| Answer { body, open, outcome }))
}

impl Answer {
    /// The lanes of an upgrade's handshake, which go on to serve its tunnel.
    pub fn take_lanes(&mut self) -> [Lane; 2] {
        self.body = Body::default();
        let mut lanes = self.open.lanes.take();
        lanes.iter_mut().for_each(Lane::free_workers);
        lanes
    }

    /// Whether tarpit made it, and not the upstream.
    pub fn is_own(&self) -> bool {
        self.outcome != Outcome::Forwarded
    }
}

impl Source for Answer {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let item = ready!(self.body.poll_item(cx));
        if matches!(item, Item::Broken(Break { blame: Blame::Timeout(_), .. })) {
            self.open.note_timeout();
        }
        let item = match item {
            // The status of a gRPC call comes last, so it can still be given.
            Item::Broken(Break { ending: Ending::Respond(reply), blame })
                if self.open.is_grpc && reply.grpc_status.is_some() =>
            {
                self.outcome = outcome_of(&blame);
                Item::Trailers(Box::new(own_headers(&reply, &blame, true)))
            }
            item => item,
        };
        match &item {
            Item::Head | Item::Data(_) => self.open.note_answered(item.size()),
            Item::Broken(broken) => self.open.settle(outcome_of(&broken.blame)),
            Item::End => self.open.settle(self.outcome),
            Item::Trailers(trailers) => {
                self.open.code.update(|code| grpc_code(trailers).filter(|_| self.open.is_grpc).unwrap_or(code));
                self.open.settle(self.outcome);
            }
        }
        Poll::Ready(item)
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.body.poll_held(cx);
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        // Leaving is how a caller ends a stream that has no end of its own.
        let left_a_stream = self.open.is_streaming && self.open.caller.fate.get() == Outcome::Abandoned;
        if self.body.is_end() || self.body.is_spent() || left_a_stream {
            self.open.settle(self.outcome);
        }
    }
}

fn own_answer(reply: &Reply, blame: &Blame, is_grpc: bool) -> Response<Body> {
    let mut headers = own_headers(reply, blame, is_grpc);
    let (status, body) = match reply.status {
        Some(status) if !is_grpc || reply.grpc_status.is_none() => {
            if !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
                headers.insert(CONTENT_LENGTH, reply.body.len().into());
            }
            if !reply.body.is_empty() {
                headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
            }
            (status, Body::full(reply.body.clone()))
        }
        _ => {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            (StatusCode::OK, Body::default())
        }
    };
    let now = DateTimePrinter::new().timestamp_to_rfc9110_string(&jiff::Timestamp::now());
    let _ = now.ok().and_then(|now| now.try_into().ok()).map(|now| headers.entry(DATE).or_insert(now));
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

/// An answer that tarpit made says so.
fn own_headers(reply: &Reply, blame: &Blame, is_grpc: bool) -> HeaderMap {
    let mut headers = reply.headers.clone();
    let (name, author) = match blame {
        Blame::Rule(rule) => ("x-tarpit-fault", &**rule),
        Blame::Timeout(guard) | Blame::Guard(guard) => ("x-tarpit-guard", &**guard),
        Blame::Upstream(cause) => ("x-tarpit-error", *cause),
        Blame::Caller => ("x-tarpit-error", "malformed_request"),
    };
    let mut set = |name, text: &str| HeaderValue::from_str(text).map(|value| headers.insert(name, value)).ok();
    set(HeaderName::from_static(name), author);
    if let Some(status) = reply.grpc_status.filter(|_| is_grpc) {
        let message =
            if reply.body.is_empty() { format!("injected by tarpit: {author}").into() } else { reply.body.clone() };
        let message = percent_encoding::percent_encode(message.trim_ascii(), &GRPC_ESCAPES).to_string();
        set(GRPC_STATUS, &status.to_string());
        set(HeaderName::from_static("grpc-message"), &message);
    }
    headers
}

static GRPC_ESCAPES: percent_encoding::AsciiSet = percent_encoding::CONTROLS.add(b'%');

fn grpc_code(headers: &HeaderMap) -> Option<Code> {
    // A number without a name counts as UNKNOWN, so that traffic cannot invent series.
    let number = headers.get(GRPC_STATUS)?.to_str().ok()?.parse::<u8>().ok();
    Some(Code::Grpc(number.filter(|number| *number <= 16).unwrap_or(2)))
}

/// What a gRPC client makes of an HTTP status, by gRPC's own table.
fn grpc_code_for(status: StatusCode) -> Code {
    match status.as_u16() {
        200 => Code::None,
        400 => Code::Grpc(13),
        401 => Code::Grpc(16),
        403 => Code::Grpc(7),
        404 => Code::Grpc(12),
        429 | 502..=504 => Code::Grpc(14),
        _ => Code::Grpc(2),
    }
}
