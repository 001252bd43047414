//! The keys of `retry`.

use std::fmt;
use std::time::Duration;

use http::Method;

use crate::metrics::Code;
use crate::spec::rule::{Statuses, read_method};
use crate::spec::yaml::{ConfigError, Node};
use crate::units::{Size, Time};
use crate::{grpc, units};

const MAX_ATTEMPTS: u64 = 100;

#[derive(Clone, PartialEq)]
pub struct Retry {
    pub attempts: u64,
    pub backoff: Duration,
    pub on: Vec<RetryOn>,
    /// Methods to retry although they are not idempotent.
    pub methods: Vec<Method>,
    pub max_body: u64,
}

#[derive(Clone, PartialEq)]
pub enum RetryOn {
    /// The connection failed or broke before an answer.
    Error,
    /// A timeout guard further in gave up.
    Timeout,
    Status(Box<Statuses>),
    Grpc(u8),
}

impl Retry {
    pub fn read(node: &Node) -> Result<Retry, ConfigError> {
        let fields = node.fields_or_short("attempts", &["attempts", "backoff", "on", "methods", "max_body"])?;
        let attempts = fields.read("attempts", |text| match units::count(text)? {
            attempts @ ..=MAX_ATTEMPTS => Ok(attempts),
            _ => Err(format!("`{text}` is over the limit of {MAX_ATTEMPTS} attempts")),
        })?;
        let usual = || {
            vec![
                RetryOn::Error,
                RetryOn::Timeout,
                RetryOn::Status(Box::new((500..600).collect())),
                RetryOn::Grpc(grpc::UNAVAILABLE),
            ]
        };
        Ok(Retry {
            attempts: attempts.unwrap_or(3),
            backoff: fields.read("backoff", units::duration)?.unwrap_or(Duration::from_millis(25)),
            on: fields.with("on", |on| on.one_or_more(|failure| failure.read(RetryOn::read)))?.unwrap_or_else(usual),
            methods: fields
                .with("methods", |methods| methods.one_or_more(|method| method.read(read_method)))?
                .unwrap_or_default(),
            max_body: fields.read("max_body", units::size)?.unwrap_or(1 << 20),
        })
    }
}

impl RetryOn {
    fn read(text: &str) -> Result<RetryOn, String> {
        let word = text.trim().to_ascii_lowercase();
        match (word.as_str(), grpc::STATUSES.iter().position(|name| name.eq_ignore_ascii_case(&word))) {
            ("error" | "reset", _) => Ok(RetryOn::Error),
            ("timeout", _) => Ok(RetryOn::Timeout),
            (_, Some(status)) => Ok(RetryOn::Grpc(status as u8)),
            _ => match Statuses::range(text) {
                Ok(range) => Ok(RetryOn::Status(Box::new(range.collect()))),
                Err(_) => Err(format!(
                    "`{text}` is not `error`, `timeout`, a status such as `503` or `5xx`, or a gRPC status name"
                )),
            },
        }
    }
}

impl fmt::Display for Retry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "retry up to {} attempts, backoff {}, on", self.attempts, Time(self.backoff))?;
        self.on.iter().try_for_each(|failure| match failure {
            RetryOn::Error => f.write_str(" error"),
            RetryOn::Timeout => f.write_str(" timeout"),
            RetryOn::Status(statuses) => write!(f, " {statuses}"),
            RetryOn::Grpc(status) => write!(f, " {}", Code::Grpc(*status)),
        })?;
        self.methods.iter().try_for_each(|method| write!(f, ", {method} too"))?;
        write!(f, ", bodies up to {}", Size(self.max_body))
    }
}
