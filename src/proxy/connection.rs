//! The life of an accepted connection: faults at `accept`, TLS, the choice of protocol, and the end.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::caller::Caller;
use super::exchange::Open;
use super::hold::Holder;
use super::trace::Event;
use super::{Proxy, http, tcp};
use crate::fault::{Hold, Item, Lane, Outage, Protocol};
use crate::metrics::Outcome;
use crate::net::{self, Accepted, End, Instant, Socket};
use crate::rule::Traffic;

/// A FIN this soon after the caller's bytes is a half-close or a goodbye. A later one is a caller who stopped waiting.
pub const PROMPT_FIN: Duration = Duration::from_millis(20);
/// A caller who has probably left may only have half-closed, so its work goes on for this much longer.
pub const PARTING_TIME: Duration = Duration::from_secs(5);

pub fn start(accepted: Accepted, proxy: Arc<Proxy>) {
    let peer = accepted.peer;
    match accepted.into_socket() {
        Ok(socket) => {
            // Drawn here, so that connections on one worker draw in the order in which they arrived.
            let lane = proxy.setup.load().rules.for_accept(&Traffic::connection(peer.ip()), Instant::now());
            tokio::task::spawn_local(supervise(Connection::new(Caller::new(proxy, peer), socket), lane));
        }
        Err(error) => proxy.report("listener", format_args!("cannot take a connection: {error}")),
    }
}

/// Counted as open until it is dropped.
pub struct Connection {
    pub caller: Rc<Caller>,
    pub socket: Socket,
}

impl Connection {
    fn new(caller: Rc<Caller>, socket: Socket) -> Connection {
        caller.proxy.meter.connections.inc();
        caller.trace(|| Event::Connected);
        Connection { caller, socket }
    }

    /// Whether the caller's first bytes are `prefix`. `None` if it closes, or is told to, without a word.
    pub async fn begins_with(&self, prefix: &[u8]) -> Option<bool> {
        poll_fn(|cx| match self.socket.poll_starts_with(cx, prefix) {
            Poll::Pending if self.caller.is_draining() => Poll::Ready(None),
            polled => polled.map(|agrees| self.socket.has_unread().then_some(agrees)),
        })
        .await
    }

    fn count_traffic(&self) {
        let ((read, written), meter) = (self.socket.take_traffic(), &self.caller.proxy.meter);
        for (bytes, counter) in [(read, &meter.request_bytes), (written, &meter.response_bytes)] {
            if bytes > 0 {
                counter.inc_by(bytes);
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.count_traffic();
        self.caller.proxy.meter.connections.dec();
    }
}

/// Runs the connection, except while an outage forbids it.
async fn supervise(connection: Connection, at_accept: Lane) {
    let Connection { caller, socket } = &connection;
    let mut work = pin!(async {
        let end = serve(&connection, at_accept).await.unwrap_or_else(|end| end);
        Box::pin(socket.finish(end)).await;
    });
    let (mut is_silenced, mut has_left) = (false, false);
    poll_fn(|cx| {
        caller.set_waker(cx.waker());
        if is_silenced != (caller.outage() == Some(Outage::Blackhole)) {
            is_silenced = !is_silenced;
            socket.drop_packets(is_silenced);
        }
        let polled = match caller.cut() {
            None if is_silenced => socket.poll_gone(cx).map(drop),
            None => work.as_mut().poll(cx),
            Some(end) => {
                caller.fate.set(Outcome::Injected);
                socket.abandon(end);
                Poll::Ready(())
            }
        };
        connection.count_traffic();
        if socket.peer_end().is_some() && !std::mem::replace(&mut has_left, true) {
            caller.trace(|| Event::Left);
        }
        polled
    })
    .await;
    net::memory::release_when_quiet();
}

/// Either way, says how the connection is to end. Each stage is boxed, so that only the current one takes memory.
async fn serve(connection: &Connection, at_accept: Lane) -> Result<End, End> {
    if !at_accept.is_clear() {
        Box::pin(pass_accept(connection, at_accept)).await?;
    }
    let protocol = {
        let setup = connection.caller.proxy.setup();
        if let Some(config) = &setup.tls {
            Box::pin(handshake(connection, config.clone())).await?;
        }
        setup.protocol()
    };
    Ok(match protocol {
        Protocol::Tcp => Box::pin(tcp::serve(connection)).await,
        Protocol::Http => http::serve(connection).await,
    })
}

async fn pass_accept(Connection { caller, socket }: &Connection, mut lane: Lane) -> Result<(), End> {
    let (setup, since) = (caller.proxy.setup(), Instant::now());
    let is_tcp = setup.protocol() == Protocol::Tcp;
    let open = Open::new(caller, &setup, &Traffic::connection(caller.peer.ip()), since);
    let (mut holder, mut arrival) = (Holder::new(&open), Some(Item::Head));
    drop(setup);
    poll_fn(|cx| {
        let passed = lane.poll(cx, &mut arrival, &|firing| open.note_fired(firing));
        if let Poll::Ready(Item::Broken(broken)) = passed {
            open.settle(Outcome::Injected);
            return Poll::Ready(Err(broken.ending.end()));
        }
        holder.set(lane.hold(), cx.waker());
        match socket.poll_gone(cx) {
            // A half-closed TCP client is still waiting for its reply.
            Poll::Ready(End::Fin) if is_tcp && !matches!(lane.hold(), Hold::Stopped(_)) => passed.map(|_| Ok(())),
            Poll::Ready(end) => Poll::Ready(Err(end)),
            Poll::Pending => passed.map(|_| Ok(())),
        }
    })
    .await?;
    drop(holder);
    open.discard();
    caller.held_at_accept.set(socket.has_unread().then(|| (since, Instant::now())));
    Ok(())
}

async fn handshake(connection: &Connection, config: Arc<rustls::ServerConfig>) -> Result<(), End> {
    let Connection { caller, socket } = connection;
    // A probe that connects and closes has not failed at anything.
    connection.begins_with(b"\x16").await.ok_or(End::Fin)?;
    socket.accept_tls(config).await.map_err(|error| {
        let error = net::tls::explain(&error);
        caller
            .proxy
            .report("caller_tls", format_args!("the TLS handshake with the caller {} failed: {error}", caller.peer));
        End::Fin
    })
}
