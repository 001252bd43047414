//! The UDP port of a `dns://` or `udp://` proxy.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use tokio::net::UdpSocket;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::dns;
use super::udp::Sessions;
use crate::net::udp::{self, MAX_DATAGRAM};
use crate::relay::downstream::Downstream;
use crate::relay::{Destination, Frontend};
use crate::spec::Protocol;

/// Beyond this many waiting queries, further ones are dropped, and their resolvers repeat them.
const MAX_QUERIES: usize = 10_000;

/// It runs on its listener's worker. The port is free once this is dropped, whatever is still waiting.
pub struct DatagramPort {
    socket: Rc<UdpSocket>,
    buffer: RefCell<Box<[u8]>>,
    sessions: Sessions,
    is_refusing: Cell<bool>,
    /// Each waiting query has a clone.
    queries: Rc<CancellationToken>,
    _stop: DropGuard,
}

impl DatagramPort {
    pub fn new(socket: std::net::UdpSocket) -> io::Result<DatagramPort> {
        let (socket, stop) = (Rc::new(UdpSocket::from_std(socket)?), CancellationToken::new());
        let (sessions, buffer) = (Sessions::new(&socket, stop.clone()), RefCell::new(vec![0; MAX_DATAGRAM].into()));
        Ok(DatagramPort {
            socket,
            buffer,
            sessions,
            is_refusing: Cell::default(),
            queries: stop.clone().into(),
            _stop: stop.drop_guard(),
        })
    }

    pub fn set_refusing(&self, is_refusing: bool) -> io::Result<()> {
        if self.is_refusing.get() != is_refusing {
            udp::set_refusing(&self.socket, is_refusing)?;
            self.is_refusing.set(is_refusing);
        }
        Ok(())
    }

    pub async fn relay_one(&self, frontend: &Arc<Frontend>, destination: &Arc<Destination>) {
        let _ = self.socket.readable().await;
        tokio::task::consume_budget().await;
        let mut buffer = self.buffer.borrow_mut();
        let Ok((length, caller)) = self.socket.try_recv_from(&mut buffer) else { return };
        if destination.outage().is_some() {
            return;
        }
        destination.meter.request_bytes.inc_by(length as u64);
        let message = Bytes::copy_from_slice(&buffer[..length]);
        if destination.snapshot.load().protocol() == Protocol::Udp {
            return self.sessions.relay(message, caller, frontend, destination);
        }
        if Rc::strong_count(&self.queries) > MAX_QUERIES {
            return destination.report(
                "listener",
                format_args!("over {MAX_QUERIES} queries are waiting, so further ones are dropped"),
            );
        }
        let downstream = Downstream::new(
            frontend.clone(),
            destination.clone(),
            (caller.ip().to_canonical(), caller.port()).into(),
            None,
        );
        let (socket, stop) = (Rc::downgrade(&self.socket), self.queries.clone());
        tokio::task::spawn_local(async move {
            let answer = stop.run_until_cancelled(dns::answer_datagram(&downstream, message)).await??;
            downstream.destination.meter.response_bytes.inc_by(answer.len() as u64);
            socket.upgrade()?.send_to(&answer, caller).await.ok()
        });
    }
}
