//! Logs, written by a thread of their own: a stalled reader of stderr must not become a delay in traffic.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Lines beyond this many are dropped while stderr is stalled.
const BACKLOG: usize = 16_384;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Logging")]
pub struct Args {
    /// off, error, warn, info or debug
    #[arg(long, env = "TARPIT_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
    #[arg(long, env = "TARPIT_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
    /// Log a line for each exchange, with the rules that fired
    #[arg(long, env = "TARPIT_LOG_EXCHANGES", value_parser = crate::units::boolean)]
    pub log_exchanges: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    /// Dropping the result writes out what is still queued.
    pub fn start(&self, default_level: LevelFilter) -> WorkerGuard {
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).thread_name("log").finish(std::io::stderr());
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        let lines = match self.log_format {
            Format::Text => {
                lines.with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
            }
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // Libraries are left out: h2 would log headers, which may be secret.
        let level = self.log_level.unwrap_or(default_level);
        let mut filter = Targets::new().with_target("tarpit", level);
        if self.log_exchanges {
            filter = filter.with_target("tarpit::exchange", LevelFilter::INFO);
        }
        tracing_subscriber::registry().with(lines).with(filter).init();
        guard
    }
}
