//! Requests to stop.

use rustix::process::Signal;
use tokio::signal::unix;
use tokio::signal::unix::{SignalKind, signal};

use crate::net::Signaller;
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

    /// Ctrl-C and Ctrl-\ are the business of a trapped command alone, which may go on after them and then needs tarpit.
    pub async fn next_around(&mut self, trapped: &Signaller) -> std::io::Result<Signal> {
        let _quits = signal(SignalKind::quit())?;
        loop {
            match self.next().await {
                Signal::INT => trapped.send(Signal::INT),
                stop => return Ok(stop),
            }
        }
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
