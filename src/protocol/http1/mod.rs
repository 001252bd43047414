//! HTTP/1.0 and 1.1, on hyper.

mod body;
mod client;
mod departure;
mod driver;
mod proxy_client;
mod server;
mod target;
mod wire;

pub use client::{Http1Connection, IdlePool, Owner};
pub use server::serve;

const MAX_HEADERS: usize = 500;

fn opens_tunnel(status: http::StatusCode, is_connect: bool) -> bool {
    status == http::StatusCode::SWITCHING_PROTOCOLS || (is_connect && status.is_success())
}
