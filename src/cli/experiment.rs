//! `tarpit experiment`

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

use super::common::TakenAdminPort;
use super::output::{check_writable, write_whole};
use super::progress::Display;
use super::signals::interruption;
use super::{COULD_NOT_RUN, EXPECTATION_FAILED, Exit, common, print};
use crate::experiment::{Plan, Runner};
use crate::report::Status;
use crate::spec::Files;
use crate::{control, report};

#[derive(clap::Args)]
pub struct Args {
    /// The experiment file
    file: PathBuf,
    /// An outside load driver, started once for each variant
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Options {
    /// Write a self-contained page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the figures and the verdict as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the expectations as JUnit test cases
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    common: common::Args,
}

pub async fn experiment(args: Args) -> Exit {
    let plan = Plan::read(&args.file.display().to_string(), &Files::default().document(&args.file)?)?;
    run(plan, &args.command, args.options).await
}

pub async fn run(plan: Plan, driver: &[OsString], options: Options) -> Exit {
    let _log = options.common.logging.start(LevelFilter::WARN);
    [&options.html, &options.json, &options.junit].into_iter().flatten().try_for_each(|path| check_writable(path))?;
    let interrupted = interruption()?;
    let process = options
        .common
        .start(
            TakenAdminPort::PickAnother,
            control::Options {
                scratch_spools: true,
                interception: control::Interception::Possible,
                ..Default::default()
            },
        )
        .await?;
    let display = Display::start(&plan, process.admin_address(), !driver.is_empty());
    let runner = Runner {
        engine: process.engine(),
        driver,
        token: options.common.token.read()?,
        on_listening: &|| process.announce(),
        on_progress: &|progress| display.show(progress),
    };
    let report = runner.run(plan, interrupted).await?;
    drop(display);

    let printed =
        print(&report::terminal(&report, std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()));
    let texts = [
        (&options.json, report::json(&report)),
        (&options.junit, report::junit(&report)?),
        (&options.html, report::html(&report)),
    ];
    // One report that cannot be written does not cost the others.
    let written: Vec<_> =
        texts.iter().filter_map(|(path, text)| Some(write_whole(path.as_ref()?, text.as_bytes()))).collect();
    written.into_iter().chain([printed]).collect::<Result<(), _>>()?;
    Ok(match report.status {
        Status::Passed => 0,
        Status::Failed => EXPECTATION_FAILED,
        Status::Invalid => COULD_NOT_RUN,
    })
}
