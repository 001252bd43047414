//! Who may use the admin address. Whoever does can break traffic and open listeners.

use std::net::{IpAddr, SocketAddr};

use http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, StatusCode};
use subtle::ConstantTimeEq;

use super::{ApiResponse, error};

#[derive(Clone)]
pub struct Token(HeaderValue);

impl Token {
    pub fn new(text: &str) -> Result<Token, String> {
        let mut header = HeaderValue::from_str(&format!("Bearer {}", text.trim()))
            .map_err(|_| "the admin token must be one line of text")?;
        header.set_sensitive(true);
        if text.trim().is_empty() { Err("the admin token is empty".into()) } else { Ok(Token(header)) }
    }

    fn is_in(&self, given: &HeaderValue) -> bool {
        let (scheme, expected) = self.0.as_bytes().split_at("Bearer ".len());
        let given =
            given.as_bytes().split_at_checked(scheme.len()).filter(|(word, _)| word.eq_ignore_ascii_case(scheme));
        given.is_some_and(|(_, token)| token.trim_ascii().ct_eq(expected).into())
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }
}

#[derive(Clone)]
pub enum Access {
    /// Only metrics and health, for anyone.
    MetricsOnly,
    Token(Token),
    /// For this machine's own programs, but not for a web page that one of them has open.
    Local,
    Anyone,
}

impl Access {
    pub fn for_admin(address: SocketAddr, token: Option<Token>, is_insecure: bool) -> Result<Access, String> {
        match token {
            Some(token) => Ok(Access::Token(token)),
            None if address.ip().is_loopback() => Ok(Access::Local),
            None if is_insecure => Ok(Access::Anyone),
            None => Err(format!(
                "whoever reaches {address} could break traffic: set --admin-token-file or TARPIT_ADMIN_TOKEN, or pass \
                 --admin-insecure; to be scraped only, use --metrics"
            )),
        }
    }

    /// The error response if this request is refused, or `None` if it may pass.
    pub(super) fn error(&self, head: &Parts) -> Option<ApiResponse> {
        let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
        let is_own = |origin: &HeaderValue| {
            origin.to_str().ok().and_then(|origin| origin.split_once("://")).is_some_and(|(_, from)| Some(from) == host)
        };
        match self {
            Access::MetricsOnly => None,
            _ if !head.headers.get_all(ORIGIN).iter().all(is_own) => {
                Some(error(StatusCode::FORBIDDEN, "requests from another Origin are refused"))
            }
            // Against DNS rebinding: such a page has the same origin, but not a local Host.
            Access::Local if head.headers.contains_key(HOST) && !host.is_some_and(is_local) => {
                Some(error(StatusCode::FORBIDDEN, "without a token, the Host must be localhost or a loopback address"))
            }
            Access::Token(token) if !head.headers.get(AUTHORIZATION).is_some_and(|given| token.is_in(given)) => {
                let mut answer = error(StatusCode::UNAUTHORIZED, "missing or invalid auth token");
                answer.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
                Some(answer)
            }
            _ => None,
        }
    }
}

fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}
