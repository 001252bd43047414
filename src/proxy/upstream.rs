//! Opening a connection to a proxy's upstream.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;

use super::Proxy;
use crate::config::UpstreamConfig;
use crate::fault::{Blame, Break, Ending, Reply, Scope};
use crate::net::descriptors::{self, Account};
use crate::net::tls::{Offer, UpstreamTls};
use crate::net::{DialError, Dialer, End, Socket};

/// How long an upstream gets to take the bytes that came before a fault.
const PATIENCE: Duration = Duration::from_secs(5);

const DESCRIPTOR_RETRY: Duration = Duration::from_millis(50);

pub struct Upstream {
    pub config: UpstreamConfig,
    dialer: Dialer,
    /// For how long it is known to leave an idle HTTP/1 connection open.
    pub survived_idle: Mutex<Duration>,
}

impl Upstream {
    pub fn new(config: UpstreamConfig, descriptors: &Account) -> Arc<Upstream> {
        let dialer = Dialer::new(config.endpoint.clone(), descriptors.clone());
        Arc::new(Upstream { dialer, config, survived_idle: Mutex::default() })
    }

    /// Over TLS, each later offer is made only if the upstream refuses the one before.
    pub async fn connect(&self, proxy: &Proxy, offers: &[Offer<'_>]) -> Result<Socket, Break> {
        let mut has_waited = false;
        loop {
            match self.dial(proxy, offers).await {
                // A failure here would be blamed on the upstream, so the caller waits, as those in the kernel's queue do.
                Err(DialError::Connect(error)) if descriptors::are_exhausted(&error) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        proxy.report(
                            "out_of_descriptors",
                            "tarpit is out of descriptors, so calls wait: raise `ulimit -n`",
                        );
                    }
                    tokio::time::sleep(DESCRIPTOR_RETRY).await;
                }
                dialled => return dialled.map_err(|error| failure(proxy, error.cause(), error)),
            }
        }
    }

    async fn dial(&self, proxy: &Proxy, mut offers: &[Offer<'_>]) -> Result<Socket, DialError> {
        let own_listener = proxy.setup.load().address;
        loop {
            let socket = self.dialer.connect(Some(own_listener)).await?;
            let Some(tls) = &self.config.tls else { return Ok(socket) };
            match Box::pin(tls.secure(&socket, offers.split_off_first().copied().unwrap_or_default())).await {
                Ok(()) => return Ok(socket),
                Err(error) if UpstreamTls::refused_offer(&error) && !offers.is_empty() => {}
                Err(error) => return Err(DialError::Tls(error)),
            }
        }
    }
}

/// The upstream could not be reached or understood, which tarpit has to say in its own words.
pub fn failure(proxy: &Proxy, cause: &'static str, what: impl std::fmt::Display) -> Break {
    let what = what.to_string();
    proxy.report(cause, &what);
    Break { ending: Ending::Respond(Reply::plain(StatusCode::BAD_GATEWAY, None, &what)), blame: Blame::Upstream(cause) }
}

/// The upstream ended its connection early, which the caller gets to see as it happened.
pub fn loss(proxy: &Proxy, socket: &Socket, scope: Scope) -> Break {
    tls_failure(proxy, socket).unwrap_or(Break {
        ending: Ending::like(socket.peer_end().unwrap_or(End::Fin), scope),
        blame: Blame::Upstream("upstream_closed"),
    })
}

pub fn tls_failure(proxy: &Proxy, socket: &Socket) -> Option<Break> {
    let error = socket.take_tls_failure()?;
    Some(failure(proxy, "upstream_tls", format_args!("TLS with the upstream failed: {error}")))
}

/// Ends an upstream connection in the background, so that the caller's own end does not wait for it.
pub fn finish(socket: Socket, end: End) {
    tokio::task::spawn_local(async move { tokio::time::timeout(PATIENCE, socket.finish(end)).await });
}
