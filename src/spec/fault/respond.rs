//! `respond`: tarpit answers in the upstream's place.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::reply::LocalReply;
use super::{Ending, Offset, Point, Protocol, Stage, Step, fields};
use crate::spec::yaml::{ConfigError, Node};
use crate::{grpc, units};

pub(super) fn read(node: &Node, protocol: Protocol) -> Result<(Point, Step), ConfigError> {
    if protocol == Protocol::Tcp {
        return Err(node.error("`respond` needs an HTTP upstream, and this one is raw TCP: use `reset` or `close`"));
    }
    let fields = fields(node, "status", &[&["status", "grpc_status", "headers", "body", "after"], Point::KEYS])?;
    let reply = LocalReply {
        status: fields.read("status", read_status)?,
        grpc_status: fields.with("grpc_status", grpc_status)?,
        headers: fields.with("headers", read_headers)?.unwrap_or_default(),
        body: fields.with("body", |body| Ok(Bytes::from(body.text()?.to_owned())))?.unwrap_or_default(),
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
            "comes after the upstream's status has been sent: use `close` or `reset`, or `messages` with only a `grpc_status`",
        )?,
        (Stage::Request, _) => {}
    }
    let after = fields.read("after", units::duration)?.unwrap_or_default();
    Ok((point, Step::End { after, ending: Ending::Respond(Arc::new(reply)) }))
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

/// Headers for a message that tarpit makes. A list repeats a header.
pub fn read_headers(node: &Node) -> Result<HeaderMap, ConfigError> {
    let mut headers = HeaderMap::new();
    for (key, values) in node.entries()? {
        let name: HeaderName =
            key.read(|name| name.trim().parse().map_err(|_| format!("`{name}` is not a header name")))?;
        if name == CONTENT_LENGTH || name == TRANSFER_ENCODING {
            return Err(key.error(format!("tarpit sets `{name}` from the body: remove it")));
        }
        let value = |text: &str| {
            HeaderValue::from_str(text.trim()).map_err(|_| "a header value cannot hold control characters".into())
        };
        for value in values.one_or_more(|node| node.read(value))? {
            headers.try_append(&name, value).map_err(|_| key.error("too many headers"))?;
        }
    }
    Ok(headers)
}
