//! Sockets, TLS, DNS and precise timers: all platform code and any `unsafe`.
#![allow(unsafe_code)]

mod address;
pub mod buffer;
mod caller;
mod child;
pub mod client;
pub mod descriptors;
mod dial;
mod intake;
mod listener;
pub mod memory;
mod outflow;
mod own_ports;
mod read_ahead;
mod socket;
mod splice;
pub mod supervisor;
mod sys;
mod tcp;
pub mod timer;
pub mod tls;
#[cfg(target_os = "linux")]
pub mod trap;
pub mod udp;

pub use address::{Endpoint, Listen, from_here, listen_address, unix_path};
pub use caller::Caller;
pub use child::{Child, Signaller, remember_nohup};
pub use dial::{DialError, Dialer, Resolution};
pub use listener::{Accepted, Acceptor, BindError, Mode, Port};
pub use own_ports::{OwnPort, is_own};
pub use socket::{End, Socket};
pub use splice::Spliced;
pub use sys::{CAN_BLACKHOLE, SocketState, can_drop_packets, cores_online, sockets_toward};
#[cfg(target_os = "linux")]
pub use sys::{SocketRow, list_sockets};
pub use tcp::Dialling;
/// Follows tokio's clock, so that logic can be tested on paused time.
pub use tokio::time::Instant;
