//! Chooses the module that speaks to a connection.

use std::time::Duration;

use super::{http1, http2};
use crate::net::{End, Instant};
use crate::relay::Connection;
use crate::spec::Protocol;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

/// A probe closes sooner than this.
const GREETING_WAIT: Duration = Duration::from_millis(250);

/// Returns how the connection is to end. Each protocol is boxed, so that only the chosen one takes memory.
pub async fn serve(connection: &Connection) -> End {
    let protocol = connection.downstream.upstream().config.scheme.protocol();
    match protocol {
        Protocol::Postgres | Protocol::Mysql | Protocol::Redis => {
            Box::pin(super::database::serve(connection, protocol)).await.unwrap_or_else(|end| end)
        }
        Protocol::Dns => Box::pin(super::dns::serve(connection)).await,
        Protocol::Tcp | Protocol::Udp | Protocol::Any => Box::pin(super::tcp::serve(connection)).await,
        Protocol::Http => serve_http(connection).await,
    }
}

async fn serve_http(connection: &Connection) -> End {
    let (destination, connected) = (&connection.downstream.destination, Instant::now());
    match connection.begins_with(HTTP2_PREFACE).await {
        Some(has_preface) if has_preface || connection.socket.protocol().is_some_and(|agreed| agreed == b"h2") => {
            Box::pin(http2::serve(connection)).await
        }
        Some(_) => Box::pin(http1::serve(connection)).await,
        None => {
            let advice = destination.tcp_advice();
            if connected.elapsed() > GREETING_WAIT && !advice.is_empty() && !connection.downstream.is_draining() {
                destination.warn(
                    "silent_caller",
                    format_args!("a caller sent nothing and left, as if it had waited for a greeting{advice}"),
                );
            }
            End::Fin
        }
    }
}
