//! Toward an HTTP/2 upstream.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, Connection, SendRequest};
use h2::{Ping, PingPong, Reason, SendStream};
use http::{Request, Response, StatusCode};
use tokio::sync::oneshot;

use super::frames::{Frames, Io, Role};
use super::shared::Shared;
use super::window::Window;
use super::{DATA_FRAME_BUDGET, MAX_STREAMS, body, window};
use crate::fault::{Abort, Blame, Body, Source};
use crate::grpc;
use crate::net::Socket;
use crate::protocol::http::{Interim, MAX_HEAD_SIZE, Sent};
use crate::relay::Destination;
use crate::spec::{Ending, LocalReply, Scope};

/// For saying goodbye, once nobody needs the connection.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// One connection. It closes when this is dropped.
pub struct Http2Connection {
    sender: RefCell<SendRequest<Bytes>>,
    shared: Rc<Shared>,
    destination: Arc<Destination>,
    streams: Cell<usize>,
    pings: RefCell<Option<PingPong>>,
    was_pinged: Cell<bool>,
    /// Shared with the caller's other upstream connections.
    census: Rc<()>,
    _keeps_driver: oneshot::Sender<()>,
}

/// One request. Dropping the last reference ends its upload.
struct Stream {
    connection: Rc<Http2Connection>,
    /// Why the request was cut short.
    abort: Cell<Option<Box<Abort>>>,
    upload: Cell<Option<tokio::task::AbortHandle>>,
}

impl Http2Connection {
    /// Waits for the upstream's settings, so that its limit on streams is known before the first one is opened.
    pub async fn start(
        socket: Socket,
        destination: &Arc<Destination>,
        census: Rc<()>,
    ) -> Result<Rc<Http2Connection>, Abort> {
        let refused = |error: &dyn std::fmt::Display| {
            let why = format!("the upstream does not speak HTTP/2: {error}");
            destination.tls_failed(&socket).unwrap_or_else(|| destination.upstream_failed("upstream_protocol", why))
        };
        let frames = Frames::new(socket.clone(), Role::Client);
        let handshake = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(window::AS_H2_SEES_IT)
            .initial_connection_window_size(window::CONNECTION)
            .max_header_list_size(MAX_HEAD_SIZE as u32)
            .max_concurrent_reset_streams(MAX_STREAMS as usize)
            .max_local_error_reset_streams(None)
            .data_frame_budget(DATA_FRAME_BUDGET)
            .handshake(Io(frames.clone()));
        let (sender, mut connection) = handshake.await.map_err(|error| refused(&error))?;
        poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(Ok(())) => Poll::Ready(Err(refused(&"it closed the connection"))),
            Poll::Ready(Err(error)) => Poll::Ready(Err(refused(&error))),
            Poll::Pending if connection.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        let (shared, (keeps_driver, is_dropped)) = (Shared::new(frames), oneshot::channel());
        let pings = connection.ping_pong().into();
        tokio::task::spawn_local(drive(connection, shared.clone(), is_dropped));
        Ok(Rc::new(Http2Connection {
            sender: sender.into(),
            shared,
            destination: destination.clone(),
            streams: Cell::new(0),
            pings,
            was_pinged: Cell::new(false),
            census,
            _keeps_driver: keeps_driver,
        }))
    }

    /// False after GOAWAY or the end of the connection.
    pub fn is_open(&self) -> bool {
        !matches!(self.readiness(), Poll::Ready(Err(_)))
    }

    pub fn has_room(&self) -> bool {
        self.streams.get() < self.sender.borrow().current_max_send_streams() && self.readiness().is_ready()
    }

    /// Passes a caller's PING on, and returns whether it did. gRPC's servers hang up on PINGs that follow no data of
    /// theirs, so one is left out if it only follows data that a fault had kept back.
    pub fn ping(&self, follows_data: bool) -> bool {
        let (read, _) = self.shared.frames.socket.take_traffic();
        let is_news = !self.was_pinged.replace(true) || read > 0 || !follows_data;
        is_news && self.pings.borrow_mut().as_mut().is_some_and(|pings| pings.send_ping(Ping::opaque()).is_ok())
    }

    /// Also resolves if the connection ends.
    pub fn poll_pong(&self, cx: &mut Context<'_>) -> Poll<()> {
        let answered = self.pings.borrow_mut().as_mut().map_or(Poll::Ready(()), |pings| pings.poll_pong(cx).map(drop));
        answered.map(|()| _ = self.shared.frames.socket.take_traffic())
    }

    fn readiness(&self) -> Poll<Result<(), h2::Error>> {
        self.sender.borrow_mut().poll_ready(&mut Context::from_waker(Waker::noop()))
    }

    /// Not `async`, so that the future does not hold the request's head.
    pub fn send(self: Rc<Self>, request: Request<()>, body: Body, interim: Interim<'_>) -> impl Future<Output = Sent> {
        self.streams.update(|streams| streams + 1);
        let is_end = body.is_end();
        let sent = self.sender.borrow_mut().send_request(request, is_end);
        let stream = Rc::new(Stream { connection: self, abort: Cell::default(), upload: Cell::default() });
        let mut window = Window::default();
        let reply = sent.map(|(reply, sending)| {
            // A connection that is opened for one large download saves a round trip.
            if reply.stream_id().as_u32() == 1 {
                stream.connection.shared.frames.grant_after_head(1, window.widen_in_advance());
            }
            if !is_end {
                let upload = upload(body, sending, stream.connection.shared.clone(), Rc::downgrade(&stream));
                stream.upload.set(Some(tokio::task::spawn_local(upload).abort_handle()));
            }
            reply
        });
        async move {
            let mut reply = match reply {
                Ok(reply) => reply,
                Err(error) if error.is_io() || error.is_go_away() => return Sent::NotTaken(stream.explain(&error)),
                Err(error) => return Sent::Yes(Err(stream.explain(&error))),
            };
            let replied = poll_fn(|cx| {
                while let Poll::Ready(Some(Ok(response))) = reply.poll_informational(cx) {
                    interim(response);
                }
                Pin::new(&mut reply).poll(cx)
            });
            let (head, received) = match replied.await {
                Ok(response) => response.into_parts(),
                // With any other code the upstream is in trouble, and repeats would add to that.
                Err(error) if is_turned_away(&error) && error.reason() == Some(Reason::NO_ERROR) => {
                    return Sent::NotTaken(stream.explain(&error));
                }
                Err(error) => return Sent::Yes(Err(stream.explain(&error))),
            };
            let shared = stream.connection.shared.clone();
            let body = body::receive(received, &head.headers, (&shared, window), move |error| stream.explain(&error));
            Sent::Yes(Ok(Response::from_parts(head, body)))
        }
    }
}

async fn drive(mut connection: Connection<Io, Bytes>, shared: Rc<Shared>, is_dropped: oneshot::Receiver<()>) {
    let work = poll_fn(|cx| {
        shared.before_poll(cx.waker());
        let polled = Pin::new(&mut connection).poll(cx);
        shared.after_poll();
        polled
    });
    let closing = async {
        let _ = is_dropped.await;
        tokio::time::sleep(CLOSING_TIME).await;
    };
    tokio::select! {
        biased;
        _ = work => {}
        () = closing => {}
    }
}

async fn upload(mut body: Body, mut sending: SendStream<Bytes>, shared: Rc<Shared>, stream: Weak<Stream>) {
    if let Some(abort) = body::send(&mut body, &mut sending, &shared).await {
        stream.upgrade().inspect(|stream| stream.abort.set(Some(Box::new(abort))));
        sending.send_reset(Reason::CANCEL);
    }
}

/// GOAWAY fails only the streams that the upstream has not begun.
fn is_turned_away(error: &h2::Error) -> bool {
    error.is_remote() && error.is_go_away()
}

impl Stream {
    fn explain(&self, error: &h2::Error) -> Abort {
        let reset = |code| Abort {
            ending: Ending::Reset { scope: Scope::Stream, code },
            blame: Blame::Upstream("upstream_closed"),
        };
        let Http2Connection { destination, shared, census, .. } = &*self.connection;
        match self.abort.take() {
            Some(abort) => *abort,
            // The caller's connection shares the fate of this one, unless it has calls on another.
            None if error.is_io() && Rc::strong_count(census) <= 2 => {
                destination.upstream_closed(&shared.frames.socket, Scope::Connection)
            }
            None if error.is_io() => {
                let reply = LocalReply::plain(
                    StatusCode::BAD_GATEWAY,
                    Some(grpc::UNAVAILABLE),
                    "the upstream closed its connection",
                );
                Abort { ending: Ending::Respond(reply), blame: Blame::Upstream("upstream_closed") }
            }
            None if is_turned_away(error) => reset(Some(Reason::REFUSED_STREAM)),
            None if error.is_remote() => reset(error.reason()),
            None => destination
                .upstream_failed("upstream_protocol", format_args!("HTTP/2 with the upstream failed: {error}")),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.streams.update(|streams| streams - 1);
        self.upload.take().inspect(tokio::task::AbortHandle::abort);
    }
}
