//! The life of an accepted connection: faults at `accept`, TLS, the choice of protocol, and the end.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use super::caller::Caller;
use super::exchange::{Holder, Open};
use super::{Proxy, http, tcp};
use crate::fault::{Hold, Item, Lane, Outage, Protocol};
use crate::metrics::Outcome;
use crate::net::{Accepted, End, Instant};
use crate::rule::Traffic;

pub fn start(accepted: Accepted, proxy: Arc<Proxy>) {
    let peer = accepted.peer;
    match accepted.into_socket() {
        Ok(socket) => {
            // Drawn here, so that connections on one worker draw in the order in which they arrived.
            let lane = proxy.setup.load().rules.for_accept(&Traffic::connection(peer.ip()), Instant::now());
            tokio::task::spawn_local(supervise(Caller::new(proxy, socket, peer), lane));
        }
        Err(error) => proxy.report("listener", format_args!("cannot take a connection: {error}")),
    }
}

/// Runs the connection, except while an outage forbids it.
async fn supervise(caller: Rc<Caller>, at_accept: Lane) {
    let mut work = pin!(async {
        let end = serve(&caller, at_accept).await.unwrap_or_else(|end| end);
        Box::pin(caller.socket.finish(end)).await;
    });
    poll_fn(|cx| {
        caller.set_waker(cx.waker());
        let polled = match caller.cut() {
            None if caller.outage() == Some(Outage::Blackhole) => caller.socket.poll_gone(cx).map(drop),
            None => work.as_mut().poll(cx),
            Some(end) => {
                caller.fate.set(Outcome::Injected);
                caller.socket.abandon(end);
                Poll::Ready(())
            }
        };
        caller.count_traffic();
        polled
    })
    .await;
}

/// Either way, says how the connection is to end. Each stage is boxed, so that only the current one takes memory.
async fn serve(caller: &Rc<Caller>, at_accept: Lane) -> Result<End, End> {
    if !at_accept.is_clear() {
        Box::pin(pass_accept(caller, at_accept)).await?;
    }
    let protocol = {
        let setup = caller.proxy.setup();
        if let Some(config) = &setup.tls {
            Box::pin(handshake(caller, config.clone())).await?;
        }
        setup.protocol()
    };
    Ok(match protocol {
        Protocol::Tcp => Box::pin(tcp::serve(caller)).await,
        Protocol::Http => http::serve(caller).await,
    })
}

async fn pass_accept(caller: &Rc<Caller>, mut lane: Lane) -> Result<(), End> {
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
        match caller.socket.poll_gone(cx) {
            // A half-closed TCP client is still waiting for its reply.
            Poll::Ready(End::Fin) if is_tcp && !matches!(lane.hold(), Hold::Stopped(_)) => passed.map(|_| Ok(())),
            Poll::Ready(end) => Poll::Ready(Err(end)),
            Poll::Pending => passed.map(|_| Ok(())),
        }
    })
    .await?;
    drop(holder);
    open.discard();
    caller.held_at_accept.set(caller.socket.has_unread().then(|| (since, Instant::now())));
    Ok(())
}

async fn handshake(caller: &Caller, config: Arc<rustls::ServerConfig>) -> Result<(), End> {
    // A probe that connects and closes has not failed at anything.
    caller.begins_with(b"\x16").await.ok_or(End::Fin)?;
    caller.socket.accept_tls(config).await.map_err(|error| {
        caller
            .proxy
            .report("caller_tls", format_args!("the TLS handshake with the caller {} failed: {error}", caller.peer));
        End::Fin
    })
}
