//! Connecting to an upstream by name.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

use super::tcp::Dialling;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::address::reaches;
use super::descriptors::Account;
use super::{Endpoint, Instant, Socket, descriptors};

/// How long an answer from DNS, good or bad, is reused.
const DNS_LIFETIME: Duration = Duration::from_secs(1);
/// The head start of each address over the next (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub type Resolution = Result<Vec<SocketAddr>, String>;

type LookUp = watch::Receiver<Option<(Instant, Resolution)>>;

pub struct Dialer {
    endpoint: Endpoint,
    descriptors: Account,
    resolve: fn(&Endpoint) -> io::Result<Vec<SocketAddr>>,
    /// The latest look-up, which all callers share. Its answer comes with the time of its arrival.
    look_up: Mutex<Option<LookUp>>,
    /// What takes the place of any look-up.
    fixed: Option<Resolution>,
    source: Option<IpAddr>,
}

#[derive(Debug)]
pub enum DialError {
    Dns(String),
    Loop,
    Connect(io::Error),
    Tls(io::Error),
}

impl Dialer {
    pub fn new(endpoint: Endpoint, descriptors: Account) -> Dialer {
        Dialer {
            endpoint,
            descriptors,
            resolve: Endpoint::resolve,
            look_up: Mutex::default(),
            fixed: None,
            source: None,
        }
    }

    /// For a name that has been looked up already.
    pub fn among(addresses: Resolution, source: Option<IpAddr>, endpoint: Endpoint, descriptors: Account) -> Dialer {
        Dialer { fixed: Some(addresses), source, ..Dialer::new(endpoint, descriptors) }
    }

    /// Tries each address of the name, except one that leads back to `own_listener`.
    pub async fn connect(&self, own_listener: Option<SocketAddr>) -> Result<Socket, DialError> {
        if let Some(path) = self.endpoint.path() {
            return Box::pin(self.connect_unix(path)).await.map_err(DialError::Connect);
        }
        let addresses = self.addresses().await.map_err(DialError::Dns)?;
        let mut untried =
            addresses.into_iter().filter(|address| own_listener.is_none_or(|own| !reaches(*address, own))).peekable();
        let mut attempts = FuturesUnordered::new();
        let mut failure = DialError::Loop;
        loop {
            attempts.extend(
                untried.next().map(async |address| {
                    Socket::dialled(Dialling::begin(address, self.source, &self.descriptors)?).await
                }),
            );
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some(Ok(socket)) => return Ok(socket),
                    Some(Err(error)) => failure = DialError::Connect(error),
                    None => return Err(failure),
                },
                () = tokio::time::sleep(ATTEMPT_DELAY), if untried.peek().is_some() => {}
            }
        }
    }

    /// No event says when a full queue has room again, so this polls.
    async fn connect_unix(&self, path: &std::path::Path) -> io::Result<Socket> {
        loop {
            match Dialling::begin(socket2::SockAddr::unix(path)?, None, &self.descriptors) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(ATTEMPT_DELAY / 25).await,
                dialling => return Socket::dialled(dialling?).await,
            }
        }
    }

    pub async fn addresses(&self) -> Resolution {
        if let Some(addresses) = &self.fixed {
            return addresses.clone();
        }
        if let Ok(ip) = self.endpoint.host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(ip, self.endpoint.port)]);
        }
        let mut look_up = self.current_look_up().map_err(|error| error.to_string())?;
        let answered = look_up.wait_for(Option::is_some).await.map_err(|error| error.to_string())?;
        answered.as_ref().map_or(Ok(Vec::new()), |(_, answer)| answer.clone())
    }

    /// A look-up blocks and cannot be cancelled. So each name has at most one, on a thread of its own, and slow DNS
    /// for one upstream holds up no other.
    fn current_look_up(&self) -> io::Result<LookUp> {
        let mut latest = self.look_up.lock();
        let is_current =
            |look_up: &&LookUp| look_up.borrow().as_ref().is_none_or(|(at, _)| at.elapsed() < DNS_LIFETIME);
        if let Some(look_up) = latest.as_ref().filter(is_current) {
            return Ok(look_up.clone());
        }
        let ((sender, look_up), endpoint, resolve) = (watch::channel(None), self.endpoint.clone(), self.resolve);
        std::thread::Builder::new().name("dns".into()).spawn(move || {
            let answer = resolve(&endpoint).map_err(|error| error.to_string());
            sender.send_replace(Some((Instant::now(), answer)));
        })?;
        Ok(latest.insert(look_up).clone())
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
                io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => "upstream_refused",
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
            DialError::Tls(error) => {
                write!(f, "the TLS handshake with the upstream failed: {}", super::tls::explain(error))
            }
        }
    }
}

#[tokio::test]
async fn callers_that_give_up_on_slow_dns_share_one_look_up_and_hold_up_no_other() {
    static GATE: Mutex<u32> = Mutex::new(0);
    let dialer =
        |resolve| Dialer { resolve, ..Dialer::new(Endpoint { host: "name".into(), port: 1 }, Account::default()) };
    let slow = dialer(|_| {
        *GATE.lock() += 1;
        Ok(Vec::new())
    });
    {
        let _closed = GATE.lock();
        (0..100).for_each(|_| assert!(futures_util::FutureExt::now_or_never(slow.addresses()).is_none()));
        let mut other = dialer(|_| Ok(Vec::new())).current_look_up().unwrap();
        while other.borrow_and_update().is_none() {
            std::thread::yield_now();
        }
    }
    assert_eq!((slow.addresses().await, *GATE.lock()), (Ok(Vec::new()), 1));
}
