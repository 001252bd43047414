//! TLS toward callers.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};

use super::{Certificates, Identity, PROVIDER, roots};

/// With `client_ca`, callers must present a certificate signed by it.
pub fn server_config(
    identities: Vec<Identity>,
    client_ca: Option<&Certificates>,
    protocols: &[String],
) -> Result<Arc<ServerConfig>, String> {
    let verifier = match client_ca {
        Some(ca) => {
            let builder = WebPkiClientVerifier::builder_with_provider(roots(ca)?, PROVIDER.clone());
            builder.build().map_err(|error| error.to_string())?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(ByName(identities)));
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    Ok(Arc::new(config))
}

/// Presents the first certificate that is valid for the name in SNI, or else the first of all.
#[derive(Debug)]
struct ByName(Vec<Identity>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Identity> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let named = name.and_then(|name| {
            self.0.iter().find(|identity| {
                let certificate = identity.end_entity_cert().and_then(ParsedCertificate::try_from);
                certificate.and_then(|certificate| verify_server_name(&certificate, &name)).is_ok()
            })
        });
        named.or(self.0.first()).cloned()
    }
}
