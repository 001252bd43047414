//! A reply that tarpit gives in the upstream's place.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::metrics::Code;

/// A gRPC call gets `grpc_status` if it is set. Every other request gets `status`.
#[derive(Debug, Default, PartialEq)]
pub struct LocalReply {
    pub status: Option<StatusCode>,
    pub grpc_status: Option<u8>,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// For a database or a name server, as it was written. `body` is then its message.
    pub error: Option<String>,
}

/// What tarpit sends as the last message of a stream.
#[derive(PartialEq)]
pub struct LastEvent {
    /// The `event` field of a server-sent event.
    pub name: Option<String>,
    pub data: String,
}

impl LocalReply {
    /// A reply with `text` as its body.
    pub fn plain(status: StatusCode, grpc_status: Option<u8>, text: &str) -> Arc<LocalReply> {
        let body = format!("tarpit: {text}\n").into();
        Arc::new(LocalReply { status: Some(status), grpc_status, body, ..LocalReply::default() })
    }
}

/// The alternate form adds what may be secret.
impl fmt::Display for LocalReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let codes = [self.status.map(|status| Code::Http(status.as_u16())), self.grpc_status.map(Code::Grpc)];
        codes.iter().flatten().try_for_each(|code| write!(f, " {code}"))?;
        self.error.iter().try_for_each(|error| write!(f, " {error}"))?;
        if f.alternate() {
            self.headers
                .iter()
                .try_for_each(|(name, value)| write!(f, " {name}={}", value.as_bytes().escape_ascii()))?;
            write!(f, " {}", self.body.escape_ascii())?;
        }
        Ok(())
    }
}
