//! The control API. `openapi.yaml` describes it.

use std::time::Duration;

use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::findings::findings_of;
use super::{ApiResponse, Call, empty, error, json, schema, wrong_method};
use crate::analysis::finding::Finding;
use crate::control::{ControlError, Engine, Leaseholder, OpenConnections, ProxyStatus, RuleStatus, Terms};
use crate::spec::yaml::{ConfigError, Node, restore_secrets, unknown};
use crate::spec::{Config, Files, Guard, Rule, read_name};
use crate::spool::api::{
    Parameters, Verb, {self as spool},
};
use crate::units;

/// The lease of a rule for which none was given.
const DEFAULT_LEASE: Duration = Duration::from_secs(300);

/// The status of every proxy, and the findings.
#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub proxies: Vec<ProxyStatus>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// What has not been intercepted, although it was asked for.
    #[serde(default)]
    pub misses: Vec<String>,
}

pub async fn answer(engine: &Engine, call: &Call) -> ApiResponse {
    route(engine, call).await.unwrap_or_else(|cause| {
        let status = match cause {
            ControlError::Invalid(_) => StatusCode::BAD_REQUEST,
            ControlError::NotFound(_) => StatusCode::NOT_FOUND,
            ControlError::Conflict(_) | ControlError::CannotListen(_) => StatusCode::CONFLICT,
            ControlError::Stopping | ControlError::Failed(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        error(status, &cause.to_string())
    })
}

async fn route(engine: &Engine, call: &Call) -> Result<ApiResponse, ControlError> {
    let (source, ok) = (&call.source("the API"), StatusCode::OK);
    let method = if call.head.method == Method::HEAD { "GET" } else { call.head.method.as_str() };
    if let ["spool", rest @ ..] = &call.segments()[1..] {
        return route_spool(engine, call, rest, method).await;
    }
    if method == "DELETE" {
        parameters(call, &[])?;
    }
    Ok(match (&call.segments()[1..], method) {
        (["openapi.json"], "GET") => json(ok, schema::openapi().map_err(invalid)?),
        (["proxies"], "GET") => json(
            ok,
            Overview { proxies: engine.status().await, findings: findings_of(engine), misses: engine.misses() },
        ),
        (["openapi.json"] | ["proxies"], _) => wrong_method("GET, HEAD"),

        (["rules"], "DELETE") => lifted(engine.clear(None, None, source).await?),
        (["rules"], _) => wrong_method("DELETE"),

        (["proxies", proxy], "GET") => json(ok, engine.status_of(proxy).await?),
        (["proxies", proxy], "PUT") => put_proxy(engine, proxy, call, source).await?,
        (["proxies", proxy], "DELETE") => {
            engine.remove_proxy(proxy, OpenConnections::Finish, source).await?;
            empty(StatusCode::NO_CONTENT)
        }

        (["proxies", proxy, "rules"], "GET") => json(ok, json!({ "rules": engine.status_of(proxy).await?.rules })),
        (["proxies", proxy, "rules"], "POST") => put_rule(engine, proxy, None, call, source).await?,
        (["proxies", proxy, "rules"], "DELETE") => lifted(engine.clear(Some(proxy), None, source).await?),
        (["proxies", _, "rules"], _) => wrong_method("GET, HEAD, POST, DELETE"),

        (["proxies", proxy, "rules", rule], "GET") => json(ok, engine.status_of_rule(proxy, rule).await?),
        (["proxies", proxy, "rules", rule], "PUT") => put_rule(engine, proxy, Some(rule), call, source).await?,
        (["proxies", proxy, "rules", rule], "DELETE") => {
            let status = engine.status_of_rule(proxy, rule).await?;
            engine.clear(Some(proxy), Some(rule), source).await?;
            json(ok, RuleStatus { armed: false, active: 0, expires_in_seconds: None, ..status })
        }
        (["proxies", _] | ["proxies", _, "rules", _], _) => wrong_method("GET, HEAD, PUT, DELETE"),

        (["proxies", proxy, "leases", holder], "PUT") => put_lease(engine, proxy, holder, call, source).await?,
        (["proxies", proxy, "leases", holder], "DELETE") => {
            let ended =
                engine.end_leases(proxy, |known| *known == Leaseholder::Client(holder.to_string()), source).await?;
            json(ok, ended.ok_or_else(|| ControlError::NotFound(format!("`{holder}` has no lease here")))?)
        }
        (["proxies", _, "leases", _], _) => wrong_method("PUT, DELETE"),

        _ => return Err(no_such_path()),
    })
}

async fn route_spool(engine: &Engine, call: &Call, path: &[&str], method: &str) -> Result<ApiResponse, ControlError> {
    let (verb, id) = match (path, method) {
        ([], "GET") => (Verb::Count, None),
        ([], _) => return Ok(wrong_method("GET, HEAD")),
        (["messages", id @ .., "retry"], "POST") if id.len() < 2 => (Verb::Retry, id.first()),
        (["messages", .., "retry"], _) => return Ok(wrong_method("POST")),
        (["messages", id @ ..], "GET") if id.len() < 2 => (Verb::Read, id.first()),
        (["messages", id @ ..], "DELETE") if id.len() < 2 => (Verb::Purge, id.first()),
        (["messages"] | ["messages", _], _) => return Ok(wrong_method("GET, HEAD, DELETE")),
        _ => return Err(no_such_path()),
    };
    let given = parameters(call, verb.parameters(id.is_some()))?;
    let answer = spool::perform(engine.spools(), verb, id.copied(), &given).await?;
    if matches!(verb, Verb::Retry | Verb::Purge) {
        tracing::info!(source = call.source("the API"), "spool: {answer}");
    }
    Ok(json(StatusCode::OK, answer))
}

fn no_such_path() -> ControlError {
    ControlError::NotFound("no such path: /api/openapi.json lists them".into())
}

async fn put_proxy(engine: &Engine, name: &str, call: &Call, source: &str) -> Result<ApiResponse, ControlError> {
    let lease = asked_lease(call)?;
    let (mut body, own_name) = (object(call)?, name.to_owned());
    check_name(&mut body, name)?;
    // Off this thread, since reading a proxy may resolve DNS names.
    let read = tokio::task::spawn_blocking(move || {
        let proxy = (Node::from_json(&own_name.into()), Node::from_json(&body.into()));
        Config::read_proxies(&[proxy], &mut Files::forbidden()).map_err(invalid)
    });
    let status = if engine.proxy(name.trim()).is_ok() { StatusCode::OK } else { StatusCode::CREATED };
    for mut config in read.await.map_err(|error| ControlError::Invalid(error.to_string()))?? {
        // The proxy's rules and guards are leased like everything from the API, so that they expire too.
        let rules = std::mem::take(&mut config.rules).into_iter().map(|rule| (lease_of(&rule, lease), rule));
        let mut leases: Vec<_> = rules.map(|(length, rule)| Terms::for_rule(rule, length)).collect();
        let longest_rule = leases.iter().filter_map(|terms| terms.length).max();
        let length = lease.unwrap_or(longest_rule.or(Some(DEFAULT_LEASE)));
        leases.push(Terms::for_proxy(std::mem::take(&mut config.guards), length));
        engine.put_proxy(config, leases, OpenConnections::Finish, source).await?;
    }
    Ok(json(status, engine.status_of(name.trim()).await?))
}

async fn put_rule(
    engine: &Engine,
    proxy: &str,
    name: Option<&str>,
    call: &Call,
    source: &str,
) -> Result<ApiResponse, ControlError> {
    engine.expect_destination(proxy).await?;
    let (snapshot, mut body) = (engine.proxy(proxy)?.snapshot(), object(call)?);
    // So that what a GET gave can be put again.
    body.retain(|key, _| !RuleStatus::READ_ONLY.contains(&key.as_str()));
    if let Some(name) = name {
        check_name(&mut body, name)?;
        body.insert("name".into(), name.into());
    }
    let known = body.get("name").and_then(|name| snapshot.rules.named(name.as_str()?).ok());
    let mut body = Value::from(body);
    restore_secrets(&mut body, &known.map(|armed| armed.rule.written()).unwrap_or_default())
        .map_err(ControlError::Invalid)?;
    let (rule, _) = snapshot.with_context(|context| Rule::read(&Node::from_json(&body), context)).map_err(invalid)?;
    let length = lease_of(&rule, asked_lease(call)?);
    let name = rule.name.clone();
    engine.put_lease(proxy, Terms::for_rule(rule, length), source).await?;
    Ok(json(StatusCode::OK, engine.status_of_rule(proxy, &name).await?))
}

/// `Some(None)` is for ever.
type AskedLease = Option<Option<Duration>>;

fn asked_lease(call: &Call) -> Result<AskedLease, ControlError> {
    parameters(call, &["lease"])?
        .get("lease")
        .map(|length| units::period_or_forever(length))
        .transpose()
        .map_err(ControlError::Invalid)
}

/// By default, a rule that ends by itself stays a while longer, for its counters to be read.
fn lease_of(rule: &Rule, asked: AskedLease) -> Option<Duration> {
    asked.unwrap_or(Some(DEFAULT_LEASE + rule.planned_time()))
}

async fn put_lease(
    engine: &Engine,
    proxy: &str,
    holder: &str,
    call: &Call,
    source: &str,
) -> Result<ApiResponse, ControlError> {
    engine.expect_destination(proxy).await?;
    let (snapshot, body) = (engine.proxy(proxy)?.snapshot(), Node::from_json(&object(call)?.into()));
    let holder = Leaseholder::Client(read_name(holder).map_err(ControlError::Invalid)?);
    let terms = snapshot.with_context(|context| {
        let fields = body.fields(&["for", "rules", "guards"])?;
        let list = |key| fields.with(key, Node::list).map(Option::unwrap_or_default);
        let length = Some(fields.require("for", "10s")?.read(units::period)?);
        let (rules, guards) =
            (Rule::read_all(list("rules")?, context)?, Guard::read_all(list("guards")?, context, false)?);
        Ok(Terms { holder, rules, guards, length, toxic: None })
    });
    let terms = terms.map_err(invalid)?;
    Ok(match spool::flag(&parameters(call, &["dry_run"])?, "dry_run")? {
        true => empty(StatusCode::NO_CONTENT),
        false => json(StatusCode::OK, engine.put_lease(proxy, terms, source).await?),
    })
}

fn lifted(rules: Vec<(String, std::sync::Arc<str>)>) -> ApiResponse {
    let rules: Vec<_> = rules.iter().map(|(proxy, rule)| json!({ "proxy": proxy, "rule": &**rule })).collect();
    json(StatusCode::OK, json!({ "lifted": rules }))
}

fn object(call: &Call) -> Result<Map<String, Value>, ControlError> {
    let text = encoding_rs::UTF_8.decode(&call.body).0;
    serde_json::from_str(&text)
        .map_err(|error| ControlError::Invalid(format!("the body must be a JSON object: {error}")))
}

/// Takes `name` out of a body, where it may only repeat the path.
fn check_name(body: &mut Map<String, Value>, name: &str) -> Result<(), ControlError> {
    match body.shift_remove("name") {
        Some(other) if other != name => {
            Err(ControlError::Invalid(format!("the path names `{name}`, but the body names {other}")))
        }
        _ => Ok(()),
    }
}

/// Reads the query. Unknown parameters are refused, so that a misspelling is noticed.
fn parameters(call: &Call, known: &[&str]) -> Result<Parameters, ControlError> {
    let mut given = Parameters::new();
    for (name, value) in form_urlencoded::parse(call.head.uri.query().unwrap_or_default().as_bytes()) {
        if !known.contains(&&*name) {
            return Err(ControlError::Invalid(unknown("parameter", &name, known.iter().copied())));
        }
        if given.insert(name.to_string(), value.into_owned()).is_some() {
            return Err(ControlError::Invalid(format!("`{name}` is given twice: remove one")));
        }
    }
    Ok(given)
}

fn invalid(error: ConfigError) -> ControlError {
    ControlError::Invalid(error.into_message())
}
