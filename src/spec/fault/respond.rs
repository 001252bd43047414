//! `respond`: tarpit answers in the upstream's place.

use std::sync::Arc;

use super::reply::LastEvent;
use super::server_error::ServerError;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::reply::LocalReply;
use super::{Ending, Offset, Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::Fields;
use crate::spec::yaml::{ConfigError, Node};
use crate::{grpc, units};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    if protocol != Protocol::Http {
        return read_error(node, protocol);
    }
    let fields = fields(
        node,
        "status",
        &[&["status", "grpc_status", "headers", "body", "event", "after", "error", "message"], Point::KEYS],
    )?;
    fields.forbid(&["error", "message"], &protocol.is_not("a database or DNS"))?;
    if fields.get("messages").is_some()
        && fields.get("status").or(fields.get("grpc_status")).is_none()
        && fields.get("body").is_some()
    {
        return read_last_event(&fields);
    }
    fields.forbid(&["event"], "is for the last event of a stream: give `messages` and `body`, and no status")?;
    let reply = LocalReply {
        status: fields.read("status", read_status)?,
        grpc_status: fields.with("grpc_status", grpc_status)?,
        headers: fields.with("headers", read_headers)?.unwrap_or_default(),
        body: fields.with("body", |body| Ok(Bytes::from(body.text()?.to_owned())))?.unwrap_or_default(),
        ..LocalReply::default()
    };
    match reply.status {
        None if reply.grpc_status.is_none() => {
            return Err(node.error("`respond` needs `status: 503` or a `grpc_status`"));
        }
        Some(StatusCode::NO_CONTENT | StatusCode::RESET_CONTENT | StatusCode::NOT_MODIFIED) => {
            fields.forbid(&["body"], "cannot go with 204, 205 or 304")?
        }
        _ => {}
    }
    let point = Point::read(&fields, Stage::Request, protocol)?;
    match (point.stage, point.offset) {
        (Stage::Accept, _) => return Err(fields.error("at", "there is no request to answer at `accept`: use `at: request`")),
        (Stage::Response, Some(Offset::Messages(_))) if reply.status.is_none() => {}
        (Stage::Response, _) => fields.forbid(
            &["bytes", "messages"],
            "comes after the upstream's status has been sent: use `close` or `reset`, or `messages` with only a `body` or a `grpc_status`",
        )?,
        (Stage::Request, _) => {}
    }
    let after = fields.read("after", units::duration)?.unwrap_or_default();
    Ok((point, Step::End { after, ending: Ending::Respond(Arc::new(reply)) }))
}

fn read_error(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    let fields =
        fields(node, "error", &[&["error", "message", "after", "at", "status", "grpc_status", "headers", "body"]])?;
    fields.forbid(&["status", "grpc_status", "headers", "body"], &protocol.is_not("an HTTP"))?;
    let error = fields.require("error", "40001")?;
    if error.read(read_status).is_ok() {
        return Err(error.error(format!("an HTTP status {}: give one of its own errors", protocol.is_not("an HTTP"))));
    }
    error.read(|text| ServerError::read(text, protocol))?;
    let point = Point::read(&fields, Stage::Request, protocol)?;
    if point.stage != Stage::Request && !(protocol == Protocol::Dns && point.stage == Stage::Response) {
        return Err(fields.error(
            "at",
            "an error takes the place of the work, so it comes at `request`: to lose a reply, use `close: response`",
        ));
    }
    let one_line = |node: &Node| Ok(node.text()?.trim().replace(char::is_control, " "));
    let body = fields.with("message", one_line)?.unwrap_or_default().into();
    let reply = LocalReply { error: Some(one_line(error)?), body, ..LocalReply::default() };
    let after = fields.read("after", units::duration)?.unwrap_or_default();
    Ok((point, Step::End { after, ending: Ending::Respond(Arc::new(reply)) }))
}

fn read_last_event(fields: &Fields) -> Result<(Point, Step), ConfigError> {
    fields.forbid(&["headers"], "cannot follow the messages of a stream: remove it")?;
    let point = Point::read(fields, Stage::Response, Protocol::Http)?;
    if point.stage != Stage::Response {
        return Err(fields.error("at", "a last event goes to the caller: use `at: response`"));
    }
    let event = LastEvent {
        name: fields.with("event", |name| Ok(name.text()?.trim().replace(char::is_control, " ")))?,
        data: fields.require("body", "'{}'")?.text()?.to_owned(),
    };
    Ok((
        point,
        Step::LastEvent { after: fields.read("after", units::duration)?.unwrap_or_default(), event: Arc::new(event) },
    ))
}

pub fn read_status(text: &str) -> Result<StatusCode, String> {
    let status = text.trim().parse().ok().filter(|status: &StatusCode| (200..600).contains(&status.as_u16()));
    status.ok_or_else(|| format!("`{text}` is not a status from 200 to 599"))
}

fn grpc_status(node: &Node) -> Result<u8, ConfigError> {
    let named: Vec<(&str, u8)> = grpc::STATUSES.into_iter().zip(0..).collect();
    match node.text()?.trim().parse::<u8>() {
        Ok(number) if usize::from(number) < named.len() => Ok(number),
        _ => node.choice(&named),
    }
}

pub(super) fn read_header_name(node: &Node) -> Result<HeaderName, ConfigError> {
    match node.read(|name| name.trim().parse().map_err(|_| format!("`{name}` is not a header name")))? {
        name @ (CONTENT_LENGTH | TRANSFER_ENCODING) => {
            Err(node.error(format!("tarpit sets `{name}` from the body: remove it")))
        }
        name => Ok(name),
    }
}

/// Headers for a message that tarpit makes. A list repeats a header.
pub fn read_headers(node: &Node) -> Result<HeaderMap, ConfigError> {
    let mut headers = HeaderMap::new();
    for (key, values) in node.entries()? {
        let name = read_header_name(key)?;
        let value = |text: &str| {
            HeaderValue::from_str(text.trim()).map_err(|_| "a header value cannot hold control characters".into())
        };
        for value in values.one_or_more(|node| node.read(value))? {
            headers.try_append(&name, value).map_err(|_| key.error("too many headers"))?;
        }
    }
    Ok(headers)
}
