//! The other end of the control API, for the command line and for remote experiments.

use std::fmt;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Method, Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Token;
use crate::net::client::Client;

pub struct ApiClient {
    pub client: Client,
    pub token: Option<Token>,
    /// The address to show in errors.
    pub address: String,
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct ApiError {
    /// `None` if there was no answer.
    pub status: Option<StatusCode>,
    message: String,
}

/// The path with these segments under `/api`.
pub fn path_of(segments: &[&str]) -> String {
    segments
        .iter()
        .fold("/api".to_owned(), |path, segment| format!("{path}/{}", utf8_percent_encode(segment, NON_ALPHANUMERIC)))
}

impl ApiClient {
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, ApiError> {
        let mut request = Request::builder().method(method).uri(path);
        request = request
            .header(USER_AGENT, concat!("tarpit/", env!("CARGO_PKG_VERSION")))
            .header(CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, token.header());
        }
        let exchange = async {
            let request = request
                .body(body.map(Value::to_string).unwrap_or_default().into())
                .map_err(|error| error.to_string())?;
            let mut reply = self.client.send(request).await.map_err(|failure| failure.to_string())?;
            Ok((reply.status, reply.collect().await.map_err(|failure| failure.to_string())?))
        };
        let answered: Result<_, String> =
            tokio::time::timeout(self.timeout, exchange).await.unwrap_or(Err("it did not answer".into()));
        let (status, body) = answered.map_err(|cause| ApiError {
            status: None,
            message: format!("cannot reach tarpit at {}: {cause}", self.address),
        })?;

        let refused = |message| ApiError { status: Some(status), message };
        let not_ours =
            || refused(format!("{} answered {status}, but not as tarpit's admin address would", self.address));
        let json: Value =
            if body.is_empty() { Value::Null } else { serde_json::from_slice(&body).map_err(|_| not_ours())? };
        match json["error"].as_str() {
            _ if status.is_success() => serde_json::from_value(json).map_err(|_| not_ours()),
            Some(cause) if status == StatusCode::UNAUTHORIZED => {
                Err(refused(format!("{cause}: set --admin-token-file or TARPIT_ADMIN_TOKEN")))
            }
            Some(cause) => Err(refused(cause.to_owned())),
            None => Err(not_ours()),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}
