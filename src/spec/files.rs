//! The files that a configuration is made of, each read once, so that what is compared is what is applied.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use siphasher::sip::SipHasher13;

use super::yaml::{ConfigError, Node};
use crate::units::Size;

const MAX_FILE_SIZE: u64 = 16 << 20;

#[derive(Clone, Default, PartialEq)]
pub struct Files {
    contents: BTreeMap<PathBuf, Result<Arc<[u8]>, String>>,
    pub(super) are_forbidden: bool,
}

impl Files {
    /// For input from the API, which must not be able to make tarpit read its disk.
    pub fn forbidden() -> Files {
        Files { are_forbidden: true, ..Files::default() }
    }

    /// Files as given, and the rule files directly inside folders. Hidden ones are left out, as a ConfigMap needs.
    pub fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>, ConfigError> {
        let mut files = Vec::new();
        for path in paths {
            if !path.is_dir() {
                files.push(path.clone());
                continue;
            }
            let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut inside: Vec<PathBuf> =
                entries.map_err(|error| ConfigError::new(format!("{}: {error}", path.display())))?;
            inside.retain(|file| is_rule_file(file));
            inside.sort();
            files.extend(inside);
        }
        Ok(files)
    }

    /// What `paths` and the other files of this set hold now. A pipe can be read only once, so it stays as it was.
    pub fn reread(&self, paths: &[PathBuf]) -> Files {
        let listed = Files::list(paths).unwrap_or_default();
        let pipes = self.contents.iter().filter(|(path, _)| path.metadata().is_ok_and(|file| !file.is_file()));
        let mut fresh =
            Files { contents: pipes.map(|(path, bytes)| (path.clone(), bytes.clone())).collect(), ..Files::default() };
        for path in listed.iter().chain(self.contents.keys().filter(|path| !is_rule_file(path) || path.exists())) {
            let _ = fresh.read(path);
        }
        fresh
    }

    /// A rule or experiment file.
    pub fn document(&mut self, path: &Path) -> Result<Arc<[u8]>, ConfigError> {
        match self.read(path).map_err(ConfigError::new)? {
            bytes if bytes.is_empty() => Err(ConfigError::new(format!("{}: the file is empty", path.display()))),
            bytes => Ok(bytes),
        }
    }

    /// The file that `node` names, relative to the file in which it stands.
    pub fn named_by(&mut self, node: &Node) -> Result<Arc<[u8]>, ConfigError> {
        if self.are_forbidden {
            return Err(node.error("input through the API cannot name a file: define this proxy in a rule file"));
        }
        self.read(&node.path()?).map_err(|message| node.error(message))
    }

    pub fn hash(&self, extra: &str) -> String {
        let mut hasher = SipHasher13::new();
        self.contents.values().for_each(|bytes| bytes.hash(&mut hasher));
        extra.hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }

    fn read(&mut self, path: &Path) -> Result<Arc<[u8]>, String> {
        let read = || read_bounded(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
        self.contents.entry(path.to_owned()).or_insert_with(read).clone()
    }
}

fn is_rule_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
}

fn read_bounded(path: &Path) -> io::Result<Arc<[u8]>> {
    let mut bytes = Vec::new();
    match File::open(path)?.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_FILE_SIZE => Ok(bytes.into()),
        _ => Err(io::Error::other(format!("it is over the limit of {}", Size(MAX_FILE_SIZE)))),
    }
}
