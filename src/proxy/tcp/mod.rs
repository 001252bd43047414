//! Raw TCP, and the tunnel that follows an HTTP upgrade.

mod pipe;
mod turns;

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pipe::{Ends, Pipe};
use tokio::time::{Sleep, sleep};
use turns::Turns;

use super::connection::{Connection, PARTING_TIME};
use super::exchange::Side;
use super::upstream;
use crate::fault::{Blame, Break, Ending, Hold, Lane, Scope};
use crate::net::timer::Alarm;
use crate::net::{End, Instant, Socket};

/// While draining, a connection that has been quiet for this long is closed.
const QUIET: Duration = Duration::from_millis(500);

pub async fn serve(connection: &Connection) -> End {
    let mut turns = Turns::new(&connection.caller);
    match Box::pin(dial(connection, &mut turns)).await {
        Ok(upstream) => relay(connection, upstream, turns).await,
        Err(broken) => {
            turns.fail_to_start(&broken);
            End::Reset
        }
    }
}

/// Relays an upgraded connection through the faults that fired on its handshake.
pub async fn tunnel(connection: &Connection, upstream: Socket, lanes: [Lane; 2]) -> End {
    relay(connection, upstream, Turns::without_rules(&connection.caller, lanes)).await
}

async fn dial(Connection { caller, socket }: &Connection, turns: &mut Turns) -> Result<Socket, Break> {
    let (upstream, agreed) = (caller.proxy.setup.load().upstream.clone(), socket.protocol());
    let offer: Vec<&[u8]> = agreed.iter().map(Vec::as_slice).collect();
    let offers = [&offer[..]];
    let mut connect = std::pin::pin!(upstream.connect(&caller.proxy, &offers));
    let (mut patience_ends, mut alarm) = (None, Alarm::default());
    poll_fn(|cx| {
        let connected = connect.as_mut().poll(cx);
        if connected.is_pending() {
            turns.notice_new_rules();
            let had_spoken = socket.has_unread();
            let gone = socket.poll_gone(cx);
            if !had_spoken && socket.has_unread() {
                turns.note_read(Side::Request);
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
    let Err(broken) = result else { return End::Fin };
    turns.note_broken(&broken);
    let end = broken.ending.end();
    match broken.blame {
        Blame::Upstream(_) => {}
        Blame::Caller if end == End::Fin => upstream.abandon(end),
        _ => upstream::finish(upstream, end),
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
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Break>> {
        self.turns.notice_new_rules();
        let (caller, [request, response]) = (&self.connection.socket, &mut self.pipes);
        let sent = request.poll(
            cx,
            &Ends { side: Side::Request, from: caller, to: &self.upstream, on_reset: &|| left(End::Reset) },
            &mut self.turns,
        )?;
        let lost = || upstream::loss(&self.connection.caller.proxy, &self.upstream, Scope::Connection);
        let received = response.poll(
            cx,
            &Ends { side: Side::Response, from: &self.upstream, to: caller, on_reset: &lost },
            &mut self.turns,
        )?;
        // A peer that is gone gets its last words through if it can, and then the other must learn that it is writing to nobody.
        if request.has_failed() && (received.is_ready() || response.is_blocked()) {
            caller.abandon(End::Reset);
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
                caller.peer_end().filter(|end| *end == End::Fin).map_or(Poll::Pending, Poll::Ready)
            }
            Hold::Free => caller.poll_hangup(cx),
            _ => caller.poll_gone(cx),
        };
        match gone {
            // Behind bytes that are still on their way, it says nothing about how long the caller would wait.
            Poll::Ready(End::Fin)
                if !matches!(hold, Hold::Stopped(_)) && (request.is_blocked() || caller.has_unread()) => {}
            Poll::Ready(End::Fin) if !matches!(hold, Hold::Stopped(_)) => drop(self.turns.note_caller_fin()),
            Poll::Ready(end) => return Poll::Ready(Err(left(end))),
            Poll::Pending => {}
        }
        if self.connection.caller.is_draining() { self.poll_quiet(cx).map(Ok) } else { Poll::Pending }
    }

    fn poll_quiet(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_moved = self.pipes.iter_mut().map(Pipe::take_activity).filter(|moved| *moved).count() > 0;
        if has_moved || !self.connection.caller.is_idle() || self.pipes.iter().any(Pipe::is_blocked) {
            self.quiet_until = None;
        }
        match self.connection.caller.is_idle() {
            true => self.quiet_until.get_or_insert_with(|| Box::pin(sleep(QUIET))).as_mut().poll(cx),
            false => Poll::Pending,
        }
    }
}

fn left(end: End) -> Break {
    Break { ending: Ending::like(end, Scope::Connection), blame: Blame::Caller }
}
