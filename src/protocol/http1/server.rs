//! Toward an HTTP/1 caller.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::proxy_client;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;

use super::MAX_HEADERS;
use super::body::{Outgoing, encode, poll_incoming};
use super::departure::Departure;
use super::target::Position;
use super::wire::{Io, Wire};
use crate::fault::{Abort, Blame, Body, FaultChain, Hold, Item, Source};
use crate::net::timer::Alarm;
use crate::net::{End, Instant, memory};
use crate::protocol::http::{GARBAGE, MAX_HEAD_SIZE, ResponseBody, Upstreams, answer, translate};
use crate::protocol::tcp;
use crate::relay::{Connection, Exchange};
use crate::spec::{Ending, Scope};

const SHRINK_AFTER: Duration = Duration::from_millis(100);

struct Session {
    wire: Rc<Wire>,
    upstreams: Rc<Upstreams>,
    upload: Rc<UploadState>,
    /// Set once an upgrade has been answered.
    tunnel_chains: Cell<Option<Box<[FaultChain; 2]>>>,
    /// When the latest request's head was read.
    asked_at: Cell<Instant>,
    departure: RefCell<Option<Box<Departure>>>,
    shrinks_at: Cell<Option<Instant>>,
    /// The latest request has no body, and says `Connection: close`.
    is_last_input: Cell<bool>,
}

pub async fn serve(accepted: &Connection) -> End {
    let Connection { downstream, socket } = accepted;
    let session = &Session {
        wire: Wire::new(socket.clone(), false),
        upstreams: Upstreams::new(downstream, false),
        upload: Rc::default(),
        tunnel_chains: Cell::default(),
        asked_at: Cell::new(Instant::now()),
        departure: RefCell::default(),
        shrinks_at: Cell::default(),
        is_last_input: Cell::default(),
    };
    let start_hyper = || {
        Builder::new()
            // We watch for the caller leaving. hyper would take a second read buffer to do it, for each request.
            .half_close(true)
            .preserve_header_case(true)
            .auto_date_header(false)
            .max_headers(MAX_HEADERS)
            .max_header_size(MAX_HEAD_SIZE)
            .max_buf_size(MAX_HEAD_SIZE)
            .serve_connection(Io(session.wire.clone()), service_fn(|request| session.receive(request)))
    };

    let (mut hyper, mut closing, mut shrinking) = (None, None, Alarm::default());
    let proxy_client = downstream.original.as_deref().filter(|original| original.is_proxy_client);
    let result = poll_fn(|cx| {
        loop {
            if hyper.is_none() {
                let has_request = match proxy_client.map(|original| proxy_client::poll_moved_on(cx, socket, original)) {
                    Some(Poll::Ready(true)) => return Poll::Ready(Ok(())),
                    Some(polled) => polled.is_ready(),
                    None => socket.poll_starts_with(cx, b"G").is_ready(),
                };
                if !has_request && !session.is_to_close(cx) {
                    return Poll::Pending;
                }
            }
            let mut connection = Pin::new(hyper.get_or_insert_with(start_hyper));
            session.wire.awaits_input.set(false);
            // Its hang may just have been lifted, and the request of a caller who has left must not move on.
            if matches!(downstream.holds.worst(), Hold::Stopped(_)) {
                session.upload.was_stopped.set(true);
                if socket.has_just_left() {
                    return Poll::Ready(Ok(()));
                }
            }
            if let Poll::Ready(result) = connection.as_mut().poll(cx) {
                return Poll::Ready(result);
            }
            // An upload can outlast an early answer.
            if !downstream.is_idle() || session.upload.is_under_way.get() {
                return if session.poll_deadline(cx).is_ready() {
                    Poll::Ready(Ok(()))
                } else {
                    session.poll_caller_left(cx).map(Ok)
                };
            }
            session.wire.note_idle();
            if closing.is_some() {
                return Poll::Pending;
            }
            // The next request to the gateway has to be looked at before hyper takes it.
            let must_look = proxy_client.is_some() && session.is_between_requests() && !session.is_to_close(cx);
            if must_look || session.poll_shrink(cx, &mut shrinking).is_ready() {
                hyper.take().into_iter().for_each(|hyper| socket.unread(&hyper.into_parts().read_buf));
                continue;
            }
            // The caller shares the fate of its upstream connection.
            closing = Some(ready!(match session.upstreams.poll_lost(cx) {
                Poll::Pending if downstream.is_draining() => Poll::Ready(End::Fin),
                lost => lost,
            }));
            connection.graceful_shutdown();
        }
    })
    .await;
    let unread = hyper.map(|hyper| hyper.into_parts().read_buf).unwrap_or_default();

    if let Some(error) = result.err().filter(hyper::Error::is_parse) {
        let (peer, advice) = (downstream.peer, downstream.destination.tcp_advice());
        downstream
            .destination
            .report("malformed_request", format_args!("the caller {peer} sent a malformed request: {error}{advice}"));
    }
    let ending = session.wire.abort.take().map(|abort| abort.ending);
    if matches!(ending, Some(Ending::Garbage)) {
        session.wire.insert(GARBAGE);
    }
    if socket.peer_end().is_none() {
        let _ = poll_fn(|cx| session.wire.poll_send_inserted(cx)).await;
    }
    match (ending, session.upstreams.tunnel.take().zip(session.tunnel_chains.take())) {
        (Some(ending), _) => ending.end(),
        (None, Some((upstream, chains))) => {
            socket.unread(&{ unread });
            Box::pin(tcp::tunnel(accepted, upstream, *chains)).await
        }
        (None, None) => {
            if session.is_last_input.get() && unread.is_empty() {
                socket.expect_no_more_input();
            }
            closing.unwrap_or(End::Fin)
        }
    }
}

impl Session {
    fn is_to_close(&self, cx: &mut Context<'_>) -> bool {
        self.upstreams.poll_lost(cx).is_ready() || self.upstreams.downstream.is_draining()
    }

    fn is_between_requests(&self) -> bool {
        self.wire.position.get() == Position::Start && self.wire.is_flushed()
    }

    /// hyper keeps the buffers of a large transfer for as long as the connection lives. So once such a connection has
    /// been idle for a moment, hyper is taken off it until the next request. Resolves when that is due.
    fn poll_shrink(&self, cx: &mut Context<'_>, alarm: &mut Alarm) -> Poll<()> {
        if !self.is_between_requests() || !(self.wire.has_grown.get() || self.upstreams.has_grown()) {
            return Poll::Pending;
        }
        let due = self.shrinks_at.get().unwrap_or_else(|| Instant::now() + SHRINK_AFTER);
        self.shrinks_at.set(Some(due));
        ready!(alarm.poll_until(cx, due));
        self.upstreams.shrink();
        memory::release_when_quiet();
        self.wire.has_grown.set(false);
        Poll::Ready(())
    }

    /// hyper leaves an answer's body alone while the caller does not read, so a timeout guard could not end it.
    fn poll_deadline(&self, cx: &mut Context<'_>) -> Poll<()> {
        let blocked =
            self.wire.socket.is_write_blocked().then(|| Exchange::only_one_of(&self.upstreams.downstream)).flatten();
        let abort = ready!(blocked.map_or(Poll::Pending, |exchange| exchange.poll_deadline(cx)));
        self.wire.socket.abandon(abort.ending.end());
        Poll::Ready(())
    }

    /// hyper notices a caller leaving only while it is waiting for more of a request.
    fn poll_caller_left(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (socket, hold, is_uploading) =
            (&self.wire.socket, self.upstreams.downstream.holds.worst(), self.upload.is_under_way.get());
        let end = ready!(match self.wire.awaits_input.get() {
            true => Poll::Pending,
            // Reading ahead of an upload that is moving would only copy it twice.
            false if is_uploading && hold == Hold::Free => socket.poll_hangup(cx),
            false => socket.poll_gone(cx),
        });
        if end == End::Reset || hold > Hold::Queued {
            return Poll::Ready(());
        }
        let waited = || self.asked_at.get().elapsed().min(socket.silence().unwrap_or(Duration::MAX));
        let mut departure = self.departure.borrow_mut();
        let departure = departure.get_or_insert_with(|| Box::new(Departure::new(waited())));
        departure.poll(cx, socket, &self.upstreams, !is_uploading, socket.recently_written() > 0)
    }

    /// Takes the request apart before the future is made, which keeps the future of a held request small.
    fn receive(
        &self,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Outgoing<ResponseBody>>, &'static str>> {
        let (mut head, incoming) = request.into_parts();
        translate::decline_http_upgrades(&mut head);
        self.asked_at.set(Instant::now());
        self.upstreams.in_use.take();
        self.shrinks_at.take();
        let says_close = head.headers.get(CONNECTION).is_some_and(|value| value == "close");
        self.is_last_input.set(says_close && incoming.is_end_stream());
        self.upload.requests.update(|requests| requests.wrapping_add(1));
        self.upload.was_stopped.set(false);
        self.upload.is_under_way.set(false);
        self.wire.position.set(if incoming.is_end_stream() { Position::Start } else { Position::Elsewhere });
        let body = match incoming.is_end_stream() {
            true => Body::default(),
            false => Body::new(Upload::new(incoming, &self.upload, &self.wire)),
        };
        let is_carried = proxy_client::prepare(&mut head, &self.upstreams.downstream);
        self.respond(is_carried.then(|| Box::new(head)), body)
    }

    async fn respond(
        &self,
        head: Option<Box<Parts>>,
        body: Body,
    ) -> Result<Response<Outgoing<ResponseBody>>, &'static str> {
        poll_fn(|_| self.wire.poll_flushed()).await;
        let head = head.ok_or("the request is for another connection")?;
        self.wire.owes_nothing.set(false);
        let (version, is_connect) = (head.version, head.method == Method::CONNECT);
        let expects_continue = !body.is_end() && head.headers.contains_key(EXPECT);
        if expects_continue {
            self.wire.skip_continue();
        }
        let interim = |interim: Response<()>| {
            if version == Version::HTTP_11 {
                let status = interim.status();
                let line = format!("HTTP/1.1 {} {}", status.as_str(), status.canonical_reason().unwrap_or_default());
                self.wire.insert(&encode(&line, interim.headers(), &[]));
            }
        };

        self.upload.keeps_unread.set(!expects_continue);
        let answered = answer(&self.upstreams, head, body, &interim).await;
        self.upload.keeps_unread.set(false);

        let unread = self.upload.unread.take();
        let response = answered.map_err(|abort| {
            self.wire.abort.set(Some(Box::new(abort)));
            "the exchange was cut short"
        })?;

        if let Some(unread) = unread.filter(|_| response.body().is_local()) {
            // Otherwise hyper would close the connection, which no rule asked for.
            let mut rest = Upload::new(unread, &self.upload, &self.wire);
            self.upload.is_under_way.set(false);
            tokio::task::spawn_local(async move { while !poll_fn(|cx| rest.poll_item(cx)).await.is_last() {} });
        }
        let upgrades = super::opens_tunnel(response.status(), is_connect);
        let (mut head, mut answer) = response.into_parts();
        if upgrades && is_connect {
            // They mean nothing there, and hyper would refuse the whole head.
            [CONTENT_LENGTH, TRANSFER_ENCODING].into_iter().for_each(|name| drop(head.headers.remove(name)));
        }
        if upgrades && !answer.is_local() {
            self.tunnel_chains.set(Some(Box::new(answer.take_chains())));
            self.wire.take_everything();
        } else {
            self.upstreams.tunnel.take();
        }
        let body = self.frame(&mut head, answer, version);
        Ok(Response::from_parts(head, body))
    }

    /// Keeps the upstream's version and framing, where hyper would choose its own.
    fn frame(
        &self,
        head: &mut http::response::Parts,
        answer: ResponseBody,
        caller_version: Version,
    ) -> Outgoing<ResponseBody> {
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        let is_open_ended = !has_length && !answer.is_end();
        let ends_by_closing =
            is_open_ended && head.version != Version::HTTP_2 && !head.headers.contains_key(TRANSFER_ENCODING);
        if head.version != Version::HTTP_10 && (ends_by_closing || caller_version == Version::HTTP_10) {
            head.version = Version::HTTP_10;
            self.wire.replace(b"HTTP/1.0", b"HTTP/1.1");
        }
        let mut body =
            Outgoing::new(answer, &self.wire, &head.headers, is_open_ended && head.version != Version::HTTP_10);
        body.feigns_body = has_length && matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        body
    }
}

#[derive(Default)]
struct UploadState {
    /// How many requests have been read, which tells an upload whether it is still the latest.
    requests: Cell<u32>,
    was_stopped: Cell<bool>,
    is_under_way: Cell<bool>,
    /// While no answer has been chosen, a body that nobody wants is kept in `unread`.
    keeps_unread: Cell<bool>,
    unread: Cell<Option<Incoming>>,
}

/// A request body.
struct Upload {
    incoming: Option<Incoming>,
    state: Rc<UploadState>,
    wire: Rc<Wire>,
    request: u32,
}

impl Upload {
    fn new(incoming: Incoming, state: &Rc<UploadState>, wire: &Rc<Wire>) -> Upload {
        state.is_under_way.set(true);
        Upload { incoming: Some(incoming), state: state.clone(), wire: wire.clone(), request: state.requests.get() }
    }
}

impl Source for Upload {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(Item::End) };
        let item = match ready!(poll_incoming(incoming, cx)) {
            Ok(item) => item,
            Err(error) => {
                let why = format!("the request body is malformed: {error}");
                return Poll::Ready(Item::Aborted(translate::refusal(StatusCode::BAD_REQUEST, &why)));
            }
        };
        if (item.is_last() || self.is_end()) && self.request == self.state.requests.get() {
            self.wire.position.set(Position::Start);
            // The FIN of a distant caller who left during the hang arrives only now, with the last bytes.
            if self.state.was_stopped.get() && self.wire.socket.has_just_left() {
                return Poll::Ready(Item::Aborted(Abort {
                    ending: Ending::Close(Scope::Connection),
                    blame: Blame::Caller,
                }));
            }
        }
        Poll::Ready(item)
    }

    fn is_end(&self) -> bool {
        self.incoming.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn is_spent(&self) -> bool {
        self.is_end()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.request != self.state.requests.get() {
            return;
        }
        self.state.is_under_way.set(false);
        if self.state.keeps_unread.get() && !self.is_end() {
            self.state.unread.set(self.incoming.take());
        }
    }
}
