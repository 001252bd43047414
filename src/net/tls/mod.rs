//! rustls configurations for both sides, built from PEM text.

mod authority;
mod client;
mod hello;
mod server;
mod trust;

use std::sync::{Arc, LazyLock};

pub use authority::Authority;
pub use client::{Offer, Trust, UpstreamTls};
pub use hello::Hello;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, InconsistentKeys, RootCertStore};
pub use server::server_config;
pub use trust::TrustFiles;

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// A certificate chain and its key.
pub type Identity = Arc<CertifiedKey>;
pub type Certificates = Vec<CertificateDer<'static>>;

pub fn certificates(pem: &str) -> Result<Certificates, String> {
    let found: Result<Certificates, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let found = found.map_err(|error| format!("the file is not valid PEM: {error}"))?;
    if found.is_empty() {
        return Err("the file holds no certificate: expected PEM with `-----BEGIN CERTIFICATE-----`".into());
    }
    roots(&found)?;
    Ok(found)
}

pub fn identity(chain: Certificates, key_pem: &str) -> Result<Identity, String> {
    if key_pem.contains("ENCRYPTED") {
        return Err("the key is encrypted: decrypt it with `openssl pkey -in KEY -out PLAIN`".into());
    }
    let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes())
        .map_err(|_| "the file holds no private key: expected PEM in PKCS#8, PKCS#1 or SEC1 form")?;
    CertifiedKey::from_der(chain, key, &PROVIDER).map(Arc::new).map_err(|error| match error {
        rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            "the key does not match the certificate".into()
        }
        rustls::Error::InvalidCertificate(_) => explain(&std::io::Error::other(error)),
        error => format!("the key is unusable ({error}): use RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519"),
    })
}

/// Says why TLS failed, in plain words where rustls has none.
pub fn explain(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(other))) => match other.0.downcast_ref() {
            Some(webpki::Error::UnsupportedCertVersion) => {
                "the certificate is X.509 version 1, and only version 3 can be \
                verified: issue it again with an extension, such as a subjectAltName"
                    .into()
            }
            _ => format!("the certificate is invalid: {}", other.0),
        },
        _ => error.to_string(),
    }
}

fn roots(certificates: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates {
        roots.add(certificate.clone()).map_err(|error| format!("the file holds a damaged certificate: {error}"))?;
    }
    Ok(Arc::new(roots))
}
