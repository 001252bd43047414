//! DNS and raw UDP, whose exchanges are single messages.

pub mod dns;
mod faulted;
mod port;
mod udp;

pub use port::DatagramPort;
