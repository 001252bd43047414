//! What is wrong with the user's input, where, and how to mend it.

use std::fmt;

use super::Source;

/// Characters shown on either side of the error: a JSON file may be one long line.
const CONTEXT: usize = 80;
const MAX_LISTED: usize = 50;

#[derive(Debug)]
pub struct ConfigError {
    message: String,
    /// The file, line and column, and the line's text with a pointer under it.
    place: Option<(String, String)>,
}

impl ConfigError {
    /// An error that has no line, such as a file that cannot be read.
    pub fn new(message: impl Into<String>) -> ConfigError {
        ConfigError { message: message.into(), place: None }
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.message.contains(word)
    }

    /// The message without its position, for input that did not come from a file.
    pub fn into_message(self) -> String {
        self.message
    }

    pub(super) fn at(source: &Source, line: usize, column: usize, message: String) -> ConfigError {
        let skipped = column.saturating_sub(CONTEXT);
        let text = source.text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
        let text = super::secret::masked(text);
        let shown = text.chars().skip(skipped).take(2 * CONTEXT);
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        let (margin, indent) = (" ".repeat(line.to_string().len()), " ".repeat(column - skipped));
        let place =
            (format!("{}:{line}:{}", source.name, column + 1), format!("  {line} | {shown}\n  {margin} | {indent}^"));
        ConfigError { message: shortened(message), place: Some(place) }
    }
}

/// A message quotes the value that is wrong, which may be huge.
fn shortened(message: String) -> String {
    let shorten = |part: &str| match part.char_indices().nth(2 * CONTEXT) {
        Some((end, _)) => format!("{}…", &part[..end]),
        None => part.to_owned(),
    };
    let parts =
        message.split('`').enumerate().map(|(at, part)| if at % 2 == 1 { shorten(part) } else { part.to_owned() });
    parts.collect::<Vec<_>>().join("`")
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some((position, excerpt)) => write!(f, "{position}: {}\n{excerpt}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for ConfigError {}

/// The message for an unknown `word`. It suggests the closest of `known`, or else lists them.
pub fn unknown<'a>(what: &str, word: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let lower: String = word.to_lowercase().chars().take(CONTEXT).collect();
    let distances = known.clone().map(|name| (strsim::damerau_levenshtein(&lower, &name.to_lowercase()), name));
    match distances.min() {
        Some((distance, name)) if distance <= name.len().div_ceil(3) => {
            format!("unknown {what} `{word}`: did you mean `{name}`?")
        }
        Some(_) => {
            format!("unknown {what} `{word}`: use one of {}", known.take(MAX_LISTED).collect::<Vec<_>>().join(", "))
        }
        None => format!("unknown {what} `{word}`: none is defined"),
    }
}
