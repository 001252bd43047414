//! `tarpit run`

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::interception::{self, start_command};
use rustix::process::Signal;
use tokio::signal::unix;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use super::common::{Process, TakenAdminPort};
use super::signals::Stops;
use super::{EXPECTATION_FAILED, Exit, common, print};
use crate::admin::findings_of;
use crate::control::{Engine, Options};
use crate::net::Child;
use crate::spec::{Inputs, ProxyFlags, Watcher};
use crate::{report, units};

/// After a command has ended, its connections need only a moment to be seen closing.
const SETTLING_TIME: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("flagged").multiple(true),
    after_help = "Examples:\n  tarpit run --intercept all -- ./start.sh\n  tarpit run --listen 8081 --upstream localhost:8080 --rule 'delay: 200ms, chance: 10%'"
)]
pub struct Args {
    /// Rule files or folders of them, or a Toxiproxy config file. Without any, proxies are made through the API
    #[arg(value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    /// Without a file: where a proxy named `default` listens; a bare port means loopback
    #[arg(long, value_name = "ADDR", requires = "upstream", group = "flagged")]
    listen: Option<String>,
    /// Where it forwards to: HOST:PORT, unix:PATH, or a URL such as https://, tcp://, postgres://, mysql://, redis:// or dns://
    #[arg(long, value_name = "URL", requires = "listen")]
    upstream: Option<String>,
    /// A rule for that proxy and for each intercepted destination, as a file would have it; may be repeated
    #[arg(long = "rule", value_name = "RULE", requires = "flagged")]
    rules: Vec<String>,
    /// A guard for them, outermost first; may be repeated
    #[arg(long = "guard", value_name = "GUARD", requires = "flagged")]
    guards: Vec<String>,
    /// Exit with status 1 if a rule never fired, or a pattern never matched
    #[arg(long)]
    require_fired: bool,
    /// How long open connections get to finish after SIGTERM
    #[arg(long, env = "TARPIT_DRAIN", value_name = "TIME", default_value = "5s", value_parser = units::duration)]
    drain: Duration,
    /// Started once tarpit listens; tarpit then ends with it, prints a summary and exits with its status
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    interception: interception::Args,
    #[command(flatten)]
    common: common::Args,
}

pub async fn run(args: Args) -> Exit {
    let _log = args.common.logging.start(LevelFilter::INFO);
    let has_files = !args.paths.is_empty();
    let intercept = args.interception.flags(has_files, &args.rules, &args.guards)?;
    let flags = args.listen.zip(args.upstream).map(|(listen, upstream)| ProxyFlags {
        listen,
        upstream,
        rules: args.rules,
        guards: args.guards,
    });
    let mut watcher = Watcher::new(Inputs { paths: args.paths, flags, intercept });
    let lacks_command = args.interception.has_patterns() && args.command.is_empty();
    let advice = if lacks_command { "\nIf that is the command to run, put `--` before it." } else { "" };
    let config = watcher.load().map_err(|error| format!("{error}{}", if has_files { advice } else { "" }))?;
    let has_patterns = args.interception.has_patterns() || config.proxies.iter().any(|proxy| proxy.intercept.is_some());
    let (mut stops, hangups) = (Stops::listen()?, signal(SignalKind::hangup())?);
    let options = Options {
        forgets_old_failures: args.command.is_empty(),
        remembers_rules: args.require_fired || !args.command.is_empty(),
        interception: args.interception.at_start(!args.command.is_empty()),
        ..Options::default()
    };
    let mut process = args.common.start(TakenAdminPort::Fail, options).await?;
    let is_empty = config.proxies.is_empty() && config.template.is_none();
    if is_empty && process.admin_address().is_none() {
        return Err("there is nothing to run: give a rule file, --listen and --upstream, or an admin address".into());
    }
    if is_empty {
        tracing::info!("no proxy yet: give a rule file or --listen and --upstream, or create one through the API");
    }
    process.engine().apply(config).await?;
    args.interception.open_gateways(&mut process)?;
    let variables = process.announce()?;
    tracing::info!("ready");

    let started = start_command(&process, &args.command, &variables, has_patterns).await?;
    let trapped =
        started.as_ref().filter(|(_, is_trapped)| *is_trapped).map(|(child, _)| child.signaller()).transpose()?;
    let mut child = started.map(|(child, _)| child);
    let next_stop = async {
        match &trapped {
            Some(trapped) => stops.next_around(trapped).await,
            None => Ok(stops.next().await),
        }
    };
    let (status, stop) = tokio::select! {
        error = follow_files(watcher, hangups, &process) => return Err(error.into()),
        status = wait_for(&mut child) => (status?, None),
        stop = next_stop => (0, Some(stop?)),
    };
    process.admin.is_ready.set(false);
    // Draining lifts the rules, and the summary is about them.
    let before_draining = if stop.is_some() { process.engine().status().await } else { Vec::new() };
    let status = match stop {
        Some(stop) => shut_down(stop, &mut stops, &mut child, process.engine(), args.drain).await?,
        None => {
            if let Some(child) = &mut child {
                child.stop(Signal::TERM, args.drain).await?;
            }
            // The faults stay, since lifting them could forward requests whose callers have just left.
            process.engine().wait_while_traffic_moves(SETTLING_TIME, args.drain).await;
            process.engine().close_spools(SETTLING_TIME).await;
            status
        }
    };

    let mut summaries = process.engine().status().await;
    for (summary, before) in summaries.iter_mut().zip(before_draining) {
        (summary.rules, summary.guards) = (before.rules, before.guards);
    }
    if child.is_some() || args.require_fired {
        print(
            &(report::summary(&summaries, &process.engine().fired_rules().await)
                + &report::findings("Findings", &findings_of(process.engine()))),
        )?;
    }
    let mut missed = process.engine().misses();
    if args.require_fired {
        missed.extend(missed_faults(process.engine()).await);
    } else if child.is_none() {
        missed.clear();
    }
    let verdict = if args.require_fired { "FAILED" } else { "Warning" };
    print(&missed.iter().map(|miss| format!("{verdict}: {miss}\n")).collect::<String>())?;
    Ok(if status == 0 && args.require_fired && !missed.is_empty() { EXPECTATION_FAILED } else { status })
}

/// A line for each rule that never fired. A run without any rule has missed its fault too.
async fn missed_faults(engine: &Engine) -> Vec<String> {
    let rules = engine.fired_rules().await;
    let silent = rules.iter().filter(|(_, has_fired)| !**has_fired);
    match rules.is_empty() {
        true => vec!["no rule fired, because none was armed or asked for".into()],
        false => silent
            .map(|([proxy, rule, _], _)| match proxy.starts_with("--") {
                true => format!("the rule `{rule}` never fired at any intercepted destination"),
                false => format!("the rule `{rule}` of the proxy `{proxy}` never fired"),
            })
            .collect(),
    }
}

async fn wait_for(child: &mut Option<Child>) -> std::io::Result<u8> {
    match child {
        Some(child) => child.wait().await,
        None => std::future::pending().await,
    }
}

/// Returns the command's status, or 0 without one. A second signal ends the wait.
async fn shut_down(
    stop: Signal,
    stops: &mut Stops,
    child: &mut Option<Child>,
    engine: &Engine,
    timeout: Duration,
) -> std::io::Result<u8> {
    tracing::info!("lifting all faults, and draining for up to {}", units::Time(timeout));
    let command_ended = async {
        if let Some(child) = child {
            let _ = child.stop(stop, timeout).await;
        }
    };
    tokio::select! {
        // The command comes first, so that it has its signal before any fault is lifted.
        _ = async { tokio::join!(biased; command_ended, engine.drain(timeout)) } => {}
        _ = stops.next() => {}
    }
    match child {
        Some(child) => child.stop(Signal::KILL, Duration::ZERO).await,
        None => Ok(0),
    }
}

/// Applies changed files, and keeps the old rules running if they are bad.
async fn follow_files(mut watcher: Watcher, mut hangups: unix::Signal, process: &Process) -> tokio::task::JoinError {
    loop {
        let is_forced = tokio::select! {
            _ = hangups.recv() => true,
            () = tokio::time::sleep(watcher.pause()), if watcher.has_files() => false,
        };
        // Off this thread, so that a slow disk or a large file never holds up the admin port.
        let looked = tokio::task::spawn_blocking(move || {
            let loaded = if is_forced { Some(watcher.load()) } else { watcher.load_if_settled() };
            (watcher, loaded)
        });
        let loaded;
        (watcher, loaded) = match looked.await {
            Ok(looked) => looked,
            Err(error) => return error,
        };
        let applied = match loaded {
            Some(Ok(config)) => process.engine().apply(config).await.map_err(|error| error.to_string()),
            Some(Err(error)) => Err(error.to_string()),
            None => continue,
        };
        match &applied {
            Ok(()) => tracing::info!("reloaded"),
            Err(error) => tracing::error!("not reloaded, so the old rules keep running: {error}"),
        }
        if let Err(error) = process.write_ports_file() {
            tracing::error!("{error}");
        }
        process.engine().metrics.count_reload(applied.is_ok());
    }
}
