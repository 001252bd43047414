//! Toxiproxy's toxics. Each sits on a lease without end.

use http::StatusCode;

use super::{Failure, parse};
use crate::admin::Call;
use crate::config::{GoObject, Toxic};
use crate::proxy::{Engine, Terms};

pub async fn get(engine: &Engine, proxy: &str, name: &str) -> Result<Toxic, Failure> {
    engine.status_of(proxy).await?.toxics.into_iter().find(|toxic| toxic.name == name).ok_or_else(not_found)
}

pub fn not_found() -> Failure {
    Failure(StatusCode::NOT_FOUND, "toxic not found".into())
}

pub async fn create(engine: &Engine, proxy: &str, call: &Call, source: &str) -> Result<Toxic, Failure> {
    let (existing, keys): (_, GoObject) = (engine.status_of(proxy).await?.toxics, parse(&call.body)?);
    let toxic = Toxic::new(&keys)?;
    if existing.iter().any(|known| known.name == toxic.name) {
        return Err(Failure(StatusCode::CONFLICT, "toxic already exists".into()));
    }
    put(engine, proxy, toxic.updated(&keys)?, source).await
}

pub async fn update(engine: &Engine, proxy: &str, name: &str, call: &Call, source: &str) -> Result<Toxic, Failure> {
    put(engine, proxy, get(engine, proxy, name).await?.updated(&parse(&call.body)?)?, source).await
}

async fn put(engine: &Engine, proxy: &str, toxic: Toxic, source: &str) -> Result<Toxic, Failure> {
    let protocol = engine.proxy(proxy)?.setup().protocol();
    if toxic.rule().is_some_and(|rule| !rule.fault.suits(protocol)) {
        return Err(Failure::bad(
            "this toxic needs raw TCP, and the proxy speaks HTTP: use the rule `hang` or `close`",
        ));
    }
    engine.put_lease(proxy, Terms::for_toxic(toxic.clone()), source).await?;
    Ok(toxic)
}
