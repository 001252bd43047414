//! Files and flags to validated values.

mod conflicts;
mod files;
mod proxy;
mod tls;
mod upstream;
mod watch;

use std::path::PathBuf;

pub use files::Files;
pub use proxy::{OTHER_ROUTE, ProxyConfig, Route};
pub use tls::ListenerTls;
pub use upstream::{Scheme, UpstreamConfig};
pub use watch::Watcher;

use crate::syntax::{self, Mistake, Node};
use crate::units;

const MAX_PROXIES: usize = 10_000;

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
            documents.push(files.parse(&path)?);
        }
        documents.extend(inputs.flags.as_ref().map(ProxyFlags::document).transpose()?);
        let (mut config, mut nodes) = (Config::default(), Vec::new());
        for document in &documents {
            let fields = document.fields(&["seed", "proxies"])?;
            config.add(&fields, files, &mut nodes)?;
        }
        if config.proxies.is_empty() {
            let paths: Vec<_> = inputs.paths.iter().map(|path| path.display().to_string()).collect();
            return Err(Mistake::new(format!("{}: no proxy is defined: add one under `proxies:`", paths.join(", "))));
        }
        conflicts::check(&config.proxies, &nodes)?;
        config.hash = files.hash(&format!("{:?}", inputs.flags));
        Ok(config)
    }

    /// Adds a document's `seed` and `proxies`, and each proxy's name and value to `nodes`.
    fn add(
        &mut self,
        fields: &syntax::Fields,
        files: &mut Files,
        nodes: &mut Vec<(Node, Node)>,
    ) -> Result<(), Mistake> {
        match (self.seed, fields.read("seed", units::whole)?) {
            (Some(first), Some(second)) if first != second => {
                return Err(fields.mistake("seed", format!("another file sets `seed: {first}`: make them agree")));
            }
            (first, second) => self.seed = first.or(second),
        }
        for (name, node) in fields.with("proxies", Node::entries)?.unwrap_or_default() {
            if self.proxies.len() == MAX_PROXIES {
                return Err(name.mistake(format!("one process takes at most {MAX_PROXIES} proxies")));
            }
            self.proxies.push(ProxyConfig::read(name, node, files)?);
            nodes.push((name.clone(), node.clone()));
        }
        Ok(())
    }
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
