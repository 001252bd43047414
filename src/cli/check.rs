//! `tarpit check`

use std::path::PathBuf;

use super::{Exit, print};
use crate::config::{Config, Files, Inputs};

#[derive(clap::Args)]
pub struct Args {
    /// Rule files, or folders of them
    #[arg(value_name = "FILE|DIR", required = true)]
    paths: Vec<PathBuf>,
}

pub fn check(args: Args) -> Exit {
    let config = Config::load(&Inputs { paths: args.paths, flags: None }, &mut Files::default())?;
    let mut text = String::new();
    for proxy in &config.proxies {
        text += &format!("{}: {} -> {}\n", proxy.name, proxy.listen, proxy.upstream);
        text.extend(proxy.rules.iter().map(|rule| format!("  {}: {rule}\n", rule.name)));
        text.extend(proxy.guards.iter().map(|guard| format!("  {}: {guard}\n", guard.name)));
    }
    print(&(text + "ok\n"));
    Ok(0)
}
