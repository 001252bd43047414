//! Files and flags to validated values.

mod conflicts;
mod files;
mod proxy;
mod tls;
mod toxic;
mod toxiproxy;
mod upstream;
mod watch;

use std::collections::HashSet;
use std::path::PathBuf;

pub use files::Files;
pub use proxy::{OTHER_ROUTE, ProxyConfig, Route};
pub use tls::{ListenerTls, read_client_tls};
pub use toxic::{GoObject, Toxic};
pub use toxiproxy::toxiproxy_address;
pub use upstream::{Scheme, UpstreamConfig, read_url};
pub use watch::Watcher;

use crate::syntax::{self, Mistake, Node};
use crate::units;

pub const MAX_PROXIES: usize = 10_000;

#[derive(Default)]
pub struct Config {
    pub seed: Option<u64>,
    pub proxies: Vec<ProxyConfig>,
    /// Of the text that it came from.
    pub hash: String,
}

/// Where a configuration comes from.
#[derive(Clone, Default)]
pub struct Inputs {
    /// Files and folders.
    pub paths: Vec<PathBuf>,
    pub flags: Option<ProxyFlags>,
}

/// A proxy named `default`, given on the command line.
#[derive(Clone, Debug)]
pub struct ProxyFlags {
    pub listen: String,
    pub upstream: String,
    pub rules: Vec<String>,
    pub guards: Vec<String>,
}

impl Config {
    /// Reads all inputs as one configuration.
    pub fn load(inputs: &Inputs, files: &mut Files) -> Result<Config, Mistake> {
        let mut documents = Vec::new();
        for path in Files::list(&inputs.paths)? {
            let (name, bytes) = (path.display().to_string(), files.document(&path)?);
            let document = syntax::parse(&name, &bytes);
            if !document.as_ref().is_ok_and(|document| document.get("phases").is_none()) && is_experiment(&bytes) {
                return Err(Mistake::new(format!("{name} is an experiment file: use `tarpit experiment {name}`")));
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
                return Err(list.mistake("`proxies` maps each name to its proxy: write `NAME: { listen: …, upstream: … }`. For Toxiproxy's format, make the whole file a bare list"));
            }
            let fields = document.sections(&["seed", "proxies"])?;
            match (seed, fields.read("seed", units::whole)?) {
                (Some(first), Some(second)) if first != second => {
                    return Err(fields.mistake("seed", format!("another file sets `seed: {first}`: make them agree")));
                }
                (first, second) => seed = first.or(second),
            }
            proxies.extend_from_slice(fields.with("proxies", Node::entries)?.unwrap_or_default());
        }
        if proxies.is_empty() && !inputs.paths.is_empty() && !documents.iter().any(Node::is_list) {
            let paths: Vec<_> = inputs.paths.iter().map(|path| path.display().to_string()).collect();
            return Err(Mistake::new(format!(
                "{}: no proxy is defined: add one under `proxies:`, or name no file and use the API",
                paths.join(", ")
            )));
        }
        let mut configs = Config::read_each(&proxies, files)?;
        for entry in listed {
            configs.push(toxiproxy::read_entry(&entry)?);
            proxies.push((entry.clone(), entry));
        }
        conflicts::check(&configs, &proxies)?;
        Ok(Config { seed, proxies: configs, hash: files.hash(&format!("{:?}", inputs.flags)) })
    }

    /// `nodes` has each proxy's name and value.
    pub fn read_proxies(nodes: &[(Node, Node)], files: &mut Files) -> Result<Vec<ProxyConfig>, Mistake> {
        let proxies = Config::read_each(nodes, files)?;
        conflicts::check(&proxies, nodes).map(|()| proxies)
    }

    fn read_each(nodes: &[(Node, Node)], files: &mut Files) -> Result<Vec<ProxyConfig>, Mistake> {
        if let Some((extra, _)) = nodes.get(MAX_PROXIES) {
            return Err(extra.mistake(format!("one process takes at most {MAX_PROXIES} proxies")));
        }
        nodes.iter().map(|(name, node)| ProxyConfig::read(name, node, files)).collect()
    }
}

/// Whether a file has keys that only an experiment has.
pub fn is_experiment(bytes: &[u8]) -> bool {
    let document = syntax::parse_with("", bytes, &|_| Ok(String::new()));
    document.is_ok_and(|document| {
        ["phases", "services", "remote", "load", "variants", "expect"].iter().any(|key| document.get(key).is_some())
    })
}

impl ProxyFlags {
    fn document(&self) -> Result<Node, Mistake> {
        let list = |flag, texts: &[String]| {
            let items: Result<_, _> = texts.iter().map(|text| syntax::parse_inline(flag, text)).collect();
            items.map(|items| Node::list_of(flag, items))
        };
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
