//! The admin listener: metrics, health, the control API and Toxiproxy's. It runs apart from the workers, so it answers
//! under any load.

mod access;
mod api;
mod client;
mod findings;
mod listener;
mod schema;
mod toxiproxy;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;

pub use access::{Access, Token};
pub use api::Overview;
use bytes::Bytes;
pub use client::{ApiClient, ApiError, path_of};
pub use findings::{findings_of, hops_of};
use http::header::{ALLOW, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
pub use schema::file_schema;

use crate::control::Engine;

const TEXT: &str = "text/plain; charset=utf-8";

pub struct Admin {
    pub engine: Arc<Engine>,
    /// True from when every proxy listens until shutdown begins.
    pub is_ready: Cell<bool>,
    /// One change at a time, so that what a handler has looked at still holds when it acts.
    changing: tokio::sync::Mutex<()>,
    connections: RefCell<Vec<listener::Connection>>,
}

/// A request that has been let in, with its whole body.
struct Call {
    head: Parts,
    body: Bytes,
    /// The path's segments, percent-decoded.
    path: Vec<String>,
    peer: SocketAddr,
}

type ApiResponse = Response<String>;

impl Admin {
    pub fn new(engine: Arc<Engine>) -> Admin {
        Admin { engine, is_ready: Cell::new(false), changing: Default::default(), connections: RefCell::default() }
    }

    /// `None` for a request that is not about health.
    fn health(&self, head: &Parts) -> Option<ApiResponse> {
        Some(match head.uri.path() {
            "/healthz" | "/readyz" if !is_reading(head) => wrong_method("GET, HEAD"),
            "/readyz" if !self.is_ready.get() => text(StatusCode::SERVICE_UNAVAILABLE, "not ready"),
            "/healthz" | "/readyz" => text(StatusCode::OK, "ok"),
            _ => return None,
        })
    }

    async fn metrics(&self, head: &Parts) -> ApiResponse {
        if !is_reading(head) {
            return wrong_method("GET, HEAD");
        }
        // Off this thread, since a scrape of many proxies would hold up a change.
        let engine = self.engine.clone();
        match tokio::task::spawn_blocking(move || engine.scrape().map_err(|error| error.to_string())).await {
            Ok(Ok(metrics)) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics),
            Ok(Err(error)) => text(StatusCode::INTERNAL_SERVER_ERROR, &error),
            Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    async fn control(&self, call: Call) -> ApiResponse {
        // Lifting faults never queues behind a change that is waiting for DNS.
        let is_lifting = call.head.method == Method::DELETE
            && matches!(call.segments()[..], ["api", "rules"] | ["api", "proxies", _, "rules" | "leases", ..]);
        let is_apart = is_reading(&call.head) || is_lifting || matches!(call.segments()[..], ["api", "spool", ..]);
        let _changing = if is_apart { None } else { Some(self.changing.lock().await) };
        match call.path.first().map(String::as_str) {
            Some("api") => api::answer(&self.engine, &call).await,
            _ => toxiproxy::answer(&self.engine, &call).await,
        }
    }
}

impl Call {
    fn segments(&self) -> Vec<&str> {
        self.path.iter().map(String::as_str).collect()
    }

    /// For the log: which API, from where, and with what program.
    fn source(&self, api: &str) -> String {
        let agent = self.head.headers.get(http::header::USER_AGENT).and_then(|agent| agent.to_str().ok());
        let agent =
            agent.map(|agent| format!(" ({})", agent.chars().take_while(|c| *c != ' ').take(40).collect::<String>()));
        format!("{api} from {}{}", self.peer.ip(), agent.unwrap_or_default())
    }
}

/// `None` for a request that is not for the live page.
fn live_page(head: &Parts) -> Option<ApiResponse> {
    if !is_reading(head) {
        return None;
    }
    let mut answer = match head.uri.path() {
        "/" => respond(StatusCode::OK, "text/html; charset=utf-8", crate::report::live_page()),
        "/favicon.ico" => empty(StatusCode::NO_CONTENT),
        _ => return None,
    };
    // Forbids framing, against clickjacking.
    answer.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'none'"));
    Some(answer)
}

fn is_reading(head: &Parts) -> bool {
    matches!(head.method, Method::GET | Method::HEAD)
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> ApiResponse {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    if !response.body().is_empty() {
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert("x-content-type-options", HeaderValue::from_static("nosniff"));
    }
    response
}

fn text(status: StatusCode, line: &str) -> ApiResponse {
    respond(status, TEXT, format!("{line}\n"))
}

fn json(status: StatusCode, value: impl serde::Serialize) -> ApiResponse {
    respond(status, "application/json", serde_json::to_string(&value).unwrap_or_default() + "\n")
}

/// The form of an error in both APIs.
fn error(status: StatusCode, cause: &str) -> ApiResponse {
    json(status, serde_json::json!({ "error": cause, "status": status.as_u16() }))
}

fn empty(status: StatusCode) -> ApiResponse {
    respond(status, TEXT, String::new())
}

fn wrong_method(allowed: &'static str) -> ApiResponse {
    let mut answer = empty(StatusCode::METHOD_NOT_ALLOWED);
    answer.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    answer
}
