//! The listeners to which connects are steered: one for each real address.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::arrivals::Arrivals;
use super::stall::Stalls;
use crate::intercept::interceptor::Interceptor;
use crate::net::descriptors;
use crate::net::{Acceptor, Port};
use crate::proxy::accept_each;

/// Beyond this many, or a quarter of the descriptors, the one that was used least recently closes. Its open
/// connections stay.
const MAX_INLETS: usize = 1_000;
/// A connect that has not arrived by then was never made, because its program has ended.
const ARRIVAL_TIME: Duration = Duration::from_secs(10);

pub struct Inlet {
    pub address: SocketAddr,
    pub arrivals: Arrivals,
    /// Whether the latest dial to the real address has failed.
    pub has_failed: Arc<AtomicBool>,
    pub stalls: Arc<Stalls>,
}

#[derive(Default)]
pub struct Inlets(Mutex<State>);

#[derive(Default)]
struct State {
    by_target: HashMap<SocketAddr, (Arc<Inlet>, Instant, DropGuard)>,
    /// The real address behind each of tarpit's. A program may reuse an address that was rewritten in its memory.
    targets: HashMap<SocketAddr, SocketAddr>,
    /// Ports on which nothing listens, for IPv6 and for IPv4.
    closed: [Option<Acceptor>; 2],
}

impl Inlets {
    pub fn known(&self, target: SocketAddr) -> Option<Arc<Inlet>> {
        let mut state = self.0.lock();
        let (inlet, last_used, _) = state.by_target.get_mut(&target)?;
        *last_used = Instant::now();
        Some(inlet.clone())
    }

    pub fn open(&self, target: SocketAddr, interceptor: &Arc<Interceptor>) -> io::Result<Arc<Inlet>> {
        let port = Port::listen((loopback_for(target.ip()), 0).into())?;
        let (arrivals, has_failed, stalls) = Default::default();
        let (inlet, stop) =
            (Arc::new(Inlet { address: port.address(), arrivals, has_failed, stalls }), CancellationToken::new());
        let serving = stop.clone().run_until_cancelled_owned(serve(port, inlet.clone(), interceptor.clone()));
        interceptor.workers.on_next(move || drop(tokio::task::spawn_local(serving)));
        let mut state = self.0.lock();
        if state.by_target.len() >= MAX_INLETS.min(descriptors::ration() / 4) {
            let idle = state.by_target.iter().filter(|(_, (inlet, ..))| inlet.arrivals.is_empty());
            if let Some(oldest) = idle.min_by_key(|(_, (_, last_used, _))| *last_used).map(|(target, _)| *target) {
                state.by_target.remove(&oldest);
                state.targets.retain(|_, target| *target != oldest);
            }
        }
        let inlet = state.by_target.entry(target).or_insert((inlet, Instant::now(), stop.drop_guard())).0.clone();
        state.targets.insert(inlet.address, target);
        Ok(inlet)
    }

    pub fn closed_port(&self, is_ipv4: bool) -> Option<SocketAddr> {
        let loopback: IpAddr = if is_ipv4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let closed = &mut self.0.lock().closed[usize::from(is_ipv4)];
        if closed.is_none() {
            *closed = Port::listen((loopback, 0).into()).and_then(Acceptor::refusing).ok();
        }
        closed.as_ref().map(Acceptor::address)
    }

    pub fn note_stand_in(&self, own: SocketAddr, target: SocketAddr) {
        self.0.lock().targets.insert(own, target);
    }

    pub fn target_behind(&self, own: SocketAddr) -> Option<SocketAddr> {
        self.0.lock().targets.get(&own).copied()
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        self.0.lock().targets.keys().copied().collect()
    }

    pub fn expire_arrivals(&self) {
        self.0.lock().by_target.values().for_each(|(inlet, ..)| inlet.arrivals.expire(ARRIVAL_TIME));
    }
}

/// A loopback target keeps its address, so that the program's socket gets the source address that it would alone.
pub fn loopback_for(target: IpAddr) -> IpAddr {
    match target {
        _ if target.is_loopback() => target,
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

async fn serve(port: Port, inlet: Arc<Inlet>, interceptor: Arc<Interceptor>) -> io::Result<()> {
    accept_each(Acceptor::new(port)?, interceptor.destination_of(None), |accepted| {
        if let Some(expected) = inlet.arrivals.take(&accepted) {
            expected.serve(accepted, &interceptor);
        }
    })
    .await;
    Ok(())
}
