//! Keeps a caller at the proxy when the upstream redirects it to a name that only tarpit had used.

use http::header::{CONTENT_LOCATION, HOST, LOCATION};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue};

use crate::spec::UpstreamConfig;

/// The scheme and authority by which the caller knows the proxy.
pub fn origin_of(request: &Parts, has_tls: bool) -> Option<String> {
    let host = request.uri.authority().map(Authority::as_str).or_else(|| request.headers.get(HOST)?.to_str().ok())?;
    Some(format!("{}://{host}", if has_tls { "https" } else { "http" }))
}

/// Puts `origin` in place of the upstream's own name.
pub fn rewrite(headers: &mut HeaderMap, upstream: &UpstreamConfig, origin: &str) {
    for name in [LOCATION, CONTENT_LOCATION] {
        let rest = headers.get(&name).and_then(|url| after_own_name(url, upstream));
        if let Some(Ok(url)) = rest.map(|rest| HeaderValue::from_bytes(&[origin.as_bytes(), rest].concat())) {
            headers.insert(name, url);
        }
    }
}

/// Whether the answer sends the caller straight to the upstream.
pub fn leads_round(headers: &HeaderMap, upstream: &UpstreamConfig) -> bool {
    headers.get(LOCATION).is_some_and(|url| after_own_name(url, upstream).is_some())
}

/// The path and query of a URL that names the upstream: by its address, or by the `Host` that it was sent.
fn after_own_name<'a>(url: &'a HeaderValue, upstream: &UpstreamConfig) -> Option<&'a [u8]> {
    let (scheme, rest) = url.as_bytes().split_at(memchr::memmem::find(url.as_bytes(), b"//")?);
    let usual_port = match &scheme.to_ascii_lowercase()[..] {
        b"https:" => 443,
        b"" if upstream.tls.is_some() => 443,
        b"http:" | b"" => 80,
        _ => return None,
    };
    let (authority, rest) = rest[2..].split_at(memchr::memchr3(b'/', b'?', b'#', &rest[2..]).unwrap_or(rest.len() - 2));
    let authority = Authority::try_from(authority).ok()?;
    let is = |host: &str| authority.host().trim_matches(['[', ']']).eq_ignore_ascii_case(host.trim_matches(['[', ']']));
    let has_own_port = authority.port_u16().unwrap_or(usual_port) == upstream.endpoint.port;
    let is_as_sent = |sent: &Authority| is(sent.host()) && (has_own_port || authority.port_u16() == sent.port_u16());
    ((is(&upstream.endpoint.host) && has_own_port) || upstream.host.as_ref().is_some_and(is_as_sent)).then_some(rest)
}
