//! The life of an intercepted connection: faults at `accept`, recognising its protocol and name, TLS, and the relay.

use std::future::poll_fn;
use std::net::IpAddr;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::interceptor::Interceptor;
use super::table::Claim;
use crate::net::Dialer;
use crate::net::Listen;
use crate::net::timer::Alarm;
use crate::net::tls::{Hello, UpstreamTls};
use crate::net::{Caller, End, Endpoint, Instant, Resolution, Socket};
use crate::protocol::greeting::Greeting;
use crate::proxy::{draw_at_accept, pass_accept, supervise};
use crate::relay::downstream::Downstream;
use crate::relay::{Connection, Destination, Dial, Frontend, Original, Upstream};
use crate::spec::{LOCALHOST, is_localhost};
use crate::spec::{Protocol, Scheme, UpstreamConfig};

/// If the beginning of a request line is followed by this much silence, it was not one.
const PATIENCE: Duration = Duration::from_millis(500);
/// The rest of a TLS hello may need a retransmission.
const PATIENCE_WITH_TLS: Duration = Duration::from_secs(3);

pub struct Intercepted {
    pub interceptor: Arc<Interceptor>,
    pub socket: Socket,
    pub peer: SocketAddr,
    pub caller: Arc<Caller>,
    /// What the caller asked for, and the addresses of that.
    pub endpoint: Endpoint,
    pub addresses: Resolution,
    /// The address to dial from, if the program has chosen one.
    pub source: Option<IpAddr>,
    /// `None` relays it untouched.
    pub claim: Option<Arc<Claim>>,
    /// The address, while the connection's first bytes may yet show which name it stands for.
    pub address_to_name: Option<SocketAddr>,
}

impl Intercepted {
    /// Connects to the upstream once it is polled.
    pub fn dial(&self) -> Dial {
        let upstream = self.upstream(Scheme::Tcp, None);
        Box::pin(async move { upstream.dial(None, None, &[]).await })
    }

    /// `dial` is `None` for plain HTTP to the gateway. Returns whether that caller has a request for another host next.
    pub async fn serve(mut self, dial: Option<Dial>) -> bool {
        let original = Rc::new(Original::new(self.caller.clone(), self.upstream(Scheme::Tcp, None), dial));
        loop {
            let frontend = Arc::new(Frontend { address: Listen::Tcp(self.peer), tls: None });
            let downstream = Downstream::new(frontend, self.destination().clone(), self.peer, Some(original.clone()));
            let connection = Connection::new(downstream, self.socket.clone());
            match supervise(&connection, || self.relay(&connection, &original)).await {
                Some(claim) if !original.has_moved_on.get() => (self.claim, self.address_to_name) = (claim, None),
                _ => return original.has_moved_on.get(),
            }
        }
    }

    /// Returns the claim under which to start again, or else how the connection is to end.
    async fn relay(&self, connection: &Connection, original: &Original) -> Result<Option<Arc<Claim>>, End> {
        if self.claim.as_ref().is_some_and(|claim| !claim.is_enabled) {
            return Err(End::Reset);
        }
        self.destination().usage.lock().note_connection(&self.caller);
        let at_accept = draw_at_accept(&connection.downstream);
        if !at_accept.is_clear() {
            Box::pin(pass_accept(connection, at_accept)).await?;
        }
        let mut greeting =
            if original.is_proxy_client { Greeting::Http1(None) } else { self.recognise(connection, original).await };
        if let Some(address) = self.address_to_name {
            let claim = Box::pin(self.interceptor.claim_by_greeting(address, &greeting)).await;
            if claim.as_ref().map(|claim| Arc::as_ptr(&claim.destination))
                != self.claim.as_ref().map(|claim| Arc::as_ptr(&claim.destination))
            {
                self.destination().usage.lock().forget_connection(&self.caller);
                return Ok(claim);
            }
        }
        let mut tls = None;
        if let Greeting::Tls(hello) = &greeting {
            tls = Box::pin(self.open_tls(connection, original, hello)).await?;
        }
        if tls.is_some() {
            greeting = self.recognise(connection, original).await;
        }
        let scheme = self.scheme(&greeting, tls.is_some(), original.is_proxy_client);
        if let Some(label) = greeting.label(tls.is_some()) {
            let label = match scheme.protocol() {
                Protocol::Tcp if !matches!(greeting, Greeting::Tls(_) | Greeting::Other) => "tcp",
                Protocol::Postgres => "postgres",
                Protocol::Mysql => "mysql",
                Protocol::Redis => "redis",
                Protocol::Dns => "dns",
                _ => label,
            };
            self.destination().usage.lock().note_protocol(label, scheme.protocol());
        }
        if scheme.has_inner_tls() {
            tls = self.prepare_inner_tls(original, scheme);
        }
        if scheme != Scheme::Tcp {
            original.upstream.replace(self.upstream(scheme, tls));
        }
        let end = crate::protocol::serve(connection).await;
        if original.has_moved_on.get() { Ok(None) } else { Err(end) }
    }

    /// Waits for the first bytes of either side.
    async fn recognise(&self, Connection { downstream, socket }: &Connection, original: &Original) -> Greeting {
        let (mut alarm, mut heard, mut due) = (Alarm::default(), 0, None);
        let protocol = self.destination().snapshot.load().protocol();
        let opens_tls = self.claim.as_ref().is_some_and(|claim| claim.selection.settings.tls.is_some());
        poll_fn(|cx| {
            let of_caller = socket.poll_peek(cx, |bytes| {
                let patience = match (bytes.starts_with(b"\x16\x03"), protocol) {
                    (true, _) if opens_tls => PATIENCE_WITH_TLS,
                    (_, Protocol::Tcp) => Duration::ZERO,
                    _ => PATIENCE,
                };
                if bytes.len() > heard {
                    (heard, due) = (bytes.len(), Some(Instant::now() + patience));
                }
                Greeting::of_caller(bytes)
            });
            let of_either = match of_caller.is_pending().then(|| original.poll_first(cx)) {
                None => of_caller,
                Some(Poll::Ready(Some(upstream))) => upstream.poll_peek(cx, Greeting::of_upstream),
                // HTTP's guards may have an answer without the upstream.
                Some(_) if protocol == Protocol::Http => Poll::Pending,
                Some(dialled) => dialled.map(|_| None),
            };
            match of_either {
                Poll::Ready(greeting) => Poll::Ready(greeting.unwrap_or(Greeting::None)),
                Poll::Pending if downstream.is_draining() => Poll::Ready(Greeting::None),
                Poll::Pending => due.map_or(Poll::Pending, |due| alarm.poll_until(cx, due)).map(|()| Greeting::Other),
            }
        })
        .await
    }

    /// Returns the settings toward the upstream, or `None` if TLS is to be relayed unopened.
    async fn open_tls(
        &self,
        connection: &Connection,
        original: &Original,
        hello: &Hello,
    ) -> Result<Option<Arc<UpstreamTls>>, End> {
        let settings = self.claim.as_ref().and_then(|claim| claim.selection.settings.tls.as_ref());
        let Some((settings, authority)) = settings.zip(self.interceptor.authority()) else { return Ok(None) };
        let names = hello.name.clone().map_or_else(|| self.possible_names(), |name| vec![name]);
        let tls = Arc::new(settings.toward(&names[0], &names[1..]).map_err(|error| {
            self.destination().report("upstream_tls", error);
            End::Reset
        })?);
        authority.open(connection, original, &self.upstream(Scheme::Tls, Some(tls.clone())), &names, hello).await?;
        Ok(Some(tls))
    }

    /// A caller sends no SNI for an address, and Java sends none for a name without a dot.
    fn possible_names(&self) -> Vec<String> {
        let mut names = vec![self.endpoint.host.clone()];
        if let Ok(address) = self.endpoint.host.parse() {
            names.extend(self.interceptor.names.lock().of(address).concat());
            names.extend(is_localhost(address).then(|| LOCALHOST.to_owned()));
        }
        names
    }

    fn scheme(&self, greeting: &Greeting, is_in_tls: bool, is_proxy_client: bool) -> Scheme {
        let protocol = match (self.destination().snapshot.load().protocol(), greeting) {
            _ if is_proxy_client => Protocol::Http,
            (_, Greeting::Tls(_) | Greeting::None) => Protocol::Tcp,
            (Protocol::Any, Greeting::Http1(_) | Greeting::Http2) => Protocol::Http,
            (Protocol::Any, Greeting::Postgres) => Protocol::Postgres,
            (Protocol::Any, Greeting::Mysql) => Protocol::Mysql,
            (Protocol::Any, Greeting::Redis) => Protocol::Redis,
            (Protocol::Any, Greeting::Other) if self.endpoint.port == 53 => Protocol::Dns,
            // An inline command shows nothing of Redis, but another connection may have.
            (Protocol::Any, Greeting::Other) if self.destination().usage.lock().has_spoken(Protocol::Redis) => {
                Protocol::Redis
            }
            (protocol, _) => protocol,
        };
        match (protocol, is_in_tls) {
            (Protocol::Http, true) => Scheme::Https,
            (Protocol::Http, false) if *greeting == Greeting::Http2 => Scheme::H2c,
            (Protocol::Http, false) => Scheme::Http,
            (Protocol::Redis, true) => Scheme::Rediss,
            (_, true) => Scheme::Tls,
            (Protocol::Postgres, false) => Scheme::Postgres,
            (Protocol::Mysql, false) => Scheme::Mysql,
            (Protocol::Redis, false) => Scheme::Redis,
            (Protocol::Dns, false) => Scheme::Dns,
            _ => Scheme::Tcp,
        }
    }

    /// For a database that begins TLS itself. Returns the settings toward the upstream.
    fn prepare_inner_tls(&self, original: &Original, scheme: Scheme) -> Option<Arc<UpstreamTls>> {
        let settings = &self.claim.as_ref()?.selection.settings;
        let (tls, names) = (settings.tls.as_ref()?, self.possible_names());
        original.inner_tls.set(self.interceptor.authority()?.config((names.clone(), None)).ok());
        // PostgreSQL's logins fail with TLS on both legs, and on loopback no wire carries the plain one.
        let is_local = self.addresses.iter().flatten().all(|address| address.ip().is_loopback());
        let stays_plain = scheme == Scheme::Postgres && is_local && !settings.has_upstream_tls;
        tls.toward(&names[0], &names[1..]).ok().filter(|_| !stays_plain).map(Arc::new)
    }

    fn upstream(&self, scheme: Scheme, tls: Option<Arc<UpstreamTls>>) -> Arc<Upstream> {
        let mut config = UpstreamConfig::plain(scheme, self.endpoint.clone(), "");
        *(if scheme.has_inner_tls() { &mut config.inner_tls } else { &mut config.tls }) = tls;
        let descriptors = self.destination().descriptors.clone();
        Upstream::through(
            Dialer::among(self.addresses.clone(), self.source, self.endpoint.clone(), descriptors),
            config,
        )
    }

    fn destination(&self) -> &Arc<Destination> {
        self.interceptor.destination_of(self.claim.as_deref())
    }
}
