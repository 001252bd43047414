//! The flags of `tarpit run` that catch a program's connections without re-pointing it.

use std::ffi::OsString;
use std::net::SocketAddr;

use ipnet::IpNet;

use super::common::Process;
use crate::control::Interception;
use crate::net::{self, Child};
use crate::spec::{InterceptFlags, read_network};

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Interception")]
pub struct Args {
    /// Give each matching destination of the command a proxy: all, HOST:PORT, HOST, :PORT, *.name or a range, and
    /// !PATTERN to leave some out; may be repeated
    #[arg(long = "intercept", value_name = "PATTERN", group = "flagged")]
    patterns: Vec<String>,
    /// Open the TLS of those destinations, with a CA that lasts for this run
    #[arg(long)]
    tls: bool,
    /// Take connections here as an HTTP, CONNECT and SOCKS5 proxy, and from a netfilter redirect; may be repeated
    #[arg(long = "gateway", value_name = "ADDR", value_parser = net::listen_address, group = "flagged")]
    gateways: Vec<SocketAddr>,
    /// An address or range of callers that may use a gateway beyond loopback; may be repeated
    #[arg(long = "gateway-allow", value_name = "RANGE", value_parser = read_network, value_delimiter = ',', requires = "gateways")]
    allowed: Vec<IpNet>,
}

impl Args {
    /// A gateway intercepts everything, unless a flag or a file says what to intercept.
    pub fn flags(
        &self,
        has_files: bool,
        rules: &[String],
        guards: &[String],
    ) -> Result<Option<InterceptFlags>, &'static str> {
        let has_settings = self.tls || !rules.is_empty() || !guards.is_empty();
        let takes_all = self.patterns.is_empty() && !self.gateways.is_empty() && (!has_files || has_settings);
        let patterns = if takes_all { vec!["all".into()] } else { self.patterns.clone() };
        match patterns.is_empty() {
            true if self.tls => Err("--tls needs --intercept or --gateway: in a file, write `tls: auto`"),
            true => Ok(None),
            false => {
                Ok(Some(InterceptFlags { patterns, opens_tls: self.tls, rules: rules.into(), guards: guards.into() }))
            }
        }
    }

    pub fn at_start(&self, has_command: bool) -> Interception {
        if has_command || !self.gateways.is_empty() { Interception::Possible } else { Interception::Impossible }
    }

    pub fn open_gateways(&self, process: &mut Process) -> Result<(), String> {
        for address in &self.gateways {
            let bound = process.engine().open_gateway(*address, &self.allowed)?;
            tracing::info!("gateway on {bound}, for HTTP, CONNECT, SOCKS5 and redirected connections");
            process.gateway_address.get_or_insert(bound);
        }
        Ok(())
    }
}

/// With a gateway, the command is pointed at that. Otherwise its connects are trapped, if any proxy intercepts.
pub async fn start_command(
    process: &Process,
    words: &[OsString],
    variables: Vec<(String, String)>,
) -> Result<Option<Child>, String> {
    let Some((program, arguments)) = words.split_first() else { return Ok(None) };
    let (engine, mut command) = (process.engine(), Child::command(program));
    command.args(arguments).envs(variables);
    let has_way_in = engine.intercepts() || process.gateway_address.is_some();
    engine.limit_interception(if has_way_in { Interception::WithoutTls } else { Interception::Impossible });
    let Some(gateway) = process.gateway_address else { return engine.start_program(&mut command).await.map(Some) };
    tracing::info!(
        "the command gets the gateway as its HTTP_PROXY and HTTPS_PROXY; a client that ignores those is not intercepted"
    );
    command.envs(PROXY_VARIABLES.map(|name| (name, format!("http://{}", net::from_here(gateway)))));
    Child::start(&mut command).await.map(Some)
}
