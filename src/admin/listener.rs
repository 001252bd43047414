//! Accepts the admin port's connections, and reads their requests.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};

use super::{Access, Admin, ApiResponse, Call, error, live_page, text, toxiproxy};
use crate::net;
use crate::net::OwnPort;
use crate::net::{BindError, Instant, descriptors};

/// The limit for a request to arrive, and for idle time between requests.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_BODY: usize = 4 << 20;

pub(super) struct Connection {
    task: JoinHandle<()>,
    /// When the connection became idle. `None` while a complete request is being answered.
    idle_since: Rc<Cell<Option<Instant>>>,
}

impl Admin {
    /// Serves in the background, and returns the address as bound.
    pub async fn listen(self: &Rc<Self>, address: SocketAddr, access: Access) -> Result<SocketAddr, String> {
        let explain = |error| BindError(crate::net::Listen::Tcp(address), error).to_string();
        let listener = TcpListener::bind(address).await.map_err(explain)?;
        let bound = listener.local_addr().map_err(explain)?;
        spawn_local(self.clone().accept(listener, OwnPort::new(bound), Rc::new(access)));
        Ok(bound)
    }

    async fn accept(self: Rc<Self>, listener: TcpListener, _own: OwnPort, access: Rc<Access>) {
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            self.make_room();
            let idle_since = Rc::new(Cell::new(Some(Instant::now())));
            let task = spawn_local(self.clone().serve(stream, peer, access.clone(), idle_since.clone()));
            self.connections.borrow_mut().push(Connection { task, idle_since });
            tokio::task::yield_now().await;
        }
    }

    /// The longest-idle connection gives way, so that idle or trickling clients cannot lock anyone out.
    fn make_room(&self) {
        let mut connections = self.connections.borrow_mut();
        connections.retain(|connection| !connection.task.is_finished());
        if connections.len() >= descriptors::admin_allowance() {
            let idle =
                connections.iter().enumerate().filter_map(|(at, connection)| Some((connection.idle_since.get()?, at)));
            let (_, longest) = idle.min().unwrap_or((Instant::now(), 0));
            connections.remove(longest).task.abort();
        }
    }

    async fn serve(
        self: Rc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        access: Rc<Access>,
        idle_since: Rc<Cell<Option<Instant>>>,
    ) {
        let service = service_fn(|request| async {
            let answer = self.answer(request, peer, &access, &idle_since).await;
            idle_since.set(Some(Instant::now()));
            net::memory::release_when_quiet();
            Ok::<_, Infallible>(answer)
        });
        let mut builder = Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).half_close(true).title_case_headers(true);
        let _ = builder.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(
        self: &Rc<Self>,
        request: Request<Incoming>,
        peer: SocketAddr,
        access: &Access,
        idle_since: &Cell<Option<Instant>>,
    ) -> ApiResponse {
        let (head, body) = request.into_parts();
        let is_metrics_only = matches!(access, Access::MetricsOnly);
        let browser = || live_page(&head).or_else(|| toxiproxy::refuse_browser(&head)).filter(|_| !is_metrics_only);
        if let Some(answer) = self.health(&head).or_else(browser).or_else(|| access.error(&head)) {
            return answer;
        }
        if head.uri.path() == "/metrics" {
            idle_since.set(None);
            return self.metrics(&head).await;
        }
        if is_metrics_only {
            return text(StatusCode::NOT_FOUND, "not found: this address has only /metrics, /healthz and /readyz");
        }

        let too_large =
            || error(StatusCode::PAYLOAD_TOO_LARGE, &format!("the body is over the limit of {} MiB", MAX_BODY >> 20));
        if body.size_hint().lower() > MAX_BODY as u64 {
            return too_large();
        }
        let body = match tokio::time::timeout(TIMEOUT, Limited::new(body, MAX_BODY).collect()).await {
            Ok(Ok(body)) => body.to_bytes(),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => return too_large(),
            _ => return error(StatusCode::BAD_REQUEST, "the body did not arrive whole"),
        };
        idle_since.set(None);
        let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let (path, admin) = (head.uri.path().split('/').skip(1).map(decode).collect(), self.clone());
        // A task of its own, so that a client that leaves cannot stop a change halfway.
        let answered = spawn_local(async move { admin.control(Call { head, body, path, peer }).await }).await;
        answered.unwrap_or_else(|cause| error(StatusCode::INTERNAL_SERVER_ERROR, &cause.to_string()))
    }
}
