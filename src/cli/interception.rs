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

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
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

/// The command, and whether its connects are trapped.
pub type Started = (Child, bool);

/// Traps the command if `has_patterns`. Otherwise, or where that cannot be done, it is pointed at any gateway.
pub async fn start_command(
    process: &Process,
    words: &[OsString],
    variables: &[(String, String)],
    has_patterns: bool,
) -> Result<Option<Started>, String> {
    let Some((program, arguments)) = words.split_first() else { return Ok(None) };
    let (engine, gateway) = (process.engine(), process.gateway_address.map(net::from_here));
    let command = || {
        let mut command = Child::command(program);
        command.args(arguments).envs(variables.iter().cloned());
        command
    };
    engine.limit_interception(if has_patterns || gateway.is_some() {
        Interception::WithoutTls
    } else {
        Interception::Impossible
    });
    if has_patterns {
        match (engine.start_program(&mut command()).await, gateway) {
            (Err(error), Some(_)) => tracing::warn!("only the gateway intercepts: {error}"),
            (started, _) => return started.map(|child| Some((child, true))),
        }
    }
    let mut command = command();
    if let Some(gateway) = gateway {
        tracing::info!(
            "the command gets the gateway as its HTTP_PROXY and HTTPS_PROXY; a client that ignores those is not intercepted"
        );
        command.envs(PROXY_VARIABLES.map(|name| (name, format!("http://{gateway}"))));
    }
    Child::start(&mut command).await.map(|child| Some((child, false)))
}
