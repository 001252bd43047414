//! Raw UDP. Each caller gets an upstream socket of its own, and each datagram in either direction is an exchange.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::faulted::pass;
use crate::metrics::Outcome;
use crate::net::buffer::{self, Charge};
use crate::net::udp::{self, MAX_DATAGRAM};
use crate::net::{DialError, Instant};
use crate::relay::downstream::Downstream;
use crate::relay::{Destination, ExchangeGuard, Frontend};
use crate::spec::{Protocol, Stage, Traffic};

/// A caller who has been silent for this long is forgotten, and so is its upstream socket.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// So many datagrams can wait while the upstream's name is looked up.
const BACKLOG: usize = 4_096;
/// About what a waiting datagram takes beside its bytes.
const OVERHEAD: usize = 1 << 10;

pub struct Sessions {
    port: Weak<UdpSocket>,
    stop: CancellationToken,
    by_caller: Rc<RefCell<HashMap<SocketAddr, mpsc::Sender<Bytes>>>>,
}

struct Session {
    port: Weak<UdpSocket>,
    caller: SocketAddr,
    downstream: Rc<Downstream>,
    upstream: udp::Upstream,
}

impl Sessions {
    pub fn new(port: &Rc<UdpSocket>, stop: CancellationToken) -> Sessions {
        Sessions { port: Rc::downgrade(port), stop, by_caller: Rc::default() }
    }

    pub fn relay(&self, datagram: Bytes, caller: SocketAddr, frontend: &Arc<Frontend>, destination: &Arc<Destination>) {
        let mut by_caller = self.by_caller.borrow_mut();
        let session = by_caller.entry(caller).or_insert_with(|| {
            let ((sender, datagrams), port, sessions) =
                (mpsc::channel(BACKLOG), self.port.clone(), self.by_caller.clone());
            let peer = (caller.ip().to_canonical(), caller.port()).into();
            let downstream = Downstream::new(frontend.clone(), destination.clone(), peer, None);
            tokio::task::spawn_local(self.stop.clone().run_until_cancelled_owned(async move {
                if let Ok(upstream) = downstream.connect_udp().await {
                    Rc::new(Session { port, caller, downstream, upstream }).run(datagrams).await;
                }
                sessions.borrow_mut().remove(&caller);
            }));
            sender
        });
        if session.try_send(datagram).is_err() {
            destination.report("listener", "datagrams come faster than they can be passed on, so some are dropped");
        }
    }
}

impl Session {
    /// Ends after a silence, and when the proxy's upstream has changed.
    async fn run(self: Rc<Self>, mut datagrams: mpsc::Receiver<Bytes>) {
        let destination = &self.downstream.destination;
        let upstream = self.downstream.upstream();
        while Arc::ptr_eq(&upstream, &self.downstream.upstream()) || !datagrams.is_empty() {
            tokio::select! {
                Some(datagram) = datagrams.recv() => self.pass(Stage::Request, datagram),
                _ = self.upstream.socket.ready(tokio::io::Interest::READABLE | tokio::io::Interest::ERROR) => {
                    let mut reply = Vec::with_capacity(MAX_DATAGRAM);
                    match self.upstream.try_receive(&mut reply) {
                        Ok(_) if destination.outage().is_none() => self.pass(Stage::Response, Bytes::copy_from_slice(&reply)),
                        Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                            let error = DialError::Connect(error);
                            destination.report(error.cause(), error);
                        }
                        _ => {}
                    }
                    tokio::task::consume_budget().await;
                }
                () = tokio::time::sleep(IDLE_TIME) => if Rc::strong_count(&self) == 1 { return },
            }
        }
    }

    fn pass(self: &Rc<Self>, stage: Stage, datagram: Bytes) {
        let (snapshot, now) = (self.downstream.destination.snapshot.load(), Instant::now());
        let traffic = Traffic { protocol: Protocol::Udp, ..self.downstream.traffic() };
        let (exchange, chain) = (
            ExchangeGuard::new(&self.downstream, &snapshot, &traffic, now),
            snapshot.rules.for_datagram(&traffic, stage, now),
        );
        if chain.is_clear() {
            return exchange.settle(self.send(stage, &datagram));
        }
        if !buffer::has_room() {
            exchange.settle(Outcome::Injected);
            return self
                .downstream
                .destination
                .report("listener", "delayed datagrams fill --max-buffer, so further ones are dropped");
        }
        let (session, mut charge) = (self.clone(), Charge::default());
        charge.set(datagram.len() + OVERHEAD);
        tokio::task::spawn_local(async move {
            let passed = pass(chain, datagram, &exchange).await.ok().flatten();
            exchange.settle(passed.map_or(Outcome::Injected, |datagram| session.send(stage, &datagram)));
            drop(charge);
        });
    }

    fn send(&self, stage: Stage, datagram: &[u8]) -> Outcome {
        // Through the raw socket, since the runtime learns only at its next turn that a new one can be written to.
        let to_upstream = || socket2::SockRef::from(&self.upstream.socket).send(datagram);
        let is_sent = match (stage, self.port.upgrade()) {
            // A send may fail only to report what became of an earlier one.
            (Stage::Request, _) => to_upstream().or_else(|_| to_upstream()).is_ok(),
            (_, port) => {
                self.downstream.destination.meter.response_bytes.inc_by(datagram.len() as u64);
                port.is_some_and(|port| socket2::SockRef::from(&*port).send_to(datagram, &self.caller.into()).is_ok())
            }
        };
        if is_sent { Outcome::Forwarded } else { Outcome::UpstreamError }
    }
}
