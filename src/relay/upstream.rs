//! Opening a connection to a proxy's upstream.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::net::Resolution;
use crate::net::descriptors::Account;
use crate::net::tls::{Offer, UpstreamTls};
use crate::net::{DialError, Dialer, End, Socket};
use crate::spec::upstream::UpstreamConfig;

/// How long an upstream gets to take the bytes that came before a fault.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Upstream {
    pub config: UpstreamConfig,
    dialer: Dialer,
    /// For how long it is known to leave an idle HTTP/1 connection open.
    pub survived_idle: Mutex<Duration>,
}

impl Upstream {
    pub fn new(config: UpstreamConfig, descriptors: &Account) -> Arc<Upstream> {
        Upstream::through(Dialer::new(config.endpoint.clone(), descriptors.clone()), config)
    }

    pub fn through(dialer: Dialer, config: UpstreamConfig) -> Arc<Upstream> {
        Arc::new(Upstream { dialer, config, survived_idle: Mutex::default() })
    }

    pub async fn addresses(&self) -> Resolution {
        self.dialer.addresses().await
    }

    /// Uses `first` if there is one. Over TLS, each later offer is made only if the upstream refuses the one before.
    pub async fn dial(
        &self,
        mut first: Option<Socket>,
        own_listener: Option<SocketAddr>,
        mut offers: &[Offer<'_>],
    ) -> Result<Socket, DialError> {
        loop {
            let socket = match first.take() {
                Some(socket) => socket,
                None => self.dialer.connect(own_listener).await?,
            };
            let Some(tls) = self.config.tls.as_ref().filter(|_| !socket.has_tls()) else { return Ok(socket) };
            match Box::pin(tls.secure(&socket, offers.split_off_first().copied().unwrap_or_default())).await {
                Ok(()) => return Ok(socket),
                Err(error) if UpstreamTls::refused_offer(&error) && !offers.is_empty() => {}
                Err(error) => return Err(DialError::Tls(error)),
            }
        }
    }
}

/// Ends an upstream connection in the background, so that the caller's own end does not wait for it.
pub fn finish(socket: Socket, end: End) {
    tokio::task::spawn_local(async move { tokio::time::timeout(TIMEOUT, socket.finish(end)).await });
}
