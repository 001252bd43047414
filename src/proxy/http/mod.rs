//! HTTP. `h1` and `h2` turn either version into a head and a [`Body`](crate::fault::Body), on the caller's side and
//! on the upstream's; what lies between them is written once.

mod answer;
mod attempt;
mod delivery;
mod faulted;
mod h1;
mod h2;
mod own;
mod reply;
mod translate;
mod upstreams;

pub use delivery::Delivery;
pub use reply::ReplyPost;

use super::connection::Connection;
use crate::net::End;

/// Of a message head, in either version and from either side.
const MAX_HEAD_SIZE: usize = 256 << 10;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
/// What `corrupt: framing` sends. It is neither a status line nor, read as HTTP/2, a frame of legal size.
const GARBAGE: &[u8] = b"\xff\xff\xff\x00\x00tarpit: this is not HTTP\r\n\r\n";

/// Takes a 1xx response on its way to the caller.
type Interim<'a> = &'a dyn Fn(http::Response<()>);

pub async fn serve(connection: &Connection) -> End {
    match connection.begins_with(HTTP2_PREFACE).await {
        Some(true) => Box::pin(h2::serve(connection)).await,
        Some(false) => Box::pin(h1::serve(connection)).await,
        None => End::Fin,
    }
}
