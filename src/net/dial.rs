//! Connecting to an upstream by name.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Mutex;

use super::tcp::Tcp;
use super::{Endpoint, Instant, Socket, descriptors, reaches};

/// How long an answer from DNS, good or bad, is reused.
const DNS_LIFETIME: Duration = Duration::from_secs(1);
/// The head start of each address over the next (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

type Answer = Result<Vec<SocketAddr>, String>;

pub struct Dialer {
    endpoint: Endpoint,
    /// Held during a look-up, so that a burst of callers causes only one.
    answer: Mutex<Option<(Instant, Answer)>>,
}

#[derive(Debug)]
pub enum DialError {
    Dns(String),
    Loop,
    Connect(io::Error),
    Tls(io::Error),
}

impl Dialer {
    pub fn new(endpoint: Endpoint) -> Dialer {
        Dialer { endpoint, answer: Mutex::default() }
    }

    /// Tries each address of the name, except one that leads back to `own_listener`.
    pub async fn connect(&self, own_listener: Option<SocketAddr>) -> Result<Socket, DialError> {
        let addresses = self.addresses().await.map_err(DialError::Dns)?;
        let mut untried =
            addresses.into_iter().filter(|address| own_listener.is_none_or(|own| !reaches(*address, own))).peekable();
        let mut attempts = FuturesUnordered::new();
        let mut failure = DialError::Loop;
        loop {
            attempts.extend(untried.next().map(Tcp::connect));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some(Ok(tcp)) => return Ok(Socket::new(Rc::new(tcp))),
                    Some(Err(error)) => failure = DialError::Connect(error),
                    None => return Err(failure),
                },
                () = tokio::time::sleep(ATTEMPT_DELAY), if untried.peek().is_some() => {}
            }
        }
    }

    async fn addresses(&self) -> Answer {
        if let Ok(ip) = self.endpoint.host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(ip, self.endpoint.port)]);
        }
        let mut known = self.answer.lock().await;
        if let Some((_, answer)) = known.as_ref().filter(|(at, _)| at.elapsed() < DNS_LIFETIME) {
            return answer.clone();
        }
        let found = tokio::net::lookup_host((self.endpoint.host.as_str(), self.endpoint.port)).await;
        let answer = found.map(Iterator::collect).map_err(|error| error.to_string());
        *known = Some((Instant::now(), answer.clone()));
        answer
    }
}

impl DialError {
    /// One of a fixed set of words, for headers and labels.
    pub fn cause(&self) -> &'static str {
        match self {
            DialError::Dns(_) => "upstream_dns",
            DialError::Loop => "upstream_loop",
            DialError::Tls(_) => "upstream_tls",
            DialError::Connect(error) if descriptors::are_exhausted(error) => "out_of_descriptors",
            DialError::Connect(error) => match error.kind() {
                io::ErrorKind::ConnectionRefused => "upstream_refused",
                io::ErrorKind::TimedOut => "upstream_timeout",
                _ => "upstream_unreachable",
            },
        }
    }
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DialError::Dns(error) => write!(f, "cannot resolve the upstream: {error}"),
            DialError::Loop => f.write_str("the upstream resolves to this proxy itself"),
            DialError::Connect(error) if descriptors::are_exhausted(error) => {
                f.write_str("tarpit has no descriptor left for the upstream: raise `ulimit -n`")
            }
            DialError::Connect(error) => write!(f, "cannot connect to the upstream: {error}"),
            DialError::Tls(error) => write!(f, "the TLS handshake with the upstream failed: {error}"),
        }
    }
}
