//! Toxiproxy's toxics. Each sits on a lease without end.

use http::StatusCode;

use super::{ToxiproxyError, parse};
use crate::admin::Call;
use crate::control::{Engine, Terms};
use crate::spec::{GoObject, Toxic};

pub async fn get(engine: &Engine, proxy: &str, name: &str) -> Result<Toxic, ToxiproxyError> {
    engine.status_of(proxy).await?.toxics.into_iter().find(|toxic| toxic.name == name).ok_or_else(not_found)
}

pub fn not_found() -> ToxiproxyError {
    ToxiproxyError(StatusCode::NOT_FOUND, "toxic not found".into())
}

pub async fn create(engine: &Engine, proxy: &str, call: &Call, source: &str) -> Result<Toxic, ToxiproxyError> {
    let (existing, keys): (_, GoObject) = (engine.status_of(proxy).await?.toxics, parse(&call.body)?);
    let toxic = Toxic::new(&keys)?;
    if existing.iter().any(|known| known.name == toxic.name) {
        return Err(ToxiproxyError(StatusCode::CONFLICT, "toxic already exists".into()));
    }
    put(engine, proxy, toxic.updated(&keys)?, source).await
}

pub async fn update(
    engine: &Engine,
    proxy: &str,
    name: &str,
    call: &Call,
    source: &str,
) -> Result<Toxic, ToxiproxyError> {
    put(engine, proxy, get(engine, proxy, name).await?.updated(&parse(&call.body)?)?, source).await
}

async fn put(engine: &Engine, proxy: &str, toxic: Toxic, source: &str) -> Result<Toxic, ToxiproxyError> {
    let protocol = engine.proxy(proxy)?.snapshot().protocol();
    if toxic.rule().is_some_and(|rule| !rule.fault.suits(protocol)) {
        return Err(ToxiproxyError::bad(
            "this toxic needs raw TCP, and the proxy speaks HTTP: use the rule `hang` or `close`",
        ));
    }
    engine.put_lease(proxy, Terms::for_toxic(toxic.clone()), source).await?;
    Ok(toxic)
}
