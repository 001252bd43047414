//! The certificate authorities behind `tls: auto`.

use std::error::Error;
use std::fs;
use std::fs::DirBuilder;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use tempfile::NamedTempFile;

use super::{Identity, certificates, identity};

const DAY: Duration = Duration::from_secs(86_400);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes one whose key is only in memory. Also returns the certificate that callers have to trust.
    pub fn for_one_run() -> Result<(Authority, CertificateDer<'static>), Box<dyn Error>> {
        let (key, params) = (KeyPair::generate()?, authority_params("tarpit CA for one run")?);
        let certificate = params.self_signed(&key)?.into();
        Ok((Authority { issuer: Issuer::new(params, key) }, certificate))
    }

    /// Opens the one in `folder`, making it on first use, so that callers have to trust it only once. Also returns its
    /// certificate's file.
    pub fn open(folder: &Path) -> Result<(Authority, PathBuf), Box<dyn Error>> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let key = read_or_create(&folder.join("ca-key.pem"), 0o600, || Ok(KeyPair::generate()?.serialize_pem()))?;
        let key = KeyPair::from_pem(&key)?;
        let params = authority_params("tarpit local CA")?;
        let certificate = folder.join("ca.pem");
        let sign = || Ok(params.self_signed(&key)?.pem());
        let stored = certificates(&read_or_create(&certificate, 0o644, sign)?).unwrap_or_default();
        // A certificate that has outlived its key would make every handshake fail.
        if !stored.iter().any(|stored| memchr::memmem::find(stored, key.public_key_raw()).is_some()) {
            draft(&certificate, 0o644, &sign()?)?.persist(&certificate)?;
            tracing::warn!(
                "{} did not match its key and was replaced: have callers trust it anew",
                certificate.display()
            );
        }
        Ok((Authority { issuer: Issuer::new(params, key) }, certificate))
    }

    pub fn issue(&self, names: Vec<String>) -> Result<Identity, Box<dyn Error>> {
        // Apple's clients refuse a server certificate that is valid for over 825 days.
        let mut params = params("tarpit", names, 800)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok(identity(vec![certificate.into()], &key.serialize_pem())?)
    }
}

fn authority_params(subject: &str) -> Result<CertificateParams, Box<dyn Error>> {
    let mut params = params(subject, Vec::new(), 3_650)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

fn params(subject: &str, names: Vec<String>, days: u32) -> Result<CertificateParams, Box<dyn Error>> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    params.not_before = (std::time::SystemTime::now() - DAY).into();
    params.not_after = params.not_before + DAY * days;
    Ok(params)
}

/// Of several processes that start at once, one creates the file and all read that one.
fn read_or_create(
    path: &Path,
    mode: u32,
    create: impl FnOnce() -> Result<String, rcgen::Error>,
) -> Result<String, Box<dyn Error>> {
    if !path.exists() {
        match draft(path, mode, &create()?)?.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => return Err(failure.error.into()),
            _ => {}
        }
    }
    Ok(fs::read_to_string(path)?)
}

/// A file beside `path` that can take its place in one step.
fn draft(path: &Path, mode: u32, text: &str) -> std::io::Result<NamedTempFile> {
    let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    Ok(draft)
}
