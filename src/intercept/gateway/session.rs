//! One connection to the gateway, up to where it is an intercepted connection like any other.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::policy::Policy;
use super::request::{Failure, Manner, Step, read_opening, read_socks_request};
use crate::intercept::connection::Intercepted;
use crate::intercept::interceptor::Interceptor;
use crate::intercept::table::{Admission, Choice};
use crate::net::{self, Accepted, Caller, Dialer, End, Endpoint, Instant, Resolution, Socket};
use crate::relay::Dial;
use crate::spec::{LOCALHOST, Target, Traffic};

const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
const OUTAGE_LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// So many names share their look-ups between connections.
const MAX_NAMES: usize = 1_000;
const LOOP: &str =
    "tarpit's own connections are redirected to its gateway: leave tarpit's user out of the redirect rule";

pub struct Gateway {
    interceptor: Arc<Interceptor>,
    policy: Policy,
    resolvers: Mutex<HashMap<String, Arc<Dialer>>>,
    /// Both ends of each connection that was opened for a redirected one. If such a connection arrives, there is a loop.
    dialled: Mutex<HashSet<(SocketAddr, SocketAddr)>>,
}

/// What to send before closing.
type Farewell = Vec<u8>;

impl Gateway {
    pub fn new(interceptor: Arc<Interceptor>, policy: Policy) -> Gateway {
        Gateway { interceptor, policy, resolvers: Mutex::default(), dialled: Mutex::default() }
    }

    pub async fn serve(self: Arc<Self>, accepted: Accepted) {
        let (peer, redirected, _open) = (accepted.peer, accepted.original_destination(), self.interceptor.open.clone());
        let Ok(mut socket) = accepted.into_socket() else { return };
        if !self.policy.admits(peer.ip()) {
            let refusal =
                format_args!("the gateway refused the caller {}, which --gateway-allow does not name", peer.ip());
            self.interceptor.destination_of(None).warn("gateway_caller", refusal);
            return socket.abandon(End::Reset);
        }
        if redirected.is_some_and(|target| self.dialled.lock().contains(&(peer, target))) {
            self.interceptor.misses.note(LOOP.into());
            return socket.abandon(End::Reset);
        }
        let farewell = loop {
            let request = match redirected {
                Some(target) => Ok((Manner::Redirected, target.into())),
                None => {
                    tokio::time::timeout(HANDSHAKE_TIME, shake_hands(&mut socket)).await.unwrap_or(Err(Farewell::new()))
                }
            };
            let served = async { request.map(|(manner, endpoint)| self.relay(&socket, peer, manner, endpoint))?.await };
            match served.await {
                Ok(true) => {}
                Ok(false) => return,
                Err(farewell) => break farewell,
            }
        };
        let _ = socket.write_all(&farewell).await;
        socket.finish(if redirected.is_some() { End::Reset } else { End::Fin }).await;
    }

    /// Returns whether the caller has a request for another host next.
    async fn relay(
        self: &Arc<Self>,
        socket: &Socket,
        peer: SocketAddr,
        manner: Manner,
        endpoint: Endpoint,
    ) -> Result<bool, Farewell> {
        let intercepted = unless_gone(socket, self.choose(socket, peer, manner, endpoint)).await??;
        let ends = Rc::new(Cell::new(None));
        let dial = match manner {
            Manner::Plain => None,
            Manner::Redirected => Some(self.dial_and_note(&intercepted, ends.clone())),
            Manner::Connect | Manner::Socks => Some(unless_gone(socket, self.dial_first(&intercepted, manner)).await??),
        };
        socket.clone().write_all(&manner.success()).await.map_err(|_| Farewell::new())?;
        let has_moved_on = intercepted.serve(dial).await;
        ends.get().map(|ends| self.dialled.lock().remove(&ends));
        Ok(has_moved_on)
    }

    async fn choose(
        &self,
        socket: &Socket,
        peer: SocketAddr,
        manner: Manner,
        endpoint: Endpoint,
    ) -> Result<Intercepted, Farewell> {
        let interceptor = self.interceptor.clone();
        interceptor.misses.note_connect();
        let names = Vec::from_iter(endpoint.host.parse::<IpAddr>().is_err().then(|| endpoint.host.clone()));
        let (mut addresses, table) = (self.resolve(&endpoint).await, interceptor.table.load_full());
        if let Some(why) =
            addresses.iter().flatten().find_map(|address| self.policy.objection(*address, &names, &table))
        {
            interceptor
                .destination_of(None)
                .warn("forbidden", format_args!("the gateway refused a connection to {endpoint}: {why}"));
            return Err(manner.failure(Failure::Forbidden, "forbidden", why));
        }
        // Only the addresses that one proxy takes are dialled, since a pattern may take just some of a name's.
        if let Ok(addresses) = &mut addresses {
            let choose = |address: &SocketAddr| {
                table.choose(Target { address: Some(address.ip()), names: &names, port: endpoint.port })
            };
            let choice = addresses.iter().map(choose).find(|choice| *choice != Choice::Nobody);
            addresses.retain(|address| choice.as_ref().is_none_or(|choice| choose(address) == *choice));
        }
        let address = addresses.iter().flatten().next().copied();
        let address_to_name = address.filter(|_| names.is_empty());
        let found = match address_to_name {
            Some(address) => interceptor.find_by_address(address),
            None => interceptor.find(Target {
                address: address.map(|address| address.ip()),
                names: &names,
                port: endpoint.port,
            }),
        };
        let claim = interceptor.wait_for(found).await;
        let is_local = peer.ip().is_loopback() || manner == Manner::Redirected && !self.policy.is_beyond_loopback;
        let caller = Caller::new(vec![if is_local { LOCALHOST.into() } else { peer.ip().to_string() }]);
        Ok(Intercepted {
            interceptor,
            socket: socket.clone(),
            peer,
            caller,
            endpoint,
            addresses,
            source: None,
            claim,
            address_to_name,
        })
    }

    async fn resolve(&self, endpoint: &Endpoint) -> Resolution {
        let resolver = {
            let mut resolvers = self.resolvers.lock();
            if resolvers.len() >= MAX_NAMES {
                resolvers.clear();
            }
            let new = || Arc::new(Dialer::new(Endpoint { port: 0, ..endpoint.clone() }, Default::default()));
            resolvers.entry(endpoint.host.clone()).or_insert_with(new).clone()
        };
        let addresses = resolver.addresses().await?;
        Ok(addresses
            .iter()
            .map(|address| net::from_here((address.ip().to_canonical(), endpoint.port).into()))
            .collect())
    }

    /// The caller is told how the connect went, so it meets an outage here, and the upstream is dialled first.
    async fn dial_first(&self, intercepted: &Intercepted, manner: Manner) -> Result<Dial, Farewell> {
        let destination = self.interceptor.destination_of(intercepted.claim.as_deref());
        let traffic = Traffic::connection(intercepted.peer.ip()).by(Some(&intercepted.caller));
        let fail = |failure, cause, why: &str| {
            destination.usage.lock().note_connection(&intercepted.caller);
            manner.failure(failure, cause, why)
        };
        loop {
            match Admission::of(intercepted.claim.as_deref(), &traffic, Instant::now()) {
                Admission::Ignore => tokio::time::sleep(OUTAGE_LOOK_INTERVAL).await,
                Admission::Refuse => {
                    return Err(fail(Failure::Refused, "outage", "connections to this destination are being refused"));
                }
                Admission::Accept => return Ok(intercepted.dial()),
                Admission::DialFirst => break,
            }
        }
        let upstream = intercepted.dial().await.map_err(|error| {
            destination.report(error.cause(), &error);
            let failure = if error.cause() == "upstream_refused" { Failure::Refused } else { Failure::Unreachable };
            fail(failure, error.cause(), &error.to_string())
        })?;
        Ok(Box::pin(std::future::ready(Ok(upstream))))
    }

    fn dial_and_note(
        self: &Arc<Self>,
        intercepted: &Intercepted,
        ends: Rc<Cell<Option<(SocketAddr, SocketAddr)>>>,
    ) -> Dial {
        let (gateway, dial, target) = (self.clone(), intercepted.dial(), intercepted.address_to_name);
        Box::pin(async move {
            let upstream = dial.await?;
            ends.set(upstream.local_address().zip(target));
            gateway.dialled.lock().extend(ends.get());
            Ok(upstream)
        })
    }
}

async fn shake_hands(socket: &mut Socket) -> Result<(Manner, Endpoint), Farewell> {
    let mut read: fn(&[u8]) -> _ = read_opening;
    loop {
        let (step, length) = poll_fn(|cx| socket.poll_peek(cx, read)).await.ok_or(Farewell::new())?;
        socket.read_exact(&mut vec![0; length]).await.map_err(|_| Farewell::new())?;
        match step {
            Step::Go(manner, endpoint) => return Ok((manner, endpoint)),
            Step::Refuse(answer) => return Err(answer),
            Step::Continue(answer) => socket.write_all(&answer).await.map_err(|_| Farewell::new())?,
        }
        read = read_socks_request;
    }
}

/// A caller who half-closes after its bytes is still waiting.
async fn unless_gone<T>(socket: &Socket, work: impl Future<Output = T>) -> Result<T, Farewell> {
    let gone = async {
        if poll_fn(|cx| socket.poll_gone(cx)).await == End::Fin && socket.has_unread() {
            tokio::time::sleep(crate::relay::PARTING_TIME).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = gone => Err(Farewell::new()),
    }
}
