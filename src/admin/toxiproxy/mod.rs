//! Toxiproxy's HTTP API, as a translation onto tarpit's own proxies and rules. It keeps no state of its own.

mod proxies;
mod toxics;

use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::{ApiResponse, Call, TEXT, empty, json, respond, text, wrong_method};
use crate::control::{ControlError, Engine, Leaseholder, OpenConnections};
use crate::spec::ToxicError;

const VERSION: &str = "2.12.0";
const ROOTS: [&str; 4] = ["proxies", "populate", "reset", "version"];

/// A status, and the cause in Toxiproxy's words, which its clients compare.
struct ToxiproxyError(StatusCode, String);

type Outcome = Result<ApiResponse, ToxiproxyError>;

/// Toxiproxy's own defence against web pages.
pub fn refuse_browser(head: &Parts) -> Option<ApiResponse> {
    let is_browser = head.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"));
    let is_ours = head.uri.path().split('/').nth(1).is_some_and(|root| ROOTS.contains(&root));
    (is_browser && is_ours).then(|| text(StatusCode::FORBIDDEN, "User agent not allowed"))
}

pub async fn answer(engine: &Engine, call: &Call) -> ApiResponse {
    let mut answer = route(engine, call)
        .await
        .unwrap_or_else(|failure| respond(failure.0, TEXT, format!("{}\n", failure.to_json())));
    if let Ok(id) = HeaderValue::from_str(&uuid::Uuid::new_v4().simple().to_string()) {
        answer.headers_mut().insert("x-toxiproxy-request-id", id);
    }
    answer
}

async fn route(engine: &Engine, call: &Call) -> Outcome {
    let (source, ok, done) = (&call.source("the Toxiproxy API"), StatusCode::OK, empty(StatusCode::NO_CONTENT));
    let segments = call.segments();
    Ok(match (if segments.contains(&"") { &[] } else { &segments[..] }, call.head.method.as_str()) {
        (["version"], "GET") => {
            respond(ok, "application/json;charset=utf-8", format!("{{\"version\": \"{VERSION}\"}}\n"))
        }
        (["version"], _) => wrong_method("GET"),
        (["reset"], "POST") => {
            for proxy in engine.proxies().iter() {
                engine.set_listening(&proxy.name, true, source).await?;
                engine.end_leases(&proxy.name, |holder| matches!(holder, Leaseholder::Toxic(_)), source).await?;
            }
            done
        }
        (["populate"], "POST") => proxies::populate(engine, call, source).await,
        (["reset" | "populate"], _) => wrong_method("POST"),

        (["proxies"], "GET") => {
            let all = engine
                .status()
                .await
                .into_iter()
                .map(|status| Ok((status.name.clone(), proxies::describe(engine, status)?)));
            json(ok, all.collect::<Result<Value, ToxiproxyError>>()?)
        }
        (["proxies"], "POST") => json(StatusCode::CREATED, proxies::create(engine, call, source).await?),
        (["proxies", name], "GET") => json(ok, proxies::get(engine, name).await?),
        (["proxies", name], "POST" | "PATCH") => json(ok, proxies::update(engine, name, call, source).await?),
        (["proxies", name], "DELETE") => {
            engine.remove_proxy(name, OpenConnections::Cut, source).await.map(|()| done)?
        }

        (["proxies", proxy, "toxics"], "GET") => json(ok, engine.status_of(proxy).await?.toxics),
        (["proxies", proxy, "toxics"], "POST") => json(ok, toxics::create(engine, proxy, call, source).await?),
        (["proxies"] | ["proxies", _, "toxics"], _) => wrong_method("GET, POST"),
        (["proxies", proxy, "toxics", name], "GET") => json(ok, toxics::get(engine, proxy, name).await?),
        (["proxies", proxy, "toxics", name], "POST" | "PATCH") => {
            json(ok, toxics::update(engine, proxy, name, call, source).await?)
        }
        (["proxies", proxy, "toxics", name], "DELETE") => {
            let ended =
                engine.end_leases(proxy, |holder| *holder == Leaseholder::Toxic(name.to_string()), source).await?;
            ended.map(|_| done).ok_or_else(toxics::not_found)?
        }
        (["proxies", _] | ["proxies", _, "toxics", _], _) => wrong_method("GET, POST, PATCH, DELETE"),
        _ => text(StatusCode::NOT_FOUND, "404 page not found"),
    })
}

/// Like Go, this ignores whatever follows the first value, and reads null as nothing.
fn parse<T: serde::de::DeserializeOwned + Default>(body: &[u8]) -> Result<T, ToxiproxyError> {
    match serde_json::Deserializer::from_slice(body).into_iter::<Option<T>>().next() {
        Some(Ok(value)) => Ok(value.unwrap_or_default()),
        Some(Err(error)) => Err(ToxiproxyError::bad(format!("bad request body: {error}"))),
        None => Err(ToxiproxyError::bad("bad request body: EOF")),
    }
}

impl From<ToxicError> for ToxiproxyError {
    fn from(error: ToxicError) -> ToxiproxyError {
        match error {
            ToxicError::WrongType(cause) => ToxiproxyError::bad(format!("bad request body: {cause}")),
            ToxicError::Invalid(cause) => ToxiproxyError::bad(cause),
        }
    }
}

impl ToxiproxyError {
    fn bad(cause: impl Into<String>) -> ToxiproxyError {
        ToxiproxyError(StatusCode::BAD_REQUEST, cause.into())
    }

    fn to_json(&self) -> Value {
        json!({ "error": self.1, "status": self.0.as_u16() })
    }
}

impl From<ControlError> for ToxiproxyError {
    fn from(error: ControlError) -> ToxiproxyError {
        match error {
            ControlError::NotFound(_) => ToxiproxyError(StatusCode::NOT_FOUND, "proxy not found".into()),
            ControlError::Invalid(cause) => ToxiproxyError::bad(cause),
            ControlError::Conflict(cause) => ToxiproxyError(StatusCode::CONFLICT, cause),
            ControlError::CannotListen(_) | ControlError::Failed(_) => {
                ToxiproxyError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
            }
            ControlError::Stopping => ToxiproxyError(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        }
    }
}
