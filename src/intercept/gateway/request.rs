//! What a caller asks of the gateway, in HTTP or in SOCKS5 (RFC 1928), and the answers. Pure.

use std::net::SocketAddr;

use crate::net::Endpoint;
use crate::protocol::greeting::{MAX_GREETING, request_line};

const SOCKS: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NOT_A_PROXY_REQUEST: &str =
    "this is a gateway: name it as a client's HTTP or SOCKS5 proxy, and ask for an `http://` URL or for CONNECT";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    /// An HTTP request that names its host. It is passed on.
    Plain,
    Connect,
    Socks,
    /// By netfilter. The caller does not know of the gateway.
    Redirected,
}

/// One step of a handshake.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Send this, and read the SOCKS request next.
    Continue(Vec<u8>),
    Go(Manner, Endpoint),
    /// Send this, and close.
    Refuse(Vec<u8>),
}

pub enum Failure {
    Forbidden,
    Refused,
    Unreachable,
}

/// The first step, with the number of bytes that it takes up. `None` if more are needed.
pub fn read_opening(bytes: &[u8]) -> Option<(Step, usize)> {
    if let [SOCKS, rest @ ..] = bytes {
        let (count, methods) = rest.split_first()?;
        let methods = methods.get(..usize::from(*count))?;
        let step = match methods.contains(&NO_AUTHENTICATION) {
            true => Step::Continue(vec![SOCKS, NO_AUTHENTICATION]),
            false => Step::Refuse(vec![SOCKS, 0xff]),
        };
        return Some((step, 2 + methods.len()));
    }
    let malformed =
        || Some((Step::Refuse(http_answer("400 Bad Request", "malformed_request", NOT_A_PROXY_REQUEST)), 0));
    let Some(line) = request_line(bytes)? else { return malformed() };
    match (line.endpoint(), line.method == b"CONNECT") {
        (Some(endpoint), false) if line.target.contains(&b'/') => Some((Step::Go(Manner::Plain, endpoint), 0)),
        (Some(endpoint), true) => {
            let ends = [&b"\n\r\n"[..], b"\n\n"].map(|end| Some(memchr::memmem::find(bytes, end)? + end.len()));
            match ends.into_iter().flatten().min() {
                Some(length) => Some((Step::Go(Manner::Connect, endpoint), length)),
                None if bytes.len() < MAX_GREETING => None,
                None => malformed(),
            }
        }
        _ => malformed(),
    }
}

pub fn read_socks_request(bytes: &[u8]) -> Option<(Step, usize)> {
    let ([version, command, _, kind], rest) = bytes.split_first_chunk().map(|(head, rest)| (*head, rest))?;
    let length = match kind {
        1 => 4,
        3 => 1 + usize::from(*rest.first()?),
        4 => 16,
        _ => return Some((Step::Refuse(socks_answer(8)), 0)),
    };
    let (host, port) = (rest.get(..length)?, u16::from_be_bytes(*rest.get(length..)?.first_chunk()?));
    let endpoint = match kind {
        1 => Some(SocketAddr::from((*host.first_chunk::<4>()?, port)).into()),
        4 => Some(SocketAddr::from((*host.first_chunk::<16>()?, port)).into()),
        _ => str::from_utf8(&host[1..]).ok().and_then(|name| {
            Endpoint::parse(&Endpoint { host: name.trim_end_matches('.').into(), port }.to_string(), None).ok()
        }),
    };
    let step = match endpoint {
        _ if (version, command) != (SOCKS, 1) => Step::Refuse(socks_answer(7)),
        Some(endpoint) => Step::Go(Manner::Socks, endpoint),
        None => Step::Refuse(socks_answer(4)),
    };
    Some((step, 4 + length + 2))
}

impl Manner {
    pub fn success(self) -> Vec<u8> {
        match self {
            Manner::Connect => b"HTTP/1.1 200 Connection established\r\n\r\n".into(),
            Manner::Socks => socks_answer(0),
            Manner::Plain | Manner::Redirected => Vec::new(),
        }
    }

    /// `cause` is one word, and `why` a sentence.
    pub fn failure(self, failure: Failure, cause: &str, why: &str) -> Vec<u8> {
        match (self, failure) {
            (Manner::Redirected, _) => Vec::new(),
            (Manner::Socks, Failure::Forbidden) => socks_answer(2),
            (Manner::Socks, Failure::Unreachable) => socks_answer(4),
            (Manner::Socks, Failure::Refused) => socks_answer(5),
            (_, Failure::Forbidden) => http_answer("403 Forbidden", cause, why),
            _ => http_answer("502 Bad Gateway", cause, why),
        }
    }
}

fn socks_answer(code: u8) -> Vec<u8> {
    vec![SOCKS, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

fn http_answer(status: &str, cause: &str, why: &str) -> Vec<u8> {
    let body = format!("tarpit: {why}\n");
    let headers = format!(
        "x-tarpit-error: {cause}\r\ncontent-type: text/plain\r\ncontent-length: {}\r\nconnection: close",
        body.len()
    );
    format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").into()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    type Reader = fn(&[u8]) -> Option<(Step, usize)>;

    const REQUESTS: [(Reader, &[u8], Manner, &str); 5] = [
        (read_opening, b"CONNECT Shop.Example:443 HTTP/1.1\r\nHost: x\r\n\r\n", Manner::Connect, "shop.example:443"),
        (read_opening, b"CONNECT [::1]:5432 HTTP/1.0\n\n", Manner::Connect, "[::1]:5432"),
        (read_opening, b"GET http://u:p@shop/a?b={c} HTTP/1.1\r\n", Manner::Plain, "shop:80"),
        (read_socks_request, b"\x05\x01\x00\x03\x02db\x15\x38", Manner::Socks, "db:5432"),
        (read_socks_request, b"\x05\x01\x00\x01\x0a\x00\x00\x01\x00\x50", Manner::Socks, "10.0.0.1:80"),
    ];

    #[test]
    fn a_request_is_read_once_it_is_whole() {
        for (read, bytes, manner, endpoint) in REQUESTS {
            (0..bytes.len()).for_each(|length| assert_eq!(read(&bytes[..length]), None, "{endpoint} {length}"));
            let taken = if manner == Manner::Plain { 0 } else { bytes.len() };
            assert_eq!(read(bytes), Some((Step::Go(manner, Endpoint::parse(endpoint, None).unwrap()), taken)));
        }
    }

    #[test]
    fn damaged_requests_never_take_up_more_than_has_come() {
        let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..20_000 {
            let (read, bytes, ..) = REQUESTS.choose(&mut rng).unwrap();
            let mut bytes = bytes[..rng.random_range(1..=bytes.len())].to_vec();
            *bytes.choose_mut(&mut rng).unwrap() = rng.random();
            assert!(read(&bytes).is_none_or(|(_, taken)| taken <= bytes.len()));
        }
    }
}
