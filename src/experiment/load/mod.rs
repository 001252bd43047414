//! Built-in load: what it sends, and how fast.

mod generator;
mod ledger;

use std::time::Duration;

use bytes::Bytes;
pub use generator::generate;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderValue, Method, Request};
pub use ledger::{Ledger, Tally};

use super::target::{Known, Target, UUID};
use crate::spec::yaml::{ConfigError, Node};
use crate::spec::{Files, Latency, Statuses, read_headers, read_method, read_name};
use crate::units;

const KEYS: [&str; 12] =
    ["to", "rate", "arrivals", "users", "think", "timeout", "method", "headers", "body", "body_file", "tls", "ok"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RATE: f64 = 1e6;
const MAX_USERS: u64 = 50_000;

pub struct Load {
    pub name: String,
    pub target: Target,
    pub timeout: Duration,
    pattern: Pattern,
    template: Request<Bytes>,
    has_uuid: bool,
    ok: Statuses,
}

enum Pattern {
    /// Requests come when they are due, whatever became of the earlier ones.
    Open { rate: f64, at_random: bool },
    /// Each user waits for an answer before asking again.
    Closed { users: u64, think: Option<Latency> },
}

impl Load {
    pub fn read(name: &Node, node: &Node, known: &Known, files: &mut Files) -> Result<Load, ConfigError> {
        let fields = node.fields(&KEYS)?;
        let target = Target::read(fields.require("to", "shop/checkout")?, fields.get("tls"), known, files)?;
        let pattern = match (fields.read("rate", units::frequency)?, fields.read("users", units::count)?) {
            (Some(rate), None) if (1e-6..=MAX_RATE).contains(&rate) => {
                fields.forbid(&["think"], "is for `users`: with a `rate`, nobody waits for an answer")?;
                let at_random =
                    fields.with("arrivals", |arrivals| arrivals.choice(&[("even", false), ("poisson", true)]))?;
                Pattern::Open { rate, at_random: at_random.unwrap_or(false) }
            }
            (None, Some(users @ ..=MAX_USERS)) => {
                fields.forbid(&["arrivals"], "is for a `rate`: each user asks again when answered")?;
                Pattern::Closed { users, think: fields.with("think", Latency::read)? }
            }
            (Some(_), None) => {
                return Err(fields.error("rate", format!("a rate is more than zero and at most {MAX_RATE}/s")));
            }
            (None, Some(_)) => return Err(fields.error("users", format!("a load takes at most {MAX_USERS} users"))),
            _ => {
                return Err(fields.error("users", "give either `rate: 100/s` (open loop) or `users: 10` (closed loop)"));
            }
        };
        let body = match (fields.with("body", Node::text)?, fields.with("body_file", |file| files.named_by(file))?) {
            (Some(_), Some(_)) => return Err(fields.error("body_file", "give `body` or `body_file`, not both")),
            (text, file) => text.map(str::as_bytes).or(file.as_deref()).map(Bytes::copy_from_slice),
        };
        let method =
            fields.read("method", read_method)?.unwrap_or(if body.is_some() { Method::POST } else { Method::GET });
        let mut headers = fields.with("headers", read_headers)?.unwrap_or_default();
        if matches!(method, Method::POST | Method::PUT | Method::PATCH) && body.as_ref().is_none_or(Bytes::is_empty) {
            headers.insert(CONTENT_LENGTH, 0.into());
        }
        let mut template = Request::new(body.unwrap_or_default());
        *template.uri_mut() = target.path.replace(UUID, "0").parse().unwrap_or_default();
        (*template.method_mut(), *template.headers_mut()) = (method, headers);
        let texts =
            template.headers().values().map(HeaderValue::as_bytes).chain([target.path.as_bytes(), template.body()]);
        let has_uuid = texts.into_iter().any(|text| str::from_utf8(text).is_ok_and(|text| text.contains(UUID)));
        Ok(Load {
            name: name.read(read_name)?,
            timeout: fields.read("timeout", units::period)?.unwrap_or(DEFAULT_TIMEOUT),
            ok: fields.with("ok", Statuses::read)?.unwrap_or_else(|| (200..300).collect()),
            has_uuid,
            template,
            target,
            pattern,
        })
    }

    /// A request's UUID is the same wherever it appears, and never repeats, whatever the seed: a service may well
    /// remember the keys of an earlier variant.
    fn request(&self) -> Request<Bytes> {
        let mut request = self.template.clone();
        if self.has_uuid {
            let uuid = uuid::Uuid::new_v4().to_string();
            let filled = |bytes: &[u8]| {
                str::from_utf8(bytes).map_or_else(|_| bytes.to_vec(), |text| text.replace(UUID, &uuid).into())
            };
            let header = |value: &HeaderValue| {
                HeaderValue::from_bytes(&filled(value.as_bytes())).unwrap_or_else(|_| value.clone())
            };
            *request.headers_mut() =
                request.headers().iter().map(|(name, value)| (name.clone(), header(value))).collect::<HeaderMap>();
            *request.uri_mut() = filled(self.target.path.as_bytes()).try_into().unwrap_or_default();
            *request.body_mut() = filled(request.body()).into();
        }
        request
    }
}
