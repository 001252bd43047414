//! Notices changed files by comparing their content. File watchers miss events, and a ConfigMap changes by symlink.

use std::time::Duration;

use super::config::{Config, Inputs};
use super::files::Files;
use super::yaml::ConfigError;

pub struct Watcher {
    inputs: Inputs,
    /// The files as last loaded, even if that load failed.
    loaded: Files,
    last_look: Files,
}

impl Watcher {
    pub fn new(inputs: Inputs) -> Watcher {
        Watcher { inputs, loaded: Files::default(), last_look: Files::default() }
    }

    /// The time until the next poll: long when idle to save CPU, and short once a change has been seen.
    pub fn pause(&self) -> Duration {
        Duration::from_millis(if self.last_look == Files::default() { 600 } else { 200 })
    }

    pub fn has_files(&self) -> bool {
        !self.inputs.paths.is_empty()
    }

    pub fn load(&mut self) -> Result<Config, ConfigError> {
        self.load_from(self.loaded.reread(&self.inputs.paths))
    }

    /// Loads changed files once two polls in a row agree, so that a half-written file is not loaded.
    pub fn load_if_settled(&mut self) -> Option<Result<Config, ConfigError>> {
        let now = self.loaded.reread(&self.inputs.paths);
        if now == self.loaded {
            self.last_look = Files::default();
            return None;
        }
        let has_settled = now == std::mem::replace(&mut self.last_look, now.clone());
        has_settled.then(|| self.load_from(now))
    }

    fn load_from(&mut self, files: Files) -> Result<Config, ConfigError> {
        (self.loaded, self.last_look) = (files, Files::default());
        Config::load(&self.inputs, &mut self.loaded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_applies_once_it_reads_the_same_twice() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
        write("a.yaml", "proxies: { a: { listen: 0, upstream: 80 } }");
        let mut watcher = Watcher::new(Inputs { paths: vec![folder.path().into()], ..Inputs::default() });
        watcher.load().unwrap();
        let mut look = || watcher.load_if_settled().map(|config| config.map(|config| config.proxies.len()).ok());
        assert_eq!(look(), None);
        write("b.yaml", "proxies: { b: { lis");
        assert_eq!(look(), None);
        write("b.yaml", "proxies: { b: { listen: 0, upstream: 80 } }");
        assert_eq!([look(), look(), look()], [None, Some(Some(2)), None]);
        write("b.yaml", "proxis:");
        assert_eq!([look(), look(), look(), look()], [None, Some(None), None, None]);
        std::fs::remove_file(folder.path().join("b.yaml")).unwrap();
        assert_eq!([look(), look(), look()], [None, Some(Some(1)), None]);
    }
}
