//! Toward an HTTP/1 caller.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use http::header::{CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;

use super::MAX_HEADERS;
use super::body::{Outgoing, encode, poll_incoming};
use super::wire::{Io, Wire};
use crate::fault::{Body, Ending, Hold, Item, Lane, Source};
use crate::net::End;
use crate::proxy::connection::Connection;
use crate::proxy::http::answer::{Answer, answer};
use crate::proxy::http::translate::refusal;
use crate::proxy::http::upstreams::Upstreams;
use crate::proxy::http::{GARBAGE, MAX_HEAD_SIZE};
use crate::proxy::tcp;

struct Session {
    wire: Rc<Wire>,
    upstreams: Rc<Upstreams>,
    upload: Rc<UploadState>,
    /// Set once an upgrade has been answered.
    tunnel_lanes: Cell<Option<Box<[Lane; 2]>>>,
}

pub async fn serve(accepted: &Connection) -> End {
    let Connection { caller, socket } = accepted;
    let session = &Session {
        wire: Wire::new(socket.clone(), false),
        upstreams: Upstreams::new(caller, false),
        upload: Rc::default(),
        tunnel_lanes: Cell::default(),
    };
    let mut connection = Builder::new()
        // We watch for the caller leaving. hyper would take a second read buffer to do it, for each request.
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false)
        .max_headers(MAX_HEADERS)
        .max_header_size(MAX_HEAD_SIZE)
        .max_buf_size(MAX_HEAD_SIZE)
        .serve_connection(Io(session.wire.clone()), service_fn(|request| session.receive(request)));

    let mut closing = None;
    let result = poll_fn(|cx| {
        loop {
            session.wire.awaits_input.set(false);
            if let Poll::Ready(result) = Pin::new(&mut connection).poll(cx) {
                return Poll::Ready(result);
            }
            // An upload can outlast an early answer.
            if !caller.is_idle() || session.upload.is_under_way.get() {
                return session.poll_caller_left(cx).map(Ok);
            }
            session.wire.note_idle();
            // The caller shares the fate of its upstream connection.
            let Some(end) = closing
                .is_none()
                .then(|| session.upstreams.lost().or(caller.is_draining().then_some(End::Fin)))
                .flatten()
            else {
                return Poll::Pending;
            };
            closing = Some(end);
            Pin::new(&mut connection).graceful_shutdown();
        }
    })
    .await;
    let unread = connection.into_parts().read_buf;

    if let Some(error) = result.err().filter(hyper::Error::is_parse) {
        caller
            .proxy
            .report("malformed_request", format_args!("the caller {} sent a malformed request: {error}", caller.peer));
    }
    let ending = session.wire.broken.take().map(|broken| broken.ending);
    if matches!(ending, Some(Ending::Garbage)) {
        session.wire.insert(GARBAGE);
    }
    if socket.peer_end().is_none() {
        let _ = poll_fn(|cx| session.wire.poll_send_inserted(cx)).await;
    }
    match (ending, session.upstreams.tunnel.take().zip(session.tunnel_lanes.take())) {
        (Some(ending), _) => ending.end(),
        (None, Some((upstream, lanes))) => {
            socket.unread(&{ unread });
            Box::pin(tcp::tunnel(accepted, upstream, *lanes)).await
        }
        (None, None) => closing.unwrap_or(End::Fin),
    }
}

impl Session {
    /// hyper notices a caller leaving only while it is waiting for more of a request.
    fn poll_caller_left(&self, cx: &mut Context<'_>) -> Poll<()> {
        let (socket, is_held) = (&self.wire.socket, self.upstreams.caller.holds.worst() != Hold::Free);
        match self.wire.awaits_input.get() {
            true => Poll::Pending,
            // Reading ahead of an upload that is moving would only copy it twice.
            false if self.upload.is_under_way.get() && !is_held => socket.poll_hangup(cx).map(drop),
            false => socket.poll_gone(cx).map(drop),
        }
    }

    /// Takes the request apart before the future is made, which keeps the future of a held request small.
    fn receive(
        &self,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Outgoing<Answer>>, &'static str>> {
        let (head, incoming) = request.into_parts();
        let body = match incoming.is_end_stream() {
            true => Body::default(),
            false => Body::new(Upload::new(incoming, &self.upload)),
        };
        self.respond(Box::new(head), body)
    }

    async fn respond(&self, head: Box<Parts>, body: Body) -> Result<Response<Outgoing<Answer>>, &'static str> {
        poll_fn(|_| self.wire.poll_flushed()).await;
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
        let response = answered.map_err(|broken| {
            self.wire.broken.set(Some(Box::new(broken)));
            "the exchange was cut short"
        })?;

        if let Some(unread) = unread.filter(|_| response.body().is_own()) {
            // Otherwise hyper would close the connection, which no rule asked for.
            tokio::task::spawn_local(discard(unread));
        }
        let upgrades = super::opens_tunnel(response.status(), is_connect);
        let (mut head, mut answer) = response.into_parts();
        if upgrades && is_connect {
            // They mean nothing there, and hyper would refuse the whole head.
            [CONTENT_LENGTH, TRANSFER_ENCODING].into_iter().for_each(|name| drop(head.headers.remove(name)));
        }
        if upgrades && !answer.is_own() {
            self.tunnel_lanes.set(Some(Box::new(answer.take_lanes())));
            self.wire.take_everything();
        } else {
            self.upstreams.tunnel.take();
        }
        let body = self.frame(&mut head, answer, version);
        Ok(Response::from_parts(head, body))
    }

    /// Keeps the upstream's version and framing, where hyper would choose its own.
    fn frame(&self, head: &mut http::response::Parts, answer: Answer, caller_version: Version) -> Outgoing<Answer> {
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
    is_under_way: Cell<bool>,
    /// While no answer has been chosen, a body that nobody wants is kept in `unread`.
    keeps_unread: Cell<bool>,
    unread: Cell<Option<Incoming>>,
}

/// A request body.
struct Upload {
    incoming: Option<Incoming>,
    state: Rc<UploadState>,
}

impl Upload {
    fn new(incoming: Incoming, state: &Rc<UploadState>) -> Upload {
        state.is_under_way.set(true);
        Upload { incoming: Some(incoming), state: state.clone() }
    }
}

impl Source for Upload {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let Some(incoming) = &mut self.incoming else { return Poll::Ready(Item::End) };
        Poll::Ready(ready!(poll_incoming(incoming, cx)).unwrap_or_else(|error| {
            Item::Broken(refusal(StatusCode::BAD_REQUEST, &format!("the request body is malformed: {error}")))
        }))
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
        self.state.is_under_way.set(false);
        if self.state.keeps_unread.get() && !self.is_end() {
            self.state.unread.set(self.incoming.take());
        }
    }
}

async fn discard(mut body: Incoming) {
    while let Ok(Item::Data(_)) = poll_fn(|cx| poll_incoming(&mut body, cx)).await {}
}
