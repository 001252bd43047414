//! All files and flags, read as one configuration.

use std::collections::HashSet;
use std::path::PathBuf;

use super::conflicts::check_conflicts;
use super::files::Files;
use super::proxy::ProxyConfig;
use super::yaml::{ConfigError, Node};
use super::{toxiproxy, yaml};
use crate::units;

pub const MAX_PROXIES: usize = 10_000;

#[derive(Default)]
pub struct Config {
    pub seed: Option<u64>,
    pub proxies: Vec<ProxyConfig>,
    /// What `--intercept` gives to each destination that it matches.
    pub template: Option<ProxyConfig>,
    /// A hash of the input text.
    pub hash: String,
}

/// Where a configuration comes from.
#[derive(Clone, Default)]
pub struct Inputs {
    /// Files and folders.
    pub paths: Vec<PathBuf>,
    pub flags: Option<ProxyFlags>,
    pub intercept: Option<InterceptFlags>,
}

/// A proxy named `default`, given on the command line.
#[derive(Clone, Debug)]
pub struct ProxyFlags {
    pub listen: String,
    pub upstream: String,
    pub rules: Vec<String>,
    pub guards: Vec<String>,
}

/// The flags that give each destination a proxy of its own.
#[derive(Clone, Debug, Default)]
pub struct InterceptFlags {
    pub patterns: Vec<String>,
    pub opens_tls: bool,
    pub rules: Vec<String>,
    pub guards: Vec<String>,
}

impl Config {
    pub fn load(inputs: &Inputs, files: &mut Files) -> Result<Config, ConfigError> {
        let mut documents = Vec::new();
        for path in Files::list(&inputs.paths)? {
            let (name, bytes) = (path.display().to_string(), files.document(&path)?);
            let document = yaml::parse(&name, &bytes);
            if !document.as_ref().is_ok_and(|document| document.get("phases").is_none()) && is_experiment(&bytes) {
                return Err(ConfigError::new(format!("{name} is an experiment file: use `tarpit experiment {name}`")));
            }
            documents.push(document?);
        }
        documents.extend(inputs.flags.as_ref().map(ProxyFlags::document).transpose()?);
        let (mut seed, mut proxies, mut listed) = (None, Vec::new(), Vec::new());
        for document in &documents {
            if document.is_list() {
                // In Toxiproxy, a later entry takes the place of an earlier one of the same name.
                let mut names = HashSet::new();
                let is_last = |entry: &&Node| {
                    entry.get("name").and_then(|name| name.text().ok()).is_none_or(|name| names.insert(name.to_owned()))
                };
                let latest: Vec<_> = document.list()?.iter().rev().filter(is_last).collect();
                listed.extend(latest.into_iter().rev().cloned());
                continue;
            }
            if let Some(list) = document.get("proxies").filter(|proxies| proxies.is_list()) {
                return Err(list.error("`proxies` maps each name to its proxy: write `NAME: { listen: …, upstream: … }`. For Toxiproxy's format, make the whole file a bare list"));
            }
            let fields = document.sections(&["seed", "proxies"])?;
            match (seed, fields.read("seed", units::whole)?) {
                (Some(first), Some(second)) if first != second => {
                    return Err(fields.error("seed", format!("another file sets `seed: {first}`: make them agree")));
                }
                (first, second) => seed = first.or(second),
            }
            proxies.extend_from_slice(fields.with("proxies", Node::entries)?.unwrap_or_default());
        }
        if proxies.is_empty() && !inputs.paths.is_empty() && !documents.iter().any(Node::is_list) {
            let paths: Vec<_> = inputs.paths.iter().map(|path| path.display().to_string()).collect();
            return Err(ConfigError::new(format!(
                "{}: no proxy is defined: add one under `proxies:`, or name no file and use the API",
                paths.join(", ")
            )));
        }
        let mut configs = Config::read_each(&proxies, files)?;
        for entry in listed {
            configs.push(toxiproxy::read_entry(&entry)?);
            proxies.push((entry.clone(), entry));
        }
        check_conflicts(&configs, &proxies)?;
        let template = inputs.intercept.as_ref().map(|flags| flags.read(files)).transpose()?;
        Ok(Config { seed, proxies: configs, template, hash: files.hash(&format!("{:?}", inputs.flags)) })
    }

    /// `nodes` has each proxy's name and value.
    pub fn read_proxies(nodes: &[(Node, Node)], files: &mut Files) -> Result<Vec<ProxyConfig>, ConfigError> {
        let proxies = Config::read_each(nodes, files)?;
        check_conflicts(&proxies, nodes).map(|()| proxies)
    }

    pub fn read_each(nodes: &[(Node, Node)], files: &mut Files) -> Result<Vec<ProxyConfig>, ConfigError> {
        if let Some((extra, _)) = nodes.get(MAX_PROXIES) {
            return Err(extra.error(format!("one process takes at most {MAX_PROXIES} proxies")));
        }
        nodes.iter().map(|(name, node)| ProxyConfig::read(name, node, files)).collect()
    }
}

/// Whether a file has keys that only an experiment has.
pub fn is_experiment(bytes: &[u8]) -> bool {
    let document = yaml::parse_with("", bytes, &|_| Ok(String::new()));
    document.is_ok_and(|document| {
        ["phases", "services", "remote", "load", "variants", "expect"].iter().any(|key| document.get(key).is_some())
    })
}

impl InterceptFlags {
    pub fn read(&self, files: &mut Files) -> Result<ProxyConfig, ConfigError> {
        let flag = |text: &str| Node::literal("--intercept", text);
        let proxy = [
            ("intercept", Node::list_of("--intercept", self.patterns.iter().map(|text| flag(text)).collect())),
            ("tls", flag(if self.opens_tls { "auto" } else { "off" })),
            ("rules", list("--rule", &self.rules)?),
            ("guards", list("--guard", &self.guards)?),
        ];
        ProxyConfig::read(&flag("--intercept"), &Node::map_of("--intercept", proxy), files)
    }
}

fn list(flag: &str, texts: &[String]) -> Result<Node, ConfigError> {
    let items: Result<_, _> = texts.iter().map(|text| yaml::parse_inline(flag, text)).collect();
    items.map(|items| Node::list_of(flag, items))
}

impl ProxyFlags {
    fn document(&self) -> Result<Node, ConfigError> {
        let proxy = [
            ("listen", Node::literal("--listen", &self.listen)),
            ("upstream", Node::literal("--upstream", &self.upstream)),
            ("rules", list("--rule", &self.rules)?),
            ("guards", list("--guard", &self.guards)?),
        ];
        let map = |key, value| Node::map_of("--listen", [(key, value)]);
        Ok(map("proxies", map("default", Node::map_of("--listen", proxy))))
    }
}
