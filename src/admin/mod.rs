//! The admin listener: metrics and health. It runs apart from the workers, so it answers whatever traffic does.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use http::header::{ALLOW, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use crate::net;
use crate::proxy::Engine;

/// For a request's head, and between requests.
const PATIENCE: Duration = Duration::from_secs(30);
/// Well within the descriptors that are kept back from traffic.
const MAX_CONNECTIONS: usize = 16;

pub struct Admin {
    pub engine: Arc<Engine>,
    /// From when every proxy listens until shutdown begins.
    pub is_ready: AtomicBool,
}

impl Admin {
    /// Serves in the background, and returns the address as bound.
    pub async fn listen(self: &Arc<Self>, address: SocketAddr) -> Result<SocketAddr, String> {
        let explain = |error| net::bind_error(address, &error);
        let listener = TcpListener::bind(address).await.map_err(explain)?;
        let bound = listener.local_addr().map_err(explain)?;
        tokio::spawn(self.clone().accept(listener));
        Ok(bound)
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut connections = std::collections::VecDeque::<tokio::task::JoinHandle<_>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            // The oldest makes room, so that idle or trickling clients cannot lock anyone out.
            connections.retain(|connection| !connection.is_finished());
            if connections.len() >= MAX_CONNECTIONS {
                connections.pop_front().inspect(|oldest| oldest.abort());
            }
            let admin = self.clone();
            let service = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(admin.answer(&request))));
            let serving = Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(PATIENCE)
                .serve_connection(TokioIo::new(stream), service);
            connections.push_back(tokio::spawn(serving));
            tokio::task::yield_now().await;
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        let (status, text) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => match self.engine.scrape() {
                Ok(text) => return respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            },
            (&Method::GET | &Method::HEAD, "/readyz") if !self.is_ready.load(Relaxed) => {
                (StatusCode::SERVICE_UNAVAILABLE, "not ready".into())
            }
            (&Method::GET | &Method::HEAD, "/healthz" | "/readyz") => (StatusCode::OK, "ok".into()),
            (_, "/metrics" | "/healthz" | "/readyz") => (StatusCode::METHOD_NOT_ALLOWED, "use GET".into()),
            _ => (StatusCode::NOT_FOUND, "not found: try /metrics, /healthz or /readyz".into()),
        };
        let mut response = respond(status, "text/plain; charset=utf-8", text + "\n");
        if status == StatusCode::METHOD_NOT_ALLOWED {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        }
        response
    }
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
