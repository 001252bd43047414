//! The command line: one file per command. Results go to stdout, and logs to stderr.

mod check;
mod common;
mod demo;
mod experiment;
mod logging;
mod progress;
mod run;
mod signals;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXPECTATION_FAILED: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

/// An exit status, or why the command could not run.
type Exit = Result<u8, Box<dyn std::error::Error>>;

/// A fault-injecting reverse proxy for chaos testing
#[derive(Parser)]
#[command(name = "tarpit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch a hung dependency take down a healthy route two hops away, and a timer save it (30 s)
    Demo(Box<experiment::Options>),
    /// Run the proxies of rule files or flags, reloading the files as they change
    Run(Box<run::Args>),
    /// Run phases and variants under load, and judge them
    Experiment(Box<experiment::Args>),
    /// Validate rule and experiment files, without binding anything
    Check(check::Args),
}

pub fn main() -> ExitCode {
    let exit = match Cli::parse().command {
        Command::Run(args) => block_on(run::run(*args)),
        Command::Demo(options) => block_on(demo::demo(*options)),
        Command::Experiment(args) => block_on(experiment::experiment(*args)),
        Command::Check(args) => check::check(args),
    };
    ExitCode::from(exit.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error}");
        COULD_NOT_RUN
    }))
}

fn block_on(command: impl Future<Output = Exit>) -> Exit {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
    let exit = runtime.block_on(command);
    runtime.shutdown_background();
    exit
}

/// A reader that has gone away, such as `head`, is no reason to fail.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}
