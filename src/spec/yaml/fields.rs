//! A map with a fixed set of keys.

use super::{ConfigError, Node, unknown};

pub struct Fields<'a> {
    map: &'a Node,
    entries: Vec<(&'a str, &'a Node, &'a Node)>,
}

impl<'a> Fields<'a> {
    pub(super) fn new(map: &'a Node, known: &[&str], is_ignored: fn(&str) -> bool) -> Result<Self, ConfigError> {
        let mut fields = Fields { map, entries: Vec::new() };
        for (key, value) in map.entries()? {
            let name = key.text()?.trim();
            if is_ignored(name) {
                continue;
            }
            if !known.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                return Err(key.error(match name.split_once(':') {
                    Some((name, value)) => format!("a colon needs a space after it: write `{name}: {value}`"),
                    None if name.starts_with(|c: char| c.is_ascii_digit()) && value.is_null() => {
                        format!("the comma before `{name}` starts a new key: write decimals with a point, and thousands without a separator")
                    }
                    None => unknown("key", name, known.iter().copied()),
                }));
            }
            if fields.get(name).is_some() {
                return Err(key.error(format!("`{name}` is given twice: remove one")));
            }
            fields.entries.push((name, key, value));
        }
        Ok(fields)
    }

    /// The short form of a map: `value` stands for `{ key: value }`.
    pub fn short(key: &'a str, value: &'a Node) -> Self {
        Fields { map: value, entries: vec![(key, value, value)] }
    }

    pub fn get(&self, name: &str) -> Option<&'a Node> {
        self.entry(name).map(|(_, _, value)| *value)
    }

    pub fn require(&self, name: &str, example: &str) -> Result<&'a Node, ConfigError> {
        self.get(name).ok_or_else(|| self.map.error(format!("`{name}` is missing: add `{name}: {example}`")))
    }

    pub fn read<T>(&self, name: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, ConfigError> {
        self.with(name, |node| node.read(read))
    }

    pub fn with<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a Node) -> Result<T, ConfigError>,
    ) -> Result<Option<T>, ConfigError> {
        self.get(name).map(read).transpose()
    }

    /// An error at the key `name`, or at the whole map where that key is absent.
    pub fn error(&self, name: &str, message: impl Into<String>) -> ConfigError {
        self.entry(name).map_or(self.map, |(_, key, _)| key).error(message)
    }

    /// Refuses whichever of `names` is present.
    pub fn forbid(&self, names: &[&str], reason: &str) -> Result<(), ConfigError> {
        match names.iter().find(|name| self.get(name).is_some()) {
            Some(name) => Err(self.error(name, format!("`{name}` {reason}"))),
            None => Ok(()),
        }
    }

    fn entry(&self, name: &str) -> Option<&(&'a str, &'a Node, &'a Node)> {
        self.entries.iter().find(|(key, ..)| key.eq_ignore_ascii_case(name))
    }
}
