//! The flags of the commands that talk to a running tarpit, and the token that both sides share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::admin::{ApiClient, Token};
use crate::net::client::Client;
use crate::net::tls::{Trust, UpstreamTls};
use crate::spec::{Scheme, read_url};

#[derive(clap::Args)]
#[group(skip)]
pub struct TokenArgs {
    /// A file with the admin token; TARPIT_ADMIN_TOKEN gives the token itself
    #[arg(long, global = true, env = "TARPIT_ADMIN_TOKEN_FILE", value_name = "FILE")]
    admin_token_file: Option<PathBuf>,
}

impl TokenArgs {
    /// There is no flag for the token itself, since any user of the machine can see a command line.
    pub fn read(&self) -> Result<Option<Token>, String> {
        let Some(file) = &self.admin_token_file else {
            let mut given =
                ["TARPIT_ADMIN_TOKEN", "TOXIPROXY_AUTH_TOKEN"].into_iter().filter_map(|name| std::env::var(name).ok());
            return given.find(|token| !token.is_empty()).map(|token| Token::new(&token)).transpose();
        };
        let bytes = std::fs::read(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        Token::new(&encoding_rs::UTF_8.decode(&bytes).0)
            .map(Some)
            .map_err(|error| format!("{}: {error}", file.display()))
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The running tarpit's admin address, or its URL
    #[arg(long, global = true, env = "TARPIT_ADMIN", value_name = "ADDR", default_value = "127.0.0.1:8474")]
    admin: String,
    #[command(flatten)]
    token: TokenArgs,
}

impl Args {
    pub fn connect(&self) -> Result<ApiClient, String> {
        let (scheme, mut endpoint) = read_url(&self.admin).map_err(|error| format!("--admin: {error}"))?;
        // In a container, the variable that tells tarpit where to listen also tells these commands where to call.
        if endpoint.host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_unspecified()) {
            endpoint.host = "localhost".into();
        }
        let tls = (scheme == Scheme::Https)
            .then(|| UpstreamTls::new(Some(&endpoint.host), Trust::System, None, &[]))
            .transpose()?;
        let address = endpoint.to_string();
        Ok(ApiClient {
            client: Client::new(endpoint, tls.map(Arc::new)),
            token: self.token.read()?,
            address,
            timeout: Duration::from_secs(10),
        })
    }
}
