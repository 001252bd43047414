//! What has to change in a head between HTTP/1 and HTTP/2 (RFC 9113, section 8), and the `Host` sent upstream.

use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version};

use crate::fault::{Abort, Blame};
use crate::spec::{Ending, LocalReply, Scheme, UpstreamConfig};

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
        if head.headers.contains_key(TE) {
            head.headers.insert(CONNECTION, HeaderValue::from_static("te"));
        }
        if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
            head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        } else if matches!(head.method, Method::POST | Method::PUT | Method::PATCH) {
            // Some HTTP/1 servers answer 411 without one.
            head.headers.entry(CONTENT_LENGTH).or_insert(0.into());
        }
    }
    if let Some(host) = host.and_then(|host| HeaderValue::from_str(host.as_str()).ok()) {
        head.headers.insert(HOST, host);
    }
}

/// Fails for a request that HTTP/2 cannot carry as it was meant.
pub fn request_for_http2(head: &mut Parts, upstream: &UpstreamConfig) -> Result<(), Abort> {
    let mut uri = http::uri::Parts::default();
    uri.scheme =
        Some(if upstream.scheme == Scheme::Https { http::uri::Scheme::HTTPS } else { http::uri::Scheme::HTTP });
    if head.version == Version::HTTP_2 && upstream.host.is_none() && head.uri.scheme() == uri.scheme.as_ref() {
        return Ok(());
    }
    if head.method == Method::CONNECT {
        return Err(refusal(StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported over HTTP/2"));
    }
    let is_host = |host: &HeaderValue| Authority::try_from(host.as_bytes()).is_ok() && !host.as_bytes().contains(&b'@');
    match head.headers.get_all(HOST).iter().collect::<Vec<_>>()[..] {
        [] if head.version != Version::HTTP_11 => {}
        [host] if host.is_empty() || is_host(host) => {}
        _ => return Err(refusal(StatusCode::BAD_REQUEST, "the request needs exactly one valid Host")),
    }
    uri.authority = upstream.host.clone().or_else(|| authority(head, upstream));
    uri.path_and_query = Some(path(head));
    head.uri = Uri::from_parts(uri).unwrap_or_default();
    if std::mem::replace(&mut head.version, Version::HTTP_2) == Version::HTTP_2 && !head.headers.contains_key(HOST) {
        return Ok(());
    }
    head.headers.remove(HOST);
    let wants_trailers = lists(&head.headers, TE, "trailers");
    strip_connection_headers(&mut head.headers);
    if wants_trailers {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    Ok(())
}

/// Drops an offer to go on with HTTP in another form, such as `Upgrade: h2c`. If the upstream accepted it, the rest of
/// the connection would be a tunnel, whose requests no rule could see. An offer is optional, so the caller carries on.
pub fn decline_http_upgrades(head: &mut Parts) {
    if !head.headers.contains_key(UPGRADE) {
        return;
    }
    // With OPTIONS, TLS is a demand and not an offer (RFC 2817).
    let still_http = &["h2c", "h2", "http", "tls"][..if head.method == Method::OPTIONS { 3 } else { 4 }];
    if remove_tokens(&mut head.headers, UPGRADE, still_http) {
        remove_in_order(&mut head.headers, "http2-settings");
        let unused = &["http2-settings", "upgrade"][..if head.headers.contains_key(UPGRADE) { 1 } else { 2 }];
        remove_tokens(&mut head.headers, CONNECTION, unused);
    }
}

/// Removes items from a comma-separated header, whatever their `/version`. Returns whether there were any.
fn remove_tokens(headers: &mut HeaderMap, name: HeaderName, unwanted: &[&str]) -> bool {
    let is_unwanted = |token: &&str| {
        unwanted.iter().any(|word| word.eq_ignore_ascii_case(token.split('/').next().unwrap_or_default()))
    };
    let (removed, kept): (Vec<_>, Vec<_>) = tokens(headers, name.clone()).partition(is_unwanted);
    if removed.is_empty() {
        return false;
    }
    match HeaderValue::try_from(kept.join(", ")) {
        Ok(kept) if !kept.is_empty() => drop(headers.insert(name, kept)),
        _ => remove_in_order(headers, name.as_str()),
    }
    true
}

/// [`HeaderMap::remove`] would move the last header into the gap.
fn remove_in_order(headers: &mut HeaderMap, unwanted: &str) {
    let kept = headers.iter().filter(|(name, _)| *name != unwanted);
    *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
}

/// Whether an answer's body is as the upstream meant it once its chunks are undone, so that HTTP/2 can carry it.
pub fn has_no_real_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING)
        .all(|coding| ["chunked", "identity"].iter().any(|plain| plain.eq_ignore_ascii_case(coding)))
}

/// For a request that tarpit cannot pass on.
pub fn refusal(status: StatusCode, why: &str) -> Abort {
    Abort { ending: Ending::Respond(LocalReply::plain(status, None, why)), blame: Blame::Caller }
}

/// Whether a body has no transfer coding, or just one field that says `chunked`.
pub fn is_plainly_framed(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    codings.next().is_none_or(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked") && codings.next().is_none())
}

/// A length may be repeated or be a list, if all agree, but must not be passed on so (RFC 9110, section 8.6).
pub fn collapse_length(headers: &mut HeaderMap) {
    let mut lengths = headers.get_all(CONTENT_LENGTH).iter();
    if lengths.next().is_some_and(|first| first.as_bytes().contains(&b',') || lengths.next().is_some()) {
        let length = tokens(headers, CONTENT_LENGTH).next().and_then(|length| HeaderValue::from_str(length).ok());
        let _ = length.map(|length| headers.insert(CONTENT_LENGTH, length));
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
    match head.uri.path_and_query() {
        Some(query) if query.as_str().starts_with('?') => {
            format!("/{}", query.as_str()).parse().unwrap_or_else(|_| query.clone())
        }
        path => path.cloned().unwrap_or_else(|| PathAndQuery::from_static("/")),
    }
}
