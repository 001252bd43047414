//! YAML as a tree in which every value knows its line, so that any layer can point at an error.

mod error;
mod fields;
mod json;
mod parse;
mod secret;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use error::{ConfigError, unknown};
pub use fields::Fields;
pub use parse::{parse, parse_inline, parse_with};
pub use secret::{hide_secrets, restore_secrets};

/// The text that a tree was read from.
struct Source {
    name: String,
    text: String,
    hash: u64,
}

impl Source {
    fn new(name: &str, text: String) -> Rc<Source> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text);
        Rc::new(Source { name: name.to_owned(), text, hash })
    }
}

#[derive(Clone)]
pub struct Node {
    source: Rc<Source>,
    line: usize,
    column: usize,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Null,
    /// `written` is the text before substitution, if it differs. Errors show it, since a variable may hold a secret.
    Text {
        text: Rc<str>,
        written: Option<Rc<str>>,
    },
    List(Rc<[Node]>),
    Map(Rc<[(Node, Node)]>),
}

impl Node {
    /// A value that came from a flag, not from YAML.
    pub fn literal(origin: &str, text: &str) -> Node {
        let source = Source::new(origin, text.to_owned());
        Node { source, line: 1, column: 0, value: Value::Text { text: text.into(), written: None } }
    }

    pub fn list_of(origin: &str, items: Vec<Node>) -> Node {
        Node { value: Value::List(items.into()), ..Node::literal(origin, "") }
    }

    pub fn map_of(origin: &str, entries: impl IntoIterator<Item = (&'static str, Node)>) -> Node {
        let entries = entries.into_iter().map(|(key, value)| (Node::literal(origin, key), value));
        Node { value: Value::Map(entries.collect()), ..Node::literal(origin, "") }
    }

    /// This map with `key` set to `value`.
    pub fn with(&self, key: &str, value: Node) -> Node {
        let mut entries = self.entries().unwrap_or_default().to_vec();
        match entries.iter_mut().find(|(known, _)| known.is_word(key)) {
            Some((_, known)) => *known = value,
            None => entries.push((Node::literal(self.origin(), key), value)),
        }
        Node { value: Value::Map(entries.into()), ..self.clone() }
    }

    /// This value with `changes` laid over it: maps merge key by key, an empty value removes its key, and anything
    /// else replaces what was there.
    pub fn overlaid(&self, changes: &Node) -> Node {
        let (Value::Map(base), Value::Map(changes)) = (&self.value, &changes.value) else { return changes.clone() };
        let mut entries = base.to_vec();
        for (key, change) in changes.iter() {
            match entries.iter().position(|(known, _)| key.text().is_ok_and(|key| known.is_word(key))) {
                Some(at) if change.is_null() => drop(entries.remove(at)),
                Some(at) => entries[at].1 = entries[at].1.overlaid(change),
                None => entries.push((key.clone(), change.clone())),
            }
        }
        Node { value: Value::Map(entries.into()), ..self.clone() }
    }

    /// The value under `key`, if this is a map that has it.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().ok()?.iter().find(|(known, _)| known.is_word(key)).map(|(_, value)| value)
    }

    /// The items under `key`, or none.
    pub fn list_at(&self, key: &str) -> Result<&[Node], ConfigError> {
        self.get(key).map_or(Ok(&[]), Node::list)
    }

    /// The pairs under `key`, or none.
    pub fn entries_at(&self, key: &str) -> Result<&[(Node, Node)], ConfigError> {
        self.get(key).map_or(Ok(&[]), Node::entries)
    }

    fn is_word(&self, word: &str) -> bool {
        self.text().is_ok_and(|text| text.trim().eq_ignore_ascii_case(word))
    }

    /// The file or flag that this value came from.
    pub fn origin(&self) -> &str {
        &self.source.name
    }

    /// Reads this value as a path, relative to the file that contains it, or to `~/`.
    pub fn path(&self) -> Result<PathBuf, ConfigError> {
        let name = self.text()?.trim();
        Ok(match name.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((name, home)) => home.join(name),
            None => Path::new(self.origin()).parent().unwrap_or(Path::new("")).join(name),
        })
    }

    /// Finds a likely decimal comma: the `5` of `[1,5, 2]`, where other commas are followed by a space.
    pub fn after_decimal_comma(&self) -> Option<&Node> {
        let is_tight = |pair: &&[Node]| {
            let digits = pair[0].text().ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
            digits.is_some_and(|digits| {
                (pair[1].line, pair[1].column) == (pair[0].line, pair[0].column + digits.len() + 1)
            })
        };
        let pairs = || self.list().unwrap_or_default().windows(2);
        let is_spaced = |pair: &[Node]| {
            pair[0]
                .text()
                .is_ok_and(|text| (pair[1].line, pair[1].column) > (pair[0].line, pair[0].column + text.len() + 1))
        };
        pairs().find(is_tight).filter(|_| pairs().any(is_spaced)).map(|pair| &pair[1])
    }

    pub fn error(&self, message: impl Into<String>) -> ConfigError {
        let mut message = message.into();
        if let Value::Text { text, written: Some(written) } = &self.value {
            message = message.replace(&format!("`{text}`"), &format!("the value of `{written}`"));
        }
        ConfigError::at(&self.source, self.line, self.column, message)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    /// A hash of the whole file or flag that this value came from.
    pub fn source_hash(&self) -> u64 {
        self.source.hash
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn text(&self) -> Result<&str, ConfigError> {
        match &self.value {
            Value::Text { text, .. } => Ok(text),
            _ => Err(self.expected("a single value")),
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T, ConfigError> {
        read(self.text()?).map_err(|message| self.error(message))
    }

    /// One of a fixed set of words, in any letter case.
    pub fn choice<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let word = self.text()?.trim();
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        let names = choices.iter().map(|(name, _)| *name);
        chosen.map(|(_, value)| value.clone()).ok_or_else(|| self.error(unknown("value", word, names)))
    }

    pub fn flag(&self) -> Result<bool, ConfigError> {
        self.read(crate::units::boolean)
    }

    /// The items of a list. Nothing at all is an empty list.
    pub fn list(&self) -> Result<&[Node], ConfigError> {
        match &self.value {
            Value::List(items) => Ok(items),
            Value::Null => Ok(&[]),
            _ => Err(self.expected("a list, with `- ` before each item")),
        }
    }

    /// Reads a single value, or each of a list of them.
    pub fn one_or_more<T>(&self, read: impl FnMut(&Node) -> Result<T, ConfigError>) -> Result<Vec<T>, ConfigError> {
        match &self.value {
            Value::List(items) if items.is_empty() => {
                Err(self.error("this list is empty: add a value or remove the key"))
            }
            Value::List(items) => items.iter().map(read).collect(),
            _ => std::iter::once(self).map(read).collect(),
        }
    }

    /// The pairs of a map whose keys the user chooses. Nothing at all is an empty map.
    pub fn entries(&self) -> Result<&[(Node, Node)], ConfigError> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.expected("`key: value` pairs, with a space after each colon")),
        }
    }

    /// A map whose keys are all among `known`.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>, ConfigError> {
        Fields::new(self, known, |_| false)
    }

    /// Like [`Node::fields`], for a whole file. A key that begins with `x-` is only a place for anchors.
    pub fn sections(&self, known: &[&str]) -> Result<Fields<'_>, ConfigError> {
        Fields::new(self, known, |name| name.starts_with("x-"))
    }

    /// Like [`Node::fields`], where a single value is short for `{ main: value }`.
    pub fn fields_or_short<'a>(&'a self, main: &'a str, known: &[&str]) -> Result<Fields<'a>, ConfigError> {
        if self.is_map() { self.fields(known) } else { Ok(Fields::short(main, self)) }
    }

    fn expected(&self, what: &str) -> ConfigError {
        let found = match &self.value {
            Value::Null => "nothing".to_owned(),
            Value::Text { text, .. } => format!("`{text}`"),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "`key: value` pairs".to_owned(),
        };
        self.error(format!("expected {what}, but found {found}"))
    }
}
