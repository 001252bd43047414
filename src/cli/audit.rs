//! `tarpit audit`

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::common::TakenAdminPort;
use super::output::{check_writable, write_whole};
use super::signals::interruption;
use super::{Exit, common, print};
use crate::control::Interception;
use crate::control::Options;
use crate::experiment::Audit;
use crate::experiment::Dependency;
use crate::relay::Readers;
use crate::units;

/// How many events can queue up between two polls by the audit.
const BACKLOG: usize = 65_536;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tarpit audit --listen 8081 --upstream localhost:8080 -- curl -f http://localhost:8081/"
)]
pub struct Args {
    /// Where the caller connects in place of its dependency; a bare port means loopback
    #[arg(long, value_name = "ADDR", required_unless_present = "intercept", requires = "upstream")]
    listen: Option<String>,
    /// The dependency: HOST:PORT, or a URL with http, https, h2c, tcp or tls
    #[arg(long, value_name = "URL", requires = "listen")]
    upstream: Option<String>,
    /// In place of --listen and --upstream: the dependency as the unchanged command calls it, such as localhost:5432
    #[arg(long, value_name = "PATTERN", conflicts_with = "listen")]
    intercept: Option<String>,
    /// The caller speaks TLS: end it here, with a certificate whose CA is in $TARPIT_CA
    #[arg(long)]
    tls: bool,
    /// The longest that each fault lasts
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::period)]
    wait: Duration,
    /// Write the report card as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Makes one call, or has a service make one, and exits 0 if that succeeded
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    common: common::Args,
}

pub async fn audit(args: Args) -> Exit {
    let _log = args.common.logging.start(LevelFilter::WARN);
    args.json.as_deref().map(check_writable).transpose()?;
    let (interrupted, (tap, traces)) = (interruption()?, tokio::sync::mpsc::channel(BACKLOG));
    let process = args
        .common
        .start(
            TakenAdminPort::PickAnother,
            Options {
                readers: Readers { tap: Some(tap), log: false },
                interception: Interception::Possible,
                ..Options::default()
            },
        )
        .await?;
    let audit = Audit {
        engine: process.engine(),
        dependency: match args.listen.as_deref().zip(args.upstream.as_deref()) {
            Some((listen, upstream)) => Dependency::Behind { listen, upstream },
            None => Dependency::Intercepted(args.intercept.as_deref().unwrap_or_default()),
        },
        tls: args.tls,
        wait: args.wait,
        command: &args.command,
        on_listening: &|| process.announce(),
        on_probe: &|question, rule| drop(writeln!(std::io::stderr(), "Probing {} with `{rule}`", question.name())),
    };
    let card = tokio::select! {
        card = audit.run(traces) => card?,
        () = interrupted => return Err("interrupted, so there is no report card".into()),
    };
    let written = args.json.map_or(Ok(()), |path| write_whole(&path, card.json().as_bytes()));
    print(&format!("\n{}", card.terminal())).and(written)?;
    Ok(0)
}
