//! HTTP. `h1` and `h2` turn either version into a head and a [`Body`](crate::fault::Body), on the caller's side and
//! on the upstream's; what lies between them is written once.

mod answer;
mod attempt;
mod delivery;
mod faulted;
mod h1;
mod h2;
mod own;
mod redirect;
mod reply;
mod translate;
mod upstreams;

use std::time::Duration;

pub use delivery::Delivery;
pub use reply::ReplyPost;

use super::connection::Connection;
use crate::fault::{Body, Break};
use crate::net::{End, Instant};

/// Of a message head, in either version and from either side.
const MAX_HEAD_SIZE: usize = 256 << 10;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
/// What `corrupt: framing` sends. It is neither a status line nor, read as HTTP/2, a frame of legal size.
const GARBAGE: &[u8] = b"\xff\xff\xff\x00\x00tarpit: this is not HTTP\r\n\r\n";

/// A probe closes sooner than this.
const GREETING_WAIT: Duration = Duration::from_millis(250);

/// What became of a request on one upstream connection.
enum Sent {
    Yes(Result<http::Response<Body>, Break>),
    /// The connection was no longer usable, and nothing was written to it.
    No(Box<http::request::Parts>, Body),
    /// It was written, but the upstream provably never took it. With what the caller gets unless it is sent again.
    NotTaken(Break),
}

/// Takes a 1xx response on its way to the caller.
type Interim<'a> = &'a dyn Fn(http::Response<()>);

pub async fn serve(connection: &Connection) -> End {
    let (proxy, connected) = (&connection.caller.proxy, Instant::now());
    match connection.begins_with(HTTP2_PREFACE).await {
        Some(has_preface) if has_preface || connection.socket.protocol().is_some_and(|agreed| agreed == b"h2") => {
            Box::pin(h2::serve(connection)).await
        }
        Some(_) => Box::pin(h1::serve(connection)).await,
        None => {
            let advice = proxy.tcp_advice();
            if connected.elapsed() > GREETING_WAIT && !advice.is_empty() && !connection.caller.is_draining() {
                proxy.warn(
                    "silent_caller",
                    format_args!("a caller sent nothing and left, as if it had waited for a greeting{advice}"),
                );
            }
            End::Fin
        }
    }
}
