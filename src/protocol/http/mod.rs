//! HTTP. `h1` and `h2` turn either version into a head and a [`Body`](crate::fault::Body), on the caller's side and
//! on the upstream's; what lies between them is written once.

mod attempt;
mod edit;
mod faulted;
mod local_reply;
mod peek;
mod redirect;
mod respond;
mod transport;

pub mod translate;
mod upstreams;

pub use respond::{ResponseBody, answer};
pub use transport::SpoolTransport;
pub use upstreams::Upstreams;

use crate::fault::{Abort, Body};

/// Of a message head, in either version and from either side.
pub const MAX_HEAD_SIZE: usize = 256 << 10;
/// What `corrupt: framing` sends. It is neither a status line nor, read as HTTP/2, a frame of legal size.
pub const GARBAGE: &[u8] = b"\xff\xff\xff\x00\x00tarpit: this is not HTTP\r\n\r\n";

/// What became of a request on one upstream connection.
pub enum Sent {
    Yes(Result<http::Response<Body>, Abort>),
    /// The connection was no longer usable, and nothing was written to it.
    No(Box<http::request::Parts>, Body),
    /// It was written, but the upstream provably never took it. With what the caller gets unless it is sent again.
    NotTaken(Abort),
}

/// Takes a 1xx response on its way to the caller.
pub type Interim<'a> = &'a dyn Fn(http::Response<()>);
