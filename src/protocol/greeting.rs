//! Recognises a connection's protocol from the first bytes of either side. Pure.

use http::Uri;

use crate::net::Endpoint;
use crate::net::tls::Hello;

/// The most that is read ahead to recognise a protocol.
pub const MAX_GREETING: usize = 64 << 10;
/// Bytes that end within one of these words may yet become a request.
const METHODS: [&str; 10] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "PRI"];

#[derive(Clone, Debug, PartialEq)]
pub enum Greeting {
    /// With the name in its `Host`.
    Http1(Option<String>),
    Http2,
    Tls(Hello),
    Postgres,
    Mysql,
    Redis,
    Other,
    /// Nothing was said that tells anything about the protocol.
    None,
}

pub struct RequestLine<'a> {
    pub method: &'a [u8],
    pub target: &'a [u8],
    pub is_http2: bool,
}

impl Greeting {
    /// `None` if more bytes are needed.
    pub fn of_caller(bytes: &[u8]) -> Option<Greeting> {
        Some(match bytes {
            [] | [0x16] => return None,
            [0x16, 3, ..] if bytes.len() < MAX_GREETING => Greeting::Tls(Hello::read(bytes)?),
            // A length, and then version 3 or the code of a request for TLS, GSS or cancelling.
            [0, 0, _, _, 0, 3, 0, _, ..] | [0, 0, 0, _, 4, 0xd2, 0x16, 0x2e..=0x30, ..] => Greeting::Postgres,
            [b'*', b'1'..=b'9', rest @ ..] if rest.windows(3).take(8).any(|three| three == b"\r\n$") => Greeting::Redis,
            _ => match request_line(bytes)? {
                Some(line) if line.is_http2 => Greeting::Http2,
                Some(line) => Greeting::Http1(line.target.starts_with(b"/").then(|| host_in(bytes)).flatten()),
                None => Greeting::Other,
            },
        })
    }

    /// `None` if only the caller can tell.
    pub fn of_upstream(bytes: &[u8]) -> Option<Greeting> {
        Some(match bytes {
            // An HTTP/2 server may send its SETTINGS before it has heard from the caller.
            [] | [0, 0, _, 4, 0, 0, 0, 0, 0, ..] => return None,
            [_, 0, 0, 0, 10, b'0'..=b'9', ..] => Greeting::Mysql,
            // It has tired of a caller who said nothing.
            _ if bytes.starts_with(b"HTTP/1.") => Greeting::None,
            _ => Greeting::Other,
        })
    }

    /// The protocol's name. `is_in_tls` says that tarpit has opened TLS around it.
    pub fn label(&self, is_in_tls: bool) -> Option<&'static str> {
        Some(match self {
            Greeting::Http1(_) | Greeting::Http2 if is_in_tls => "https",
            Greeting::Http1(_) => "http",
            Greeting::Http2 => "h2c",
            Greeting::Postgres => "postgres",
            Greeting::Mysql => "mysql",
            Greeting::Redis => "redis",
            Greeting::Other if !is_in_tls => "tcp",
            Greeting::Tls(_) | Greeting::Other => "tls",
            Greeting::None => return None,
        })
    }
}

/// The outer `None` means that more bytes are needed, and the inner that this is not HTTP.
pub fn request_line(bytes: &[u8]) -> Option<Option<RequestLine<'_>>> {
    let end = memchr::memchr(b'\n', bytes);
    let line = &bytes[..end.unwrap_or(bytes.len())];
    let mut words = line.strip_suffix(b"\r").unwrap_or(line).splitn(3, |byte| *byte == b' ');
    let (method, target, version) = (words.next()?, words.next(), words.next());
    let is_method = !method.is_empty() && method.iter().all(|byte| byte.is_ascii_uppercase() || b"-_".contains(byte));
    let is_usual = METHODS.iter().any(|usual| usual.as_bytes().starts_with(method));
    let is_http2 = version == Some(b"HTTP/2.0") && method == b"PRI";
    let may_become_one = match (target, version) {
        (None, _) => is_usual,
        (Some(target), None) => {
            is_method && (is_usual || target.starts_with(b"/")) && !target.iter().any(u8::is_ascii_control)
        }
        (_, Some(version)) => {
            is_method && [b"HTTP/1.1", b"HTTP/1.0", b"HTTP/2.0"].iter().any(|whole| whole.starts_with(version))
        }
    };
    let is_whole = is_method && (is_http2 || matches!(version, Some(b"HTTP/1.1" | b"HTTP/1.0")));
    match end {
        None if may_become_one && bytes.len() < MAX_GREETING => None,
        None => Some(target.filter(|_| may_become_one).map(|target| RequestLine { method, target, is_http2 })),
        Some(_) => Some(target.filter(|_| is_whole).map(|target| RequestLine { method, target, is_http2 })),
    }
}

impl RequestLine<'_> {
    /// The host that a request to a proxy is for.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let after_scheme = memchr::memmem::find(self.target, b"://").map_or(0, |at| at + 3);
        let length = self.target[after_scheme..].iter().take_while(|byte| !b"/?".contains(byte)).count();
        endpoint_of(&Uri::try_from(&self.target[..after_scheme + length]).ok()?)
    }
}

/// The host and port of an `http://` URL, or of the target of a CONNECT.
pub fn endpoint_of(target: &Uri) -> Option<Endpoint> {
    let port = match target.scheme_str() {
        Some("http") => target.port_u16().unwrap_or(80),
        Some(_) => return None,
        None => target.port_u16()?,
    };
    Endpoint::parse(&format!("{}:{port}", target.host()?.trim_end_matches('.')), None).ok()
}

fn host_in(request: &[u8]) -> Option<String> {
    let mut lines =
        request.split_inclusive(|byte| *byte == b'\n').take_while(|line| line.len() > 2 && line.ends_with(b"\n"));
    let host =
        lines.find_map(|line| line.split_at_checked(5).filter(|(name, _)| name.eq_ignore_ascii_case(b"host:")))?.1;
    let host = Endpoint::parse(str::from_utf8(host).ok()?, Some(80)).ok()?.host;
    (host.len() <= 253 && host.parse::<std::net::IpAddr>().is_err()).then(|| host.trim_end_matches('.').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http_needs_a_whole_request_line_however_it_is_cut() {
        let request = b"POST /a?b=c HTTP/1.1\r\nAccept: */*\r\nHOST: Shop.Example:81\r\n\r\n";
        (0..22).for_each(|length| assert_eq!(Greeting::of_caller(&request[..length]), None, "{length}"));
        assert_eq!(Greeting::of_caller(&request[..45]), Some(Greeting::Http1(None)));
        assert_eq!(Greeting::of_caller(request), Some(Greeting::Http1(Some("shop.example".into()))));
        assert_eq!(Greeting::of_caller(b"PRI * HTTP/2.0\r\n\r\nSM"), Some(Greeting::Http2));
        assert_eq!(Greeting::of_caller(b"PROPFIND / HTTP/1.0\n\n"), Some(Greeting::Http1(None)));
    }

    #[test]
    fn other_protocols_are_told_at_once() {
        for other in [&b"GET key\r\n"[..], b"PING", b"hello", b"OPTIONS * RTSP/1.0\r\n", b"GET a b", b"\n", b" "] {
            assert_eq!(Greeting::of_caller(other), Some(Greeting::Other), "{}", other.escape_ascii());
        }
        assert_eq!(Greeting::of_caller(b"*2\r\n$3\r\nGET\r\n"), Some(Greeting::Redis));
        assert_eq!(Greeting::of_caller(b"\0\0\0\x08\x04\xd2\x16\x2f"), Some(Greeting::Postgres));
        assert_eq!(Greeting::of_upstream(b"\x4a\0\0\0\x0a8.0.36\0"), Some(Greeting::Mysql));
        assert_eq!(Greeting::of_upstream(b"220 mail ready\r\n"), Some(Greeting::Other));
        assert_eq!(Greeting::of_upstream(b"\0\0\x06\x04\0\0\0\0\0\0\x05\0\0\x40\0"), None);
    }
}
