//! Toxiproxy's proxies.

use std::net::SocketAddr;

use http::StatusCode;
use serde_json::{Value, json};

use super::{ToxiproxyError, parse};
use crate::admin::{ApiResponse, Call, json};
use crate::control::{ControlError, Engine, OpenConnections, ProxyStatus};
use crate::spec::{GoObject, ProxyConfig, toxiproxy_address};

struct Wanted {
    name: String,
    listen: String,
    upstream: String,
    enabled: bool,
}

impl Wanted {
    /// `place` says which entry of a list it is.
    fn read(object: &GoObject, place: &str) -> Result<Wanted, ToxiproxyError> {
        let (listen, enabled) = (object.text("listen")?.unwrap_or_default(), object.get("enabled")?.unwrap_or(true));
        let required =
            |key| object.text(key)?.ok_or_else(|| ToxiproxyError::bad(format!("missing required field: {key}{place}")));
        Ok(Wanted { name: required("name")?, upstream: required("upstream")?, listen, enabled })
    }

    async fn start(&self, engine: &Engine, listen: SocketAddr, source: &str) -> Result<Value, ToxiproxyError> {
        let config = ProxyConfig::like_toxiproxy(&self.name, (listen, &self.listen), &self.upstream, self.enabled);
        engine
            .put_proxy(config, Vec::new(), OpenConnections::Cut, source)
            .await
            .map_err(|error| in_go_words(error, listen))?;
        get(engine, &self.name).await
    }
}

pub fn describe(engine: &Engine, status: ProxyStatus) -> Result<Value, ToxiproxyError> {
    Ok(json!({
        "name": status.name,
        "listen": status.listen_as_written.or(status.listen.clone()).unwrap_or_default(), "upstream": &*engine.proxy(&status.name)?.snapshot().upstream().written,
        "enabled": status.listening,
        "Logger": {},
        "toxics": status.toxics,
    }))
}

pub async fn get(engine: &Engine, name: &str) -> Result<Value, ToxiproxyError> {
    describe(engine, engine.status_of(name).await?)
}

pub async fn create(engine: &Engine, call: &Call, source: &str) -> Result<Value, ToxiproxyError> {
    let wanted = Wanted::read(&parse(&call.body)?, "")?;
    if engine.proxy(&wanted.name).is_ok() {
        return Err(ToxiproxyError(StatusCode::CONFLICT, "proxy already exists".into()));
    }
    wanted.start(engine, resolve(&wanted.listen).await?, source).await
}

pub async fn update(engine: &Engine, name: &str, call: &Call, source: &str) -> Result<Value, ToxiproxyError> {
    let (snapshot, status) = (engine.proxy(name)?.snapshot(), engine.status_of(name).await?);
    let (object, upstream): (GoObject, _) = (parse(&call.body)?, &*snapshot.upstream().written);
    let wanted = Wanted {
        name: name.to_owned(),
        listen: object.get("listen")?.or(status.listen.clone()).unwrap_or_default(),
        upstream: object.text("upstream")?.unwrap_or(upstream.to_owned()),
        enabled: object.get("enabled")?.unwrap_or(status.listening),
    };
    if status.listen.is_none() && wanted.listen.is_empty() {
        engine.set_listening(name, wanted.enabled, source).await?;
        return get(engine, name).await;
    }
    let listen = resolve(&wanted.listen).await?;
    if Some(listen.to_string()) != status.listen || wanted.upstream != upstream {
        return wanted.start(engine, listen, source).await;
    }
    engine.set_listening(name, wanted.enabled, source).await.map_err(|error| in_go_words(error, listen))?;
    get(engine, name).await
}

/// Stops at the first failure, and then says what has been applied.
pub async fn populate(engine: &Engine, call: &Call, source: &str) -> ApiResponse {
    let mut applied = Vec::new();
    let all = async {
        let entries: Vec<GoObject> = parse(&call.body)?;
        let read = |(object, number)| Wanted::read(object, &format!(" at proxy {number}"));
        for wanted in entries.iter().zip(1..).map(read).collect::<Result<Vec<_>, _>>()? {
            applied.push(ensure(engine, &wanted, source).await?);
        }
        Ok::<_, ToxiproxyError>(())
    };
    match all.await {
        Ok(()) => json(StatusCode::CREATED, json!({ "proxies": applied })),
        Err(failure) => {
            let mut body = failure.to_json();
            body["proxies"] = json!((!applied.is_empty()).then_some(applied));
            json(failure.0, body)
        }
    }
}

/// A proxy that already matches keeps its toxics and connections. Otherwise it is replaced, and loses both.
async fn ensure(engine: &Engine, wanted: &Wanted, source: &str) -> Result<Value, ToxiproxyError> {
    let listen = resolve(&wanted.listen).await?;
    let Ok(old) = engine.proxy(&wanted.name) else {
        return wanted.start(engine, listen, source).await;
    };
    if listen.port() == 0 || Some(listen) != old.address() || wanted.upstream != *old.snapshot().upstream().written {
        // Port 0 must not be taken to mean the port that the old proxy has.
        engine.set_listening(&wanted.name, false, source).await?;
        wanted.start(engine, listen, source).await?;
        engine.clear(Some(&wanted.name), None, source).await?;
    }
    get(engine, &wanted.name).await
}

async fn resolve(listen: &str) -> Result<SocketAddr, ToxiproxyError> {
    let text = listen.to_owned();
    let resolved = tokio::task::spawn_blocking(move || toxiproxy_address(&text))
        .await
        .unwrap_or_else(|error| Err(error.to_string()));
    resolved.map_err(|cause| ToxiproxyError(StatusCode::INTERNAL_SERVER_ERROR, format!("listen tcp {listen}: {cause}")))
}

fn in_go_words(error: ControlError, listen: SocketAddr) -> ToxiproxyError {
    match error {
        ControlError::CannotListen(error) if error.is_taken() => ToxiproxyError(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("listen tcp {listen}: bind: address already in use"),
        ),
        other => other.into(),
    }
}
