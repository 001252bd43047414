//! Raw TCP, and the tunnel that follows an HTTP upgrade.

mod pipe;
#[cfg(test)]
mod tests;
mod turns;

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pipe::{Ends, Pipe};
use tokio::time::{Sleep, sleep};
use turns::Turns;

use crate::fault::{Abort, Blame, FaultChain, Hold};
use crate::net::timer::Alarm;
use crate::net::{End, Instant, Socket};
use crate::relay::connection::{Connection, PARTING_TIME};
use crate::relay::{Side, finish};
use crate::spec::{Ending, Scope};

/// While draining, a connection that has been quiet for this long is closed.
pub const QUIET: Duration = Duration::from_millis(500);

pub async fn serve(connection: &Connection) -> End {
    let mut turns = Turns::new(&connection.downstream);
    match Box::pin(dial_or_count(connection, &mut turns)).await {
        Ok(upstream) => relay(connection, upstream, turns).await,
        Err(end) => end,
    }
}

/// Connects to the upstream for another protocol, and counts a failure as raw TCP does.
pub async fn connect(connection: &Connection) -> Result<Socket, End> {
    dial_or_count(connection, &mut Turns::without_rules(&connection.downstream, Default::default())).await
}

/// Goes on with a connection that another protocol cannot read. `has_rules` is false if that would spare it too.
pub async fn take_over(connection: &Connection, upstream: Socket, has_rules: bool) -> End {
    let downstream = &connection.downstream;
    let turns =
        if has_rules { Turns::midway(downstream) } else { Turns::without_rules(downstream, Default::default()) };
    relay(connection, upstream, turns).await
}

async fn dial_or_count(connection: &Connection, turns: &mut Turns) -> Result<Socket, End> {
    dial(connection, turns).await.map_err(|abort| {
        turns.fail_to_start(&abort);
        End::Reset
    })
}

/// Relays an upgraded connection through the faults that fired on its handshake.
pub async fn tunnel(connection: &Connection, upstream: Socket, chains: [FaultChain; 2]) -> End {
    connection.downstream.is_tunnel.set(true);
    relay(connection, upstream, Turns::without_rules(&connection.downstream, chains)).await
}

async fn dial(Connection { downstream, socket }: &Connection, turns: &mut Turns) -> Result<Socket, Abort> {
    let (upstream, agreed) = (downstream.upstream(), socket.protocol());
    let offer: Vec<&[u8]> = agreed.iter().map(Vec::as_slice).collect();
    let offers = [&offer[..]];
    let mut connect = std::pin::pin!(downstream.connect(&upstream, &offers));
    let (mut patience_ends, mut alarm) = (None, Alarm::default());
    poll_fn(|cx| {
        let connected = connect.as_mut().poll(cx);
        if connected.is_pending() {
            turns.notice_new_rules();
            let had_spoken = socket.has_unread();
            let gone = socket.poll_gone(cx);
            if !had_spoken && socket.has_unread() {
                let _ = socket.poll_peek(cx, |bytes| Some(turns.note_read(Side::Request, bytes)));
            }
            if gone == Poll::Ready(End::Fin) && turns.note_caller_fin() {
                patience_ends = Some(Instant::now() + PARTING_TIME);
            }
            if gone == Poll::Ready(End::Reset) || patience_ends.is_some_and(|end| alarm.poll_until(cx, end).is_ready())
            {
                return Poll::Ready(Err(left(End::Reset)));
            }
            return turns.poll_timeout(cx, false).map(Err);
        }
        connected
    })
    .await
}

async fn relay(connection: &Connection, upstream: Socket, turns: Turns) -> End {
    let mut relay = Relay { connection, upstream, pipes: Default::default(), turns, quiet_until: None };
    let result = poll_fn(|cx| relay.poll(cx)).await;
    let Relay { upstream, mut turns, .. } = relay;
    let Err(abort) = result else { return End::Fin };
    turns.note_abort(&abort);
    let end = abort.ending.end();
    match abort.blame {
        Blame::Upstream(_) => {}
        Blame::Caller if end == End::Fin => upstream.abandon(end),
        _ => finish(upstream, end),
    }
    end
}

struct Relay<'a> {
    connection: &'a Connection,
    upstream: Socket,
    pipes: [Pipe; 2],
    turns: Turns,
    quiet_until: Option<Pin<Box<Sleep>>>,
}

impl Relay<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Abort>> {
        self.turns.notice_new_rules();
        let (downstream, [request, response]) = (&self.connection.socket, &mut self.pipes);
        let sent = request.poll(
            cx,
            &Ends { side: Side::Request, from: downstream, to: &self.upstream, on_reset: &|| left(End::Reset) },
            &mut self.turns,
        )?;
        let lost = || self.connection.downstream.destination.upstream_closed(&self.upstream, Scope::Connection);
        let received = response.poll(
            cx,
            &Ends { side: Side::Response, from: &self.upstream, to: downstream, on_reset: &lost },
            &mut self.turns,
        )?;
        // A peer that is gone gets its last words through if it can, and then the other must learn that it is writing to nobody.
        if request.has_failed() && (received.is_ready() || response.is_blocked()) {
            downstream.abandon(End::Reset);
            return Poll::Ready(Err(lost()));
        }
        if response.has_failed() && (sent.is_ready() || request.is_blocked()) {
            return Poll::Ready(Err(left(End::Reset)));
        }
        if sent.is_ready() && received.is_ready() {
            return Poll::Ready(Ok(()));
        }

        let hold = self.turns.note_hold(cx.waker());
        if let Poll::Ready(timed_out) = self.turns.poll_timeout(cx, request.is_blocked()) {
            return Poll::Ready(Err(timed_out));
        }
        let gone = match hold {
            Hold::Free if !request.is_blocked() => {
                downstream.peer_end().filter(|end| *end == End::Fin).map_or(Poll::Pending, Poll::Ready)
            }
            Hold::Free => downstream.poll_hangup(cx),
            _ => downstream.poll_gone(cx),
        };
        match gone {
            // Behind bytes that are still on their way, it says nothing about how long the caller would wait.
            Poll::Ready(End::Fin)
                if !matches!(hold, Hold::Stopped(_)) && (request.is_blocked() || downstream.has_unread()) => {}
            Poll::Ready(End::Fin) if !matches!(hold, Hold::Stopped(_)) => drop(self.turns.note_caller_fin()),
            Poll::Ready(end) => return Poll::Ready(Err(left(end))),
            Poll::Pending => {}
        }
        if self.connection.downstream.is_draining() { self.poll_quiet(cx).map(Ok) } else { Poll::Pending }
    }

    fn poll_quiet(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_moved = self.pipes.iter_mut().map(Pipe::take_activity).filter(|moved| *moved).count() > 0;
        if has_moved || !self.connection.downstream.is_idle() || self.pipes.iter().any(Pipe::is_blocked) {
            self.quiet_until = None;
        }
        match self.connection.downstream.is_idle() {
            true => self.quiet_until.get_or_insert_with(|| Box::pin(sleep(QUIET))).as_mut().poll(cx),
            false => Poll::Pending,
        }
    }
}

fn left(end: End) -> Abort {
    Abort { ending: Ending::like(end, Scope::Connection), blame: Blame::Caller }
}
