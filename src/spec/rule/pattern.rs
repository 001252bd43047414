//! Globs and regular expressions. Both take time linear in the text.

use std::fmt;
use std::mem::discriminant;
use std::sync::OnceLock;

use super::sql::Sql;
use memchr::memmem;
use regex::bytes::{Regex, RegexBuilder};

use super::clue::Clue;
use crate::spec::yaml::{ConfigError, Node};

const MAX_LENGTH: usize = 4_096;
const MAX_CLUES: usize = 8;
const MAX_COMPILED_SIZE: usize = 1 << 20;

/// What a pattern is matched against.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// `*` stays within a segment, and `**` does not.
    Path,
    /// Letter case is ignored.
    Host,
    /// It is compared in its normal form.
    Sql,
    Text,
}

#[derive(Clone)]
pub struct Pattern {
    written: Box<str>,
    /// The literal start of every match. Comparing it rejects most traffic cheaply.
    prefix: Box<[u8]>,
    rest: Rest,
}

#[derive(Clone)]
enum Rest {
    Nothing,
    Anything,
    /// Nothing, or `/` and anything.
    Subtree,
    /// The regex is compiled only once a text has all the literal pieces. In a large file, few globs get that far.
    Glob {
        pieces: Vec<Box<[u8]>>,
        regex: String,
        compiled: OnceLock<Option<Regex>>,
    },
    Regex(Regex),
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Pattern) -> bool {
        self.written == other.written && discriminant(&self.rest) == discriminant(&other.rest)
    }
}

impl Pattern {
    /// A glob, or `{ regex: ... }`.
    pub fn read(node: &Node, subject: Subject) -> Result<Pattern, ConfigError> {
        if !node.is_map() {
            return node.read(|glob| {
                check(glob.trim(), subject)?;
                Pattern::glob(glob.trim(), subject)
            });
        }
        node.fields(&["regex"])?.require("regex", "'^/v[12]/'")?.read(|regex| {
            if regex.is_empty() {
                return Err("an empty `regex` would match all traffic: write `.*` if you mean that".into());
            }
            let rest = Rest::Regex(compile(&with_flags(within_limit(regex)?, subject))?);
            Ok(Pattern { written: format!("regex {regex}").into(), prefix: Box::default(), rest })
        })
    }

    pub fn glob(glob: &str, subject: Subject) -> Result<Pattern, String> {
        // Only globs are limited in length. A literal, such as a token, may be longer and is cheap to compare.
        if glob.contains('*') {
            within_limit(glob)?;
        }
        if subject == Subject::Path {
            check_path(glob)?;
        }
        let glob = match subject {
            Subject::Host => glob.to_ascii_lowercase(),
            Subject::Sql => String::from_utf8_lossy(Sql::new(glob.as_bytes(), false).normal()).into_owned(),
            _ => glob.to_owned(),
        };
        let (prefix, wild) = glob.split_at(glob.find('*').unwrap_or(glob.len()));
        let (prefix, rest) = match (subject, wild) {
            (_, "") => (prefix, Rest::Nothing),
            (Subject::Path, "**") => {
                prefix.strip_suffix('/').map_or((prefix, Rest::Anything), |folder| (folder, Rest::Subtree))
            }
            (Subject::Host | Subject::Sql | Subject::Text, "*" | "**") => (prefix, Rest::Anything),
            _ => {
                // `/**` may stand for nothing, slash and all.
                let plain = glob.replace("/**", "*");
                let pieces = plain.split('*').skip(1).filter(|piece| !piece.is_empty());
                let pieces = pieces.map(|piece| piece.as_bytes().into()).collect();
                let regex = with_flags(&translate(&glob, subject), subject);
                (prefix.trim_end_matches('/'), Rest::Glob { pieces, regex, compiled: OnceLock::new() })
            }
        };
        Ok(Pattern { prefix: prefix.as_bytes().into(), rest, written: glob.into() })
    }

    /// Clues that every matching text has, the cheapest to look up first.
    pub fn clues(&self) -> Vec<Clue> {
        let beginning = Clue::Beginning(self.prefix.to_vec());
        match &self.rest {
            Rest::Regex(regex) => vec![Clue::Regex(regex.as_str().to_owned())],
            Rest::Glob { pieces, .. } if !pieces.is_empty() => {
                let pieces = pieces.iter().rev().take(MAX_CLUES).map(|piece| Clue::Piece(piece.to_vec()));
                (!self.prefix.is_empty()).then_some(beginning).into_iter().chain(pieces).collect()
            }
            _ => vec![beginning],
        }
    }

    /// A host must be given in lower case.
    pub fn matches(&self, text: &[u8]) -> bool {
        text.strip_prefix(&*self.prefix).is_some_and(|rest| match &self.rest {
            Rest::Nothing => rest.is_empty(),
            Rest::Anything => true,
            Rest::Subtree => matches!(rest.first(), None | Some(b'/')),
            Rest::Glob { pieces, regex, compiled } => {
                let skip = |from: usize, piece: &[u8]| Some(from + memmem::find(&rest[from..], piece)? + piece.len());
                pieces.iter().map(AsRef::as_ref).try_fold(0, skip).is_some()
                    && compiled.get_or_init(|| compile(regex).ok()).iter().any(|glob| glob.is_match(text))
            }
            Rest::Regex(regex) => regex.is_match(text),
        })
    }
}

/// Refuses what people write out of habit from routers and other tools, and what would then never match.
fn check(glob: &str, subject: Subject) -> Result<(), String> {
    let has = |pieces: &[&str]| pieces.iter().any(|piece| glob.contains(piece));
    match subject {
        Subject::Path if has(&["/:", "/<"]) => Err(format!(
            "`{glob}` has a named parameter: write `*` for one segment, as in `/users/*`, or `regex` for the text itself"
        )),
        Subject::Path if has(&[",/", " /"]) => {
            Err(format!("`{glob}` looks like several paths: write a list, as in `[/a, /b]`"))
        }
        Subject::Host if has(&[",", " ", "|"]) => {
            Err(format!("`{glob}` looks like several hosts: write a list, as in `[a, b]`"))
        }
        Subject::Host if glob.is_empty() || has(&["/", "^", "$", "\\"]) => {
            Err(format!("`{glob}` is not a host: write only the name, as in `api.example.com` or `\"*.example.com\"`"))
        }
        Subject::Sql if glob.is_empty() || glob.starts_with('^') => {
            Err(format!("`{glob}` is not a statement: write a glob such as `update *`, or `{{ regex: '...' }}`"))
        }
        _ => Ok(()),
    }
}

/// Refuses a path that could never match, or not in the way that its writer must have meant.
fn check_path(glob: &str) -> Result<(), String> {
    if glob.starts_with('^') || glob.ends_with('$') || glob.contains(['\\', '|']) || glob.contains("/.*") {
        Err(format!("`{glob}` looks like a regular expression: write `{{ regex: '...' }}`"))
    } else if !glob.starts_with(['/', '*']) {
        Err(format!("`{glob}` is not a path: start it with `/`"))
    } else if glob.contains('?') {
        Err(format!("`{glob}` has a `?`, but a path ends before the query: use `*` as a wildcard, or match on `query`"))
    } else if glob.contains(['{', '[']) {
        Err(format!(
            "`{glob}` has brackets, but the only wildcards are `*` and `**`: use those, a list of paths, or `regex`"
        ))
    } else {
        Ok(())
    }
}

fn translate(glob: &str, subject: Subject) -> String {
    let any = "(?s-u:.*)";
    let (mut regex, mut rest) = (String::from("^"), glob);
    while let Some(first) = rest.chars().next() {
        let (length, piece) = match (subject, first) {
            (Subject::Path, '/') if rest == "/**" || rest.starts_with("/**/") => (3, format!("(?:/{any})?")),
            (Subject::Path, '*') if rest.starts_with("**") => (2, any.to_owned()),
            (Subject::Path, '*') if regex.len() > 1 => (1, "(?-u:[^/]*)".to_owned()),
            (_, '*') => (1, any.to_owned()),
            _ => (first.len_utf8(), regex::escape(&first.to_string())),
        };
        regex += &piece;
        rest = &rest[length..];
    }
    regex + "$"
}

fn within_limit(pattern: &str) -> Result<&str, String> {
    if pattern.len() <= MAX_LENGTH {
        Ok(pattern)
    } else {
        Err(format!("the pattern is over the limit of {MAX_LENGTH} bytes"))
    }
}

/// Puts the flag in the regex's text, so that the index compiles the same regex.
fn with_flags(regex: &str, subject: Subject) -> String {
    format!("{}{regex}", if matches!(subject, Subject::Host | Subject::Sql) { "(?i)" } else { "" })
}

fn compile(regex: &str) -> Result<Regex, String> {
    let built = RegexBuilder::new(regex).size_limit(MAX_COMPILED_SIZE).build();
    built.map_err(|error| {
        format!(
            "not a usable pattern: {}",
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")
        )
    })
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_glob_within_the_limit_compiles() {
        for subject in [Subject::Path, Subject::Host, Subject::Text] {
            for piece in ["*", "*a", "/*", "/**", "*k", "*é"] {
                let glob = piece.repeat(MAX_LENGTH / piece.len());
                assert!(compile(&with_flags(&translate(&glob, subject), subject)).is_ok(), "{piece}");
            }
        }
    }

    #[test]
    fn path_globs_respect_segments() {
        for (glob, hits, misses) in [
            ("/a", &["/a"][..], &["/a/", "/ab"][..]),
            ("/a/**", &["/a", "/a/", "/a/b/c"], &["/ab"]),
            ("/a/*", &["/a/", "/a/b"], &["/a", "/a/b/c"]),
            ("/a/**/z", &["/a/z", "/a/b/c/z"], &["/a/bz"]),
            ("/*/b/**", &["/a/b", "/a/b/c"], &["/a/a/b"]),
            ("*.json", &["/a/b.json"], &["/a/bxjson"]),
            ("/a*/b/**/c", &["/a/b/c", "/ax/b/y/c"], &["/a/c/b"]),
            ("/**", &["/", "/a/b"], &[]),
        ] {
            let pattern = Pattern::glob(glob, Subject::Path).unwrap();
            hits.iter().for_each(|path| assert!(pattern.matches(path.as_bytes()), "{glob} misses {path}"));
            misses.iter().for_each(|path| assert!(!pattern.matches(path.as_bytes()), "{glob} hits {path}"));
        }
    }
}
