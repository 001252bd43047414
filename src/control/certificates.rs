//! The TLS configuration of a listener, with a certificate from the local authority where `tls: auto` asks for one.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::net::tls;
use crate::net::tls::{Authority, Identity};
use crate::spec::{ListenerTls, ProxyConfig};

pub type ServerTls = Option<Arc<rustls::ServerConfig>>;

pub struct Certificates {
    folder: Option<PathBuf>,
    authority: OnceLock<(Authority, PathBuf)>,
}

impl Certificates {
    pub fn new(folder: Option<PathBuf>) -> Certificates {
        Certificates { folder, authority: OnceLock::new() }
    }

    pub fn authority_file(&self) -> Option<&Path> {
        self.authority.get().map(|(_, file)| &**file)
    }

    pub fn for_listener(&self, proxy: &ProxyConfig) -> Result<ServerTls, String> {
        let Some(ListenerTls { identities, names, client_ca, protocols }) = &proxy.tls else { return Ok(None) };
        let identities = match identities.is_empty() {
            true => vec![self.issue(names).map_err(|error| format!("`tls: auto` cannot make a certificate: {error}"))?],
            false => identities.clone(),
        };
        tls::server_config(identities, client_ca.as_ref(), protocols).map(Some)
    }

    fn issue(&self, names: &BTreeSet<String>) -> Result<Identity, Box<dyn Error>> {
        if let Some((authority, _)) = self.authority.get() {
            return authority.issue(names.iter().cloned().collect());
        }
        let folder = self.folder.as_ref().ok_or("there is no home folder: set --state-dir")?;
        let opened =
            Authority::open(folder).map_err(|error| format!("{}: {error}; see --state-dir", folder.display()))?;
        let file = opened.1.display();
        tracing::info!(ca = %file, "to trust `tls: auto`, give callers this CA, as in `curl --cacert {file}`");
        self.authority.get_or_init(|| opened).0.issue(names.iter().cloned().collect())
    }
}
