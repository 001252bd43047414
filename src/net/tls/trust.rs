//! Tells a program's runtime to trust one more CA, beside all that it trusted before.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::TempDir;

/// Each names a PEM file: for OpenSSL and Go, curl, `requests`, Node, gRPC, the AWS SDKs, git and Deno.
const VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "AWS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "DENO_CERT",
];
const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

static TRUSTED: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let mut all = rustls_native_certs::load_native_certs().certs;
    let files: std::collections::BTreeSet<_> = VARIABLES.iter().filter_map(std::env::var_os).collect();
    all.extend(files.iter().flat_map(CertificateDer::pem_file_iter).flatten().flatten());
    all.sort_unstable_by(|a, b| a[..].cmp(&b[..]));
    all.dedup();
    all
});

/// The system's roots, and those in the files that this environment's variables name.
pub(super) fn trusted_by_programs() -> &'static [CertificateDer<'static>] {
    &TRUSTED
}

/// A folder of certificates, which holds no key. It is removed on drop.
pub struct TrustFiles {
    folder: TempDir,
    /// The new CA alone.
    pub authority: PathBuf,
}

impl TrustFiles {
    pub fn write(authority: &CertificateDer<'static>) -> io::Result<TrustFiles> {
        let folder = TempDir::with_prefix("tarpit-ca-")?;
        // A server's workers may run as another user.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;
        let all: Vec<_> = [authority].into_iter().chain(trusted_by_programs()).collect();
        let as_pem = |some: &[&CertificateDer]| {
            let blocks: Vec<_> = some.iter().map(|one| pem::Pem::new("CERTIFICATE", one.to_vec())).collect();
            pem::encode_many_config(&blocks, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
        };
        fs::write(folder.path().join("ca.pem"), as_pem(&all[..1]))?;
        fs::write(folder.path().join("bundle.pem"), as_pem(&all))?;
        fs::write(folder.path().join("bundle.jks"), java_key_store(&all))?;
        Ok(TrustFiles { authority: folder.path().join("ca.pem"), folder })
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        let path = |name| self.folder.path().join(name).display().to_string();
        let own = format!(
            "-Djavax.net.ssl.trustStore=\"{}\" -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStorePassword=changeit",
            path("bundle.jks")
        );
        let java = std::env::var(JAVA_OPTIONS).into_iter().chain([own]).collect::<Vec<_>>().join(" ");
        VARIABLES
            .map(|name| (name.to_owned(), path("bundle.pem")))
            .into_iter()
            .chain([(JAVA_OPTIONS.into(), java)])
            .collect()
    }
}

/// Version 2 of the JKS format, with Java's usual password.
fn java_key_store(certificates: &[&CertificateDer]) -> Vec<u8> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [0xFEED_FEED, 2, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        let (alias, date, length) = (text(&format!("ca{number}")), [0; 8], (certificate.len() as u32).to_be_bytes());
        store.extend(
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, certificate].concat(),
        );
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &store].concat());
    [&store, seal.as_ref()].concat()
}
