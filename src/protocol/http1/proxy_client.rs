//! Requests from a caller who takes tarpit for its `HTTP_PROXY`. They name their host in the request line.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::uri::Uri;

use crate::net::{Endpoint, Socket};
use crate::protocol::greeting::{endpoint_of, request_line};
use crate::relay::Original;
use crate::relay::downstream::Downstream;

/// Makes of a request to the gateway the one that the server would have got directly. Returns false for a pipelined
/// request to another host, which this connection cannot carry.
pub fn prepare(head: &mut Parts, downstream: &Downstream) -> bool {
    let Some(original) = &downstream.original else {
        if head.uri.authority().is_some() {
            warn_of_other_host(&head.uri, downstream);
        }
        return true;
    };
    if !original.is_proxy_client {
        return true;
    }
    if !is_for(original, endpoint_of(&head.uri)) {
        return false;
    }
    if let Some(Ok(host)) = head.uri.authority().and_then(|host| host.as_str().rsplit('@').next()).map(str::parse) {
        head.headers.entry(HOST).or_insert(host);
    }
    let path = format!("{}{}", head.uri.path(), head.uri.query().map(|query| format!("?{query}")).unwrap_or_default());
    head.uri = path.parse().unwrap_or_default();
    let is_for_the_server = |name: &&http::HeaderName| *name != PROXY_AUTHORIZATION && *name != "proxy-connection";
    let kept = head.headers.iter().filter(|(name, _)| is_for_the_server(name));
    head.headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    true
}

/// Resolves once the next request line is there, with whether the gateway has to choose anew.
pub fn poll_moved_on(cx: &mut Context<'_>, socket: &Socket, original: &Original) -> Poll<bool> {
    let is_elsewhere = |bytes: &[u8]| {
        let line = request_line(bytes)?;
        Some(line.is_none_or(|line| line.method == b"CONNECT" || !is_for(original, line.endpoint())))
    };
    original.has_moved_on.set(ready!(socket.poll_peek(cx, is_elsewhere)) == Some(true));
    Poll::Ready(original.has_moved_on.get())
}

fn is_for(original: &Original, endpoint: Option<Endpoint>) -> bool {
    endpoint.as_ref() == Some(&original.upstream.borrow().config.endpoint)
}

fn warn_of_other_host(target: &Uri, downstream: &Downstream) {
    let (destination, upstream) = (&downstream.destination, downstream.upstream());
    let is_other =
        |asked: &Endpoint| *asked != upstream.config.endpoint && asked.port != downstream.frontend.address.port();
    if let Some(asked) = endpoint_of(target).filter(is_other)
        && !destination.has_warned_of_proxy_client.swap(true, Relaxed)
    {
        let advice = "to reach the host that each request names, use `tarpit run --gateway PORT` as the HTTP_PROXY";
        destination.warn(
            "proxy_client",
            format_args!(
                "a caller asked for {asked} as if of an HTTP_PROXY, but this proxy sends everything to {}: {advice}",
                upstream.config
            ),
        );
    }
}
