//! TLS toward upstreams.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::{Certificates, Identity, PROVIDER, roots};
use crate::net::Socket;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// Whose certificates are accepted.
pub enum Trust {
    System,
    /// The system's, and those that this environment tells any runtime to trust.
    AsPrograms,
    Only(Certificates),
    Anyone,
}

/// The protocols to offer by ALPN, unless the configuration names its own.
pub type Offer<'a> = &'a [&'a [u8]];

#[derive(Clone)]
pub struct UpstreamTls {
    config: ClientConfig,
    /// `None` until [`UpstreamTls::toward`] gives one.
    name: Option<ServerName<'static>>,
    verifier: Verifier,
}

impl UpstreamTls {
    pub fn new(
        name: Option<&str>,
        trust: Trust,
        identity: Option<Identity>,
        protocols: &[String],
    ) -> Result<Self, String> {
        let name = name.map(server_name).transpose()?;
        let (roots, given) = match trust {
            Trust::System if SYSTEM_ROOTS.is_empty() => {
                return Err(
                    "this system has no root certificates: install them, or set `upstream_tls: { ca: FILE }`".into()
                );
            }
            Trust::System => (Some(SYSTEM_ROOTS.clone()), Vec::new()),
            Trust::AsPrograms => {
                let (mut roots, given) = (RootCertStore::empty(), super::trust::trusted_by_programs().to_vec());
                roots.add_parsable_certificates(given.iter().cloned());
                (Some(Arc::new(roots)), given)
            }
            Trust::Only(given) => (Some(roots(&given)?), given),
            Trust::Anyone => (None, Vec::new()),
        };
        let verifier = Verifier { roots, given: given.into(), other_names: Vec::new() };
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier.clone()));
        let mut config = match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Ok(UpstreamTls { config, name, verifier })
    }

    /// These settings for the server `name`, unless they name a server themselves. A certificate for one of
    /// `other_names` will do too.
    pub fn toward(&self, name: &str, other_names: &[String]) -> Result<UpstreamTls, String> {
        let mut tls = self.clone();
        if tls.name.is_none() {
            tls.name = Some(server_name(name)?);
            tls.verifier.other_names = other_names.iter().filter_map(|name| server_name(name).ok()).collect();
            tls.config.dangerous().set_certificate_verifier(Arc::new(tls.verifier.clone()));
        }
        Ok(tls)
    }

    pub async fn secure(&self, socket: &Socket, offer: Offer<'_>) -> io::Result<()> {
        let mut config = self.config.clone();
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = offer.iter().map(|name| name.to_vec()).collect();
        }
        socket.connect_tls(Arc::new(config), self.name.clone().ok_or(io::ErrorKind::InvalidInput)?).await
    }

    /// Whether a handshake failed because the upstream speaks none of the protocols on offer.
    pub fn refused_offer(error: &io::Error) -> bool {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        matches!(cause, Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)))
    }
}

fn server_name(name: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(name.to_owned()).map_err(|_| format!("`{name}` is not a valid TLS server name"))
}

/// The usual checks, except that a certificate given as the CA may also be the server's own.
/// `openssl req -x509` makes such certificates and other clients accept them, but webpki does not.
#[derive(Clone, Debug)]
struct Verifier {
    roots: Option<Arc<RootCertStore>>,
    given: Arc<[CertificateDer<'static>]>,
    other_names: Vec<ServerName<'static>>,
}

impl Verifier {
    /// Where any certificate will do, its signature proves nothing, and checking it would refuse version 1 of X.509.
    fn if_verifying(
        &self,
        check: impl FnOnce() -> Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.roots.is_some() { check() } else { Ok(HandshakeSignatureValid::assertion()) }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(presented)?;
            let algorithms = PROVIDER.signature_verification_algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(&certificate, roots, intermediates, now, algorithms) {
                // webpki checks the dates first, so this error means that they are good.
                Err(Error::InvalidCertificate(CertificateError::Other(other)))
                    if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
                {
                    if !self.given.iter().any(|given| given == presented) {
                        return Err(CertificateError::UnknownIssuer.into());
                    }
                }
                verdict => verdict?,
            }
            if self.other_names.iter().all(|other| verify_server_name(&certificate, other).is_err()) {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.if_verifying(|| {
            verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.if_verifying(|| {
            verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
