//! The command line: one file per command. Results go to stdout, and logs to stderr.

mod audit;
mod check;
mod clear;
mod common;
mod demo;
mod experiment;
mod inject;
mod interception;
mod logging;
mod output;
mod progress;
mod run;
mod signals;
mod spool;
mod status;
mod steering;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::net::supervisor;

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
    /// Add a rule to a running proxy, for five minutes unless told
    Inject(inject::Args),
    /// Lift rules in a running tarpit: a file's too, until it is edited
    Clear(clear::Args),
    /// Show what is armed and what is stuck in a running tarpit
    Status(status::Args),
    /// Run phases and variants under load, and judge them
    Experiment(Box<experiment::Args>),
    /// Measure which timers and retries a caller really has
    Audit(Box<audit::Args>),
    /// List, show, retry and purge a spool's stored messages
    Spool(spool::Args),
    /// Validate rule and experiment files, without binding anything
    Check(check::Args),
    /// Print the JSON Schema of the files, for editors
    Schema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command into a folder
    Man { folder: Option<std::path::PathBuf> },
}

pub fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == supervisor::COMMAND) {
        return supervisor::supervise(std::env::args_os().skip(2)).unwrap_or(COULD_NOT_RUN.into());
    }
    let exit = match Cli::parse().command {
        Command::Run(args) => block_on(run::run(*args)),
        Command::Demo(options) => block_on(demo::demo(*options)),
        Command::Experiment(args) => block_on(experiment::experiment(*args)),
        Command::Audit(args) => block_on(audit::audit(*args)),
        Command::Spool(args) => block_on(spool::spool(args)),
        Command::Check(args) => check::check(args),
        Command::Inject(args) => block_on(inject::inject(args)),
        Command::Clear(args) => block_on(clear::clear(args)),
        Command::Status(args) => block_on(status::status(args)),
        Command::Schema => generate(|text| Ok(writeln!(text, "{:#}", crate::admin::file_schema()?)?)),
        Command::Completions { shell } => generate(|text| {
            clap_complete::generate(shell, &mut Cli::command(), "tarpit", text);
            Ok(())
        }),
        Command::Man { folder: None } => generate(|text| Ok(clap_mangen::Man::new(Cli::command()).render(text)?)),
        Command::Man { folder: Some(folder) } => generate(|_| Ok(clap_mangen::generate_to(Cli::command(), folder)?)),
    };
    ExitCode::from(exit.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error}");
        COULD_NOT_RUN
    }))
}

/// Prints what `write` produces.
fn generate(write: impl FnOnce(&mut Vec<u8>) -> Result<(), Box<dyn std::error::Error>>) -> Exit {
    let mut text = Vec::new();
    write(&mut text)?;
    print(&String::from_utf8_lossy(&text))?;
    Ok(0)
}

fn block_on(command: impl Future<Output = Exit>) -> Exit {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
    let exit = runtime.block_on(command);
    runtime.shutdown_background();
    exit
}

/// A reader that has gone away, such as `head`, is no reason to fail. A full disk is.
fn print(text: &str) -> Result<(), String> {
    print_if_read(text).map(drop)
}

/// Returns whether anyone is still reading.
fn print_if_read(text: &str) -> Result<bool, String> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}"))
        }
        written => Ok(written.is_ok()),
    }
}
