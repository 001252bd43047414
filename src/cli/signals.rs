//! Requests to stop.

use rustix::process::Signal;
use tokio::signal::unix;
use tokio::signal::unix::{SignalKind, signal};

use crate::net::remember_nohup;

pub struct Stops {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Stops {
    pub fn listen() -> std::io::Result<Stops> {
        remember_nohup();
        Ok(Stops { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::TERM,
            _ = self.interrupt.recv() => Signal::INT,
        }
    }
}

/// Resolves on a request to stop. SIGHUP counts too, since these commands have nothing to reload.
pub fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut stops, mut hangups) = (Stops::listen()?, signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! {
            _ = stops.next() => {}
            _ = hangups.recv() => {}
        }
    })
}
