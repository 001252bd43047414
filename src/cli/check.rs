//! `tarpit check`

use std::path::PathBuf;

use super::{Exit, print};
use crate::experiment::Plan;
use crate::spec::{Config, Files, Inputs, is_experiment};

#[derive(clap::Args)]
pub struct Args {
    /// Rule and experiment files, or folders of them
    #[arg(value_name = "FILE|DIR", required = true)]
    paths: Vec<PathBuf>,
}

pub fn check(args: Args) -> Exit {
    let (mut files, mut rule_files, mut text) = (Files::default(), Vec::new(), String::new());
    for path in Files::list(&args.paths)? {
        let bytes = files.document(&path)?;
        if is_experiment(&bytes) {
            text += &format!("{}: {}\n", path.display(), Plan::read(&path.display().to_string(), &bytes)?);
        } else {
            rule_files.push(path);
        }
    }
    let config = match (rule_files.is_empty(), text.is_empty()) {
        (true, false) => Config::default(),
        (is_empty, _) => Config::load(
            &Inputs { paths: if is_empty { args.paths } else { rule_files }, ..Inputs::default() },
            &mut files,
        )?,
    };
    for proxy in &config.proxies {
        text += &match &proxy.intercept {
            Some(intercept) => format!("{}: intercepts {}\n", proxy.name, intercept.patterns),
            None => format!("{}: {} -> {}\n", proxy.name, proxy.listen, proxy.upstream),
        };
        text.extend(proxy.rules.iter().map(|rule| format!("  {}: {rule}\n", rule.name)));
        text.extend(
            proxy.toxics.iter().filter_map(|toxic| toxic.rule()).map(|rule| format!("  {}: {rule}\n", rule.name)),
        );
        text.extend(proxy.upstream.doubt().map(|doubt| format!("  warning: {doubt}\n")));
        text.extend(proxy.guards.iter().map(|guard| format!("  {}: {guard}\n", guard.name)));
    }
    print(&(text + "ok\n"))?;
    Ok(0)
}
