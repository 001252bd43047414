//! What has to change in a head between HTTP/1 and HTTP/2 (RFC 9113, section 8), and the `Host` sent upstream.

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version};

use crate::config::{Scheme, UpstreamConfig};

pub fn request_for_http1(head: &mut Parts, has_body: bool, upstream: &UpstreamConfig) {
    let mut host = upstream.host.clone();
    if head.version == Version::HTTP_2 {
        head.version = Version::HTTP_11;
        host = host.or_else(|| authority(head, upstream));
        if head.method != Method::CONNECT {
            head.uri = path(head).into();
        }
        let cookies: Vec<&[u8]> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
            head.headers.insert(COOKIE, joined);
        }
        if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
    }
    if let Some(host) = host.and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
        head.headers.insert(HOST, host);
    }
}

pub fn request_for_http2(head: &mut Parts, upstream: &UpstreamConfig) {
    let mut uri = http::uri::Parts::default();
    uri.scheme =
        Some(if upstream.scheme == Scheme::Https { http::uri::Scheme::HTTPS } else { http::uri::Scheme::HTTP });
    if head.version == Version::HTTP_2 && upstream.host.is_none() && head.uri.scheme() == uri.scheme.as_ref() {
        return;
    }
    uri.authority = upstream.host.clone().or_else(|| authority(head, upstream));
    uri.path_and_query = Some(path(head));
    head.uri = Uri::from_parts(uri).unwrap_or_default();
    head.version = Version::HTTP_2;
    head.headers.remove(HOST);
    let wants_trailers = lists(&head.headers, TE, "trailers");
    strip_connection_headers(&mut head.headers);
    if wants_trailers {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

/// Removes what describes an HTTP/1 connection and is forbidden in HTTP/2.
pub fn strip_connection_headers(headers: &mut HeaderMap) {
    let is_named = |name: &&HeaderName| {
        [CONNECTION, TRANSFER_ENCODING, UPGRADE, TE].contains(name)
            || matches!(name.as_str(), "keep-alive" | "proxy-connection")
    };
    let mut names: Vec<HeaderName> = headers.keys().filter(is_named).cloned().collect();
    let listed = tokens(headers, CONNECTION).filter(|token| !token.eq_ignore_ascii_case("keep-alive"));
    names.extend(listed.filter_map(|token| token.parse::<HeaderName>().ok()));
    names.into_iter().for_each(|name| drop(headers.remove(name)));
}

/// The items of a comma-separated header.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

pub fn lists(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token))
}

fn authority(head: &Parts, upstream: &UpstreamConfig) -> Option<Authority> {
    let from_header = || Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok();
    head.uri.authority().cloned().or_else(from_header).or_else(|| upstream.authority())
}

fn path(head: &Parts) -> PathAndQuery {
    head.uri.path_and_query().cloned().unwrap_or_else(|| PathAndQuery::from_static("/"))
}
