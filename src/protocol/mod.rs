//! One module for each protocol. Each splits traffic into exchanges, describes one for the matchers, and passes a
//! fault's abort on in its own terms.

mod database;
mod datagram;
pub mod greeting;
mod http;
mod http1;
mod http2;
mod select;
mod tcp;

#[cfg(any(fuzzing, test))]
pub use database::fuzz::run as fuzz_databases;
pub use datagram::{DatagramPort, dns};
pub use http::SpoolTransport;
pub use select::serve;
