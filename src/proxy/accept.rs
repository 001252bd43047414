//! The life of an accepted connection: faults at `accept`, TLS, the choice of protocol, and the end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use crate::fault::{FaultChain, Hold, Item};
use crate::metrics::Outcome;
use crate::net;
use crate::net::{Accepted, End, Instant};
use crate::relay::TenureWatch;
use crate::relay::downstream::{Downstream, Frontend};
use crate::relay::{Connection, Destination, Event, ExchangeGuard, Holder};
use crate::spec::{Outage, Protocol};

pub fn start(destination: Arc<Destination>, frontend: Arc<Frontend>, accepted: Accepted) {
    let peer = accepted.peer;
    match accepted.into_socket() {
        Ok(socket) => {
            let connection = Connection::new(Downstream::new(frontend, destination, peer, None), socket);
            // Drawn here, so that connections on one worker draw in the order in which they arrived.
            let at_accept = draw_at_accept(&connection.downstream);
            tokio::task::spawn_local(async move {
                supervise(&connection, || async {
                    Err::<(), _>(serve(&connection, at_accept).await.unwrap_or_else(|end| end))
                })
                .await
            });
        }
        Err(error) => destination.report("listener", format_args!("cannot take a connection: {error}")),
    }
}

pub fn draw_at_accept(downstream: &Downstream) -> FaultChain {
    downstream.destination.snapshot.load().rules.for_accept(&downstream.traffic(), Instant::now())
}

/// Runs `work`, except while an outage forbids it. If `work` gives a value, the connection is still open. Otherwise it
/// has been ended.
pub async fn supervise<T, F: Future<Output = Result<T, End>>>(
    connection: &Connection,
    work: impl FnOnce() -> F,
) -> Option<T> {
    let Connection { downstream, socket } = connection;
    let mut work = pin!(async {
        let end = match work().await {
            Ok(value) => return Some(value),
            Err(end) => end,
        };
        Box::pin(socket.finish(end)).await;
        None
    });
    let (mut is_silenced, mut has_left, mut tenure) = (false, false, TenureWatch::default());
    let result = poll_fn(|cx| {
        downstream.set_waker(cx.waker());
        let aged_out = tenure.poll(cx, downstream);
        if is_silenced != (downstream.outage() == Some(Outage::Blackhole)) {
            is_silenced = !is_silenced;
            socket.drop_packets(is_silenced);
        }
        let polled = match if let Poll::Ready(end) = aged_out { Some(end) } else { downstream.cut() } {
            None if is_silenced => socket.poll_gone(cx).map(|_| None),
            None => work.as_mut().poll(cx),
            Some(end) => {
                downstream.fate.set(Outcome::Injected);
                socket.abandon(end);
                Poll::Ready(None)
            }
        };
        connection.count_traffic();
        if socket.peer_end().is_some() && !std::mem::replace(&mut has_left, true) {
            downstream.trace(|| Event::Left);
        }
        polled
    })
    .await;
    net::memory::release_when_quiet();
    result
}

/// Either way, says how the connection is to end. Each stage is boxed, so that only the current one takes memory.
async fn serve(connection: &Connection, at_accept: FaultChain) -> Result<End, End> {
    if !at_accept.is_clear() {
        Box::pin(pass_accept(connection, at_accept)).await?;
    }
    let has_inner_tls = || connection.downstream.upstream().config.scheme.has_inner_tls();
    if let Some(config) = connection.downstream.frontend.tls.as_ref().filter(|_| !has_inner_tls()) {
        Box::pin(connection.accept_tls(config.clone())).await?;
    }
    Ok(crate::protocol::serve(connection).await)
}

pub async fn pass_accept(Connection { downstream, socket }: &Connection, mut chain: FaultChain) -> Result<(), End> {
    let (snapshot, since) = (downstream.destination.snapshot(), Instant::now());
    let is_tcp = snapshot.protocol() != Protocol::Http;
    let exchange = ExchangeGuard::new(downstream, &snapshot, &downstream.traffic(), since);
    let (mut holder, mut arrival) = (Holder::new(&exchange), Some(Item::Head));
    drop(snapshot);
    poll_fn(|cx| {
        let passed = chain.poll(cx, &mut arrival, &|firing| exchange.note_fired(firing));
        if let Poll::Ready(Item::Aborted(abort)) = passed {
            exchange.settle(Outcome::Injected);
            return Poll::Ready(Err(abort.ending.end()));
        }
        holder.set(chain.hold(), cx.waker());
        match socket.poll_gone(cx) {
            // A half-closed TCP client is still waiting for its reply.
            Poll::Ready(End::Fin) if is_tcp && !matches!(chain.hold(), Hold::Stopped(_)) => passed.map(|_| Ok(())),
            Poll::Ready(end) => Poll::Ready(Err(end)),
            Poll::Pending => passed.map(|_| Ok(())),
        }
    })
    .await?;
    drop(holder);
    exchange.discard();
    downstream.held_at_accept.set(socket.has_unread().then(|| (since, Instant::now())));
    Ok(())
}
