//! One attempt to deliver a stored request.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{CONTENT_LENGTH, EXPECT, TRAILER, TRANSFER_ENCODING};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, StatusCode, Version};

use super::intake::{Unread, read_body};
use super::store::{Content, Head, Line};
use crate::fault::{Abort, Blame, Body};
use crate::guard::{ActiveGuard, CallResult};
use crate::net::buffer::Charge;

/// The way to the upstream, through the guards behind a spool and through the proxy's faults.
pub trait Transport {
    /// The name of the rule that has an outage in force.
    fn outage(&self) -> Option<Arc<str>>;

    /// Leaves out the headers that are about one connection, in both directions, and then adds `labels` to the request.
    fn send(
        &self,
        spool: &Arc<ActiveGuard>,
        client: IpAddr,
        request: (Box<Parts>, Body),
        labels: HeaderMap,
    ) -> impl Future<Output = CallResult>;
}

/// The upstream's final response, or why there was none. `labels` are added to the request.
pub async fn deliver(
    transport: &impl Transport,
    spool: &Arc<ActiveGuard>,
    stored: Content,
    mut labels: HeaderMap,
    max_body: u64,
) -> Result<Content, String> {
    let Line::Request { method, target, is_http2, client } = &stored.head.line else {
        return Err("it is not a request".into());
    };
    let version = if *is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    let request = Request::builder().method(method.as_str()).uri(target).version(version).body(());
    let mut head = Box::new(request.map_err(|error| error.to_string())?.into_parts().0);
    head.headers = stored.head.headers();
    let was_framed = head.headers.contains_key(CONTENT_LENGTH) || head.headers.contains_key(TRANSFER_ENCODING);
    strip_framing(&mut head.headers);
    if was_framed || !stored.body.is_empty() {
        labels.insert(CONTENT_LENGTH, stored.body.len().into());
    }
    if let Some(rule) = transport.outage() {
        return Err(format!("the rule `{rule}` has an outage in force"));
    }

    let response = transport.send(spool, *client, (head, Body::full(stored.body)), labels).await;
    let (mut head, mut body) = response.map_err(explain)?.into_parts();
    let status = head.status.as_u16();
    if head.status.is_server_error()
        || matches!(head.status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
    {
        body.discard_what_has_arrived();
        return Err(format!("the upstream answered {status}"));
    }
    let body = match read_body(&mut body, max_body, &mut Charge::default(), false).await {
        Ok(body) => body,
        Err(Unread::Aborted(abort)) => return Err(explain(abort)),
        // The upstream has done the work, so a retry would only repeat it.
        Err(_) => {
            (head.status, head.headers) = (StatusCode::BAD_GATEWAY, HeaderMap::new());
            head.headers.insert("x-tarpit-error", HeaderValue::from_static("reply_too_large"));
            format!("tarpit: the upstream answered {status}, with more than the spool's `max_body`\n").into()
        }
    };
    strip_framing(&mut head.headers);
    Ok(Content { head: Head::new(Line::Reply { status: head.status.as_u16() }, &head.headers), body })
}

/// Removes the headers about how the body was transferred, since it is now stored whole.
fn strip_framing(headers: &mut HeaderMap) {
    [CONTENT_LENGTH, EXPECT, TRAILER].into_iter().for_each(|name| drop(headers.remove(name)));
}

fn explain(abort: Abort) -> String {
    match abort.blame {
        Blame::Rule(rule) => format!("the rule `{rule}` ended it"),
        Blame::Timeout(guard) | Blame::Guard(guard) => format!("the guard `{guard}` ended it"),
        Blame::Upstream(cause) => cause.replace('_', " "),
        Blame::Caller => "the request was malformed".into(),
    }
}
