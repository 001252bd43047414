//! The answers that tarpit makes itself, for a rule, a guard or an error.

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, VARY,
};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, DATE};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use jiff::fmt::rfc2822::DateTimePrinter;

use crate::fault::{Blame, Body};
use crate::grpc;
use crate::spec::LocalReply;

pub fn response(reply: &LocalReply, blame: &Blame, is_grpc: bool) -> Response<Body> {
    let mut headers = headers(reply, blame, is_grpc);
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

/// Lets the page at `origin` read an answer of tarpit's own, unless the rule has set that itself. No preflight is
/// approved by this, since no method or header is allowed.
pub fn let_page_read(headers: &mut HeaderMap, origin: HeaderValue) {
    if !headers.contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) {
        let names = headers.keys().map(HeaderName::as_str).collect::<Vec<_>>().join(", ");
        headers.extend(HeaderValue::try_from(names).map(|names| (ACCESS_CONTROL_EXPOSE_HEADERS, names)));
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        headers.append(VARY, HeaderValue::from_static("origin"));
    }
}

/// An answer that tarpit made says so.
pub fn headers(reply: &LocalReply, blame: &Blame, is_grpc: bool) -> HeaderMap {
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
        set(grpc::STATUS, &status.to_string());
        set(HeaderName::from_static("grpc-message"), &message);
    }
    headers
}

static GRPC_ESCAPES: percent_encoding::AsciiSet = percent_encoding::CONTROLS.add(b'%');
