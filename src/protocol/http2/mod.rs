//! HTTP/2, directly on the h2 crate: hyper offers no chosen GOAWAY code, no 1xx and no say in flow control.

mod body;
mod client;
mod frames;
mod server;
mod shared;
mod window;

pub use client::Http2Connection;
pub use server::serve;

/// Streams that one connection may have open, or reset and not yet noticed. A delay or a burst of timeouts fills
/// the usual limits of 100 and 20 at once, which would be a fault that no rule asked for.
const MAX_STREAMS: u32 = 250_000;
/// h2's allowance for small unread DATA frames, which a drip produces by the thousand.
const DATA_FRAME_BUDGET: usize = 64 << 20;
