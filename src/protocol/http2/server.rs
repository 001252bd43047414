//! Toward an HTTP/2 caller.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::server::{Builder, Connection, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use tokio::io::AsyncWriteExt;

use super::frames::{Frames, Io, Role};
use super::shared::Shared;
use super::{DATA_FRAME_BUDGET, Http2Connection, MAX_STREAMS, body, window};
use crate::fault::{Abort, Blame, Body, Hold, Source};
use crate::net::End;
use crate::protocol::http::{GARBAGE, MAX_HEAD_SIZE, ResponseBody, Upstreams, answer, translate};
use crate::relay::downstream::Downstream;
use crate::relay::{connection, outcome_of};
use crate::spec::{Ending, Scope};

struct Session {
    /// The upstream connections that have been passed the caller's PING, and have yet to answer.
    pinged: RefCell<Option<Vec<Rc<Http2Connection>>>>,
    shared: Rc<Shared>,
    upstreams: Rc<Upstreams>,
    /// A break that takes the whole connection.
    fatal: Cell<Option<Abort>>,
}

pub async fn serve(connection::Connection { downstream, socket }: &connection::Connection) -> End {
    let frames = Frames::new(socket.clone(), Role::Server);
    let handshake = Builder::new()
        .initial_window_size(window::AS_H2_SEES_IT)
        .initial_connection_window_size(window::CONNECTION)
        .max_header_list_size(MAX_HEAD_SIZE as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .max_concurrent_reset_streams(MAX_STREAMS as usize)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .max_local_error_reset_streams(None)
        .data_frame_budget(DATA_FRAME_BUDGET)
        .handshake(Io(frames.clone()));
    let Ok(mut connection) = Box::pin(handshake).await.inspect_err(|error| report(downstream, error)) else {
        return End::Fin;
    };
    let session = Session {
        pinged: RefCell::default(),
        shared: Shared::new(frames),
        upstreams: Upstreams::new(downstream, true),
        fatal: Cell::default(),
    };
    let Some(fatal) = session.run(&mut connection).await else { return End::Fin };
    if goaway_for(&fatal).is_some() {
        let _ = poll_fn(|cx| connection.poll_closed(cx)).await;
        return End::Fin;
    }
    if matches!(fatal.ending, Ending::Garbage) {
        let _ = socket.clone().write_all(GARBAGE).await;
    }
    fatal.ending.end()
}

fn report(downstream: &Downstream, error: &h2::Error) {
    if error.is_library() {
        downstream
            .destination
            .report("malformed_request", format_args!("the caller {} broke HTTP/2: {error}", downstream.peer));
    }
}

fn goaway_for(fatal: &Abort) -> Option<Reason> {
    match (&fatal.ending, &fatal.blame) {
        (Ending::Reset { code, .. }, _) => *code,
        (Ending::Close(_), Blame::Rule(_)) => Some(Reason::NO_ERROR),
        _ => None,
    }
}

impl Session {
    /// Returns the break that ended the connection, if one did.
    async fn run(&self, connection: &mut Connection<Io, Bytes>) -> Option<Abort> {
        let downstream = &self.upstreams.downstream;
        let (mut streams, mut is_silent, mut is_closing) = (FuturesUnordered::new(), false, false);
        poll_fn(|cx| {
            loop {
                while let Poll::Ready(Some(_)) = streams.poll_next_unpin(cx) {}
                if let Some(fatal) = self.fatal.take() {
                    downstream.fate.set(outcome_of(&fatal.blame));
                    // Before the streams are dropped, which would queue a reset for each.
                    goaway_for(&fatal).inspect(|reason| connection.abrupt_shutdown(*reason));
                    return Poll::Ready(Some(fatal));
                }
                let is_hung = downstream.holds.worst() == Hold::Stopped(Scope::Connection);
                if is_hung && is_silent {
                    return self.shared.frames.socket.poll_gone(cx).map(|_| None);
                }
                if downstream.is_draining() && !std::mem::replace(&mut is_closing, true) {
                    connection.graceful_shutdown();
                }
                let before = streams.len();
                if self
                    .accept_all(connection, cx, |request, responder| streams.push(self.receive(request, responder)))
                    .is_ready()
                {
                    return Poll::Ready(None);
                }
                // The bytes that came before a hang must still go out.
                is_silent = self.shared.after_poll() && is_hung;
                let has_news = self.shared.frames.holds_pongs() && self.poll_pongs(cx).is_ready();
                if streams.len() == before && !is_silent && !has_news {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// A PING is answered once the upstream has answered one, so that the caller's keepalive finds a frozen upstream.
    fn poll_pongs(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut pinged = self.pinged.borrow_mut();
        if pinged.is_none() {
            *pinged = self.upstreams.ping(self.shared.frames.has_sent_data.take());
        }
        pinged
            .iter_mut()
            .for_each(|connections| connections.retain(|connection| connection.poll_pong(cx).is_pending()));
        if pinged.take_if(|connections| connections.is_empty()).is_none() {
            return Poll::Pending;
        }
        self.shared.frames.release_pongs();
        Poll::Ready(())
    }

    /// Ready once the connection has ended.
    fn accept_all(
        &self,
        connection: &mut Connection<Io, Bytes>,
        cx: &mut Context<'_>,
        mut start: impl FnMut(Request<RecvStream>, SendResponse<Bytes>),
    ) -> Poll<()> {
        let downstream = &self.upstreams.downstream;
        self.shared.before_poll(cx.waker());
        while let Poll::Ready(accepted) = connection.poll_accept(cx) {
            let Some(Ok((request, responder))) =
                accepted.map(|accepted| accepted.inspect_err(|error| report(downstream, error)))
            else {
                return Poll::Ready(());
            };
            start(request, responder);
        }
        while self.shared.frames.refusals.get() > 0 {
            self.shared.frames.refusals.update(|count| count - 1);
            let (peer, hint) =
                (downstream.peer, "HTTP/2 needs `<`, `>`, `\"` and backticks in a target to be percent-encoded");
            downstream
                .destination
                .report("malformed_request", format_args!("the caller {peer} sent a malformed request ({hint})"));
        }
        Poll::Pending
    }

    fn receive(
        &self,
        request: Request<RecvStream>,
        responder: SendResponse<Bytes>,
    ) -> impl Future<Output = Option<()>> {
        let (head, stream) = request.into_parts();
        let left = |_| Abort {
            ending: Ending::Reset { scope: Scope::Stream, code: Some(Reason::CANCEL) },
            blame: Blame::Caller,
        };
        let body = body::receive(stream, &head.headers, (&self.shared, Default::default()), left);
        // One without a length may never end.
        let body =
            if !body.is_end() && head.headers.contains_key(CONTENT_LENGTH) { body.through(body::Drain) } else { body };
        self.respond(Box::new(head), body, RefCell::new(responder))
    }

    async fn respond(&self, head: Box<Parts>, body: Body, responder: RefCell<SendResponse<Bytes>>) -> Option<()> {
        if head.method == Method::CONNECT {
            let refusal =
                Response::builder().status(StatusCode::NOT_IMPLEMENTED).header("x-tarpit-error", "connect_over_http2");
            return responder.borrow_mut().send_response(refusal.body(()).ok()?, true).ok().map(drop);
        }
        let started = {
            let interim = |mut interim: Response<()>| {
                translate::strip_connection_headers(interim.headers_mut());
                let _ = responder.borrow_mut().send_informational(interim);
            };
            let mut answering = pin!(answer(&self.upstreams, head, body, &interim));
            // The reset is looked at first, so that a held request whose caller has left is never forwarded.
            let answered = poll_fn(|cx| {
                let has_left = responder.borrow_mut().poll_reset(cx).is_ready();
                if has_left { Poll::Ready(None) } else { answering.as_mut().poll(cx).map(Some) }
            });
            answered.await?.map(|response| send_head(response, &mut responder.borrow_mut()))
        };
        let abort = match started {
            Ok(body) => {
                let (mut answer, mut stream) = body?;
                let (exchange, mut sending) =
                    (answer.exchange(), pin!(body::send(&mut answer, &mut stream, &self.shared)));
                // The body is left alone while the caller does not read, so a timeout guard could not end it.
                let sent = poll_fn(|cx| match sending.as_mut().poll(cx) {
                    Poll::Pending if !exchange.is_settled() || self.shared.frames.socket.is_write_blocked() => {
                        exchange.poll_deadline(cx).map(Some)
                    }
                    polled => polled,
                });
                sent.await?
            }
            Err(abort) => abort,
        };
        match abort.ending {
            Ending::Reset { scope: Scope::Connection, .. } | Ending::Close(Scope::Connection) | Ending::Garbage => {
                self.shared.flushed().await;
                self.fatal.set(Some(abort));
                // Dropping the stream would reset it, ahead of the connection's own end.
                pending().await
            }
            Ending::Reset { code: Some(reason), .. } => {
                self.shared.frames.refusals.update(|count| count - i32::from(reason == Reason::PROTOCOL_ERROR));
                responder.borrow_mut().send_reset(reason);
            }
            _ => responder.borrow_mut().send_reset(Reason::INTERNAL_ERROR),
        }
        Some(())
    }
}

/// Returns the body and its stream, if there is more to send.
fn send_head(
    response: Response<ResponseBody>,
    responder: &mut SendResponse<Bytes>,
) -> Option<(ResponseBody, SendStream<Bytes>)> {
    let (mut head, answer) = response.into_parts();
    if std::mem::replace(&mut head.version, Version::HTTP_2) != Version::HTTP_2 {
        translate::strip_connection_headers(&mut head.headers);
    }
    if head.status == StatusCode::NO_CONTENT {
        // HTTP/1 ignores a length here, but HTTP/2 takes it for a missing body.
        head.headers.remove(CONTENT_LENGTH);
    }
    let is_end = answer.is_end();
    let stream = responder.send_response(Response::from_parts(head, ()), is_end).ok()?;
    (!is_end).then_some((answer, stream))
}
