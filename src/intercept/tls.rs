//! Opens an intercepted connection's TLS, with certificates from a CA that lasts for one run.

use std::collections::HashMap;
use std::error::Error;
use std::future::poll_fn;
use std::io::IoSlice;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ServerConfig;

use crate::fault::Blame;
use crate::net::End;
use crate::net::tls::{Authority, Hello, TrustFiles, server_config};

use crate::relay::{Connection, Original, Upstream};

const MAX_CERTIFICATES: usize = 1_000;
/// A fatal `handshake_failure` alert.
const ALERT: &[u8] = b"\x15\x03\x03\x00\x02\x02\x28";

/// A certificate's names, and the protocol that ALPN is to choose.
type Offered = (Vec<String>, Option<Vec<u8>>);

pub struct RunAuthority {
    authority: Authority,

    configs: Mutex<HashMap<Offered, Arc<ServerConfig>>>,
}

impl RunAuthority {
    pub fn new() -> Result<(RunAuthority, TrustFiles), Box<dyn Error>> {
        let (authority, certificate) = Authority::for_one_run()?;
        Ok((RunAuthority { authority, configs: Mutex::default() }, TrustFiles::write(&certificate)?))
    }

    /// Shakes hands with the upstream first, so that the caller gets the real server's choice of protocol, or a failed
    /// handshake if that server cannot be verified. The caller has asked for one of `names`.
    pub async fn open(
        &self,
        connection: &Connection,
        original: &Original,
        upstream: &Upstream,
        names: &[String],
        hello: &Hello,
    ) -> Result<(), End> {
        let Connection { downstream, socket } = connection;
        let offer: Vec<&[u8]> = hello.protocols.iter().map(Vec::as_slice).collect();
        let offers = [&offer[..]];
        let secured = tokio::select! {
            biased;
            secured = downstream.connect(upstream, &offers) => secured,
            end = poll_fn(|cx| socket.poll_gone(cx)) => return Err(end),
        };
        if secured.as_ref().is_err_and(|abort| matches!(abort.blame, Blame::Upstream("upstream_tls"))) {
            downstream.destination.warn(
                "private_ca",
                "if that server has a private CA, name its file in SSL_CERT_FILE, or in `upstream_tls: { ca: FILE }`",
            );
        }
        let config = secured.ok().and_then(|secured| {
            // The caller is to accept no name that it would not accept of the real server.
            let certified: Vec<_> = names.iter().filter(|name| secured.is_certified_as(name)).cloned().collect();
            let config =
                self.config((if certified.is_empty() { names.to_vec() } else { certified }, secured.protocol()));
            original.put_back(secured);
            config
                .inspect_err(|error| {
                    downstream.destination.report("caller_tls", format_args!("no certificate can be made: {error}"))
                })
                .ok()
        });
        let Some(config) = config else {
            let _ = poll_fn(|cx| socket.poll_write(cx, &[IoSlice::new(ALERT)])).await;
            return Err(End::Fin);
        };
        connection.accept_tls(config).await
    }

    pub fn config(&self, offered: Offered) -> Result<Arc<ServerConfig>, Box<dyn Error>> {
        if let Some(config) = self.configs.lock().get(&offered) {
            return Ok(config.clone());
        }
        let protocols: Vec<_> = offered.1.iter().map(|agreed| String::from_utf8_lossy(agreed).into_owned()).collect();
        let config = server_config(vec![self.authority.issue(offered.0.clone())?], None, &protocols)?;
        let mut configs = self.configs.lock();
        if configs.len() >= MAX_CERTIFICATES {
            configs.clear();
        }
        configs.insert(offered, config.clone());
        Ok(config)
    }
}
