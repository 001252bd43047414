//! A set of HTTP statuses.

use std::fmt;
use std::ops::{BitAnd, Not, RangeInclusive};

use crate::spec::yaml::{ConfigError, Node};

#[derive(Clone, Copy, PartialEq)]
pub struct Statuses([u128; 8]);

impl Statuses {
    pub const ALL: Statuses = Statuses([u128::MAX; 8]);

    /// `503`, `5xx`, `500-504`, or a list of those.
    pub fn read(node: &Node) -> Result<Statuses, ConfigError> {
        Ok(node.one_or_more(|node| node.read(Statuses::range))?.into_iter().flatten().collect())
    }

    pub fn range(text: &str) -> Result<RangeInclusive<u16>, String> {
        let number = |text: &str| text.trim().parse().ok().filter(|status| (100..600).contains(status));
        let lower = text.trim().to_ascii_lowercase();
        let (first, last) = match (lower.strip_suffix("xx"), lower.split_once('-')) {
            (Some(class), _) => (number(&format!("{class}00")), number(&format!("{class}99"))),
            (_, Some((first, last))) => (number(first), number(last)),
            _ => (number(&lower), number(&lower)),
        };
        let range = first.zip(last).map(|(first, last)| first..=last).filter(|range| !range.is_empty());
        range.ok_or_else(|| format!("`{text}` is not a status such as `503`, `5xx` or `500-504`"))
    }

    pub fn contains(&self, status: u16) -> bool {
        self.0.get(usize::from(status / 128)).is_some_and(|word| word >> (status % 128) & 1 == 1)
    }
}

impl FromIterator<u16> for Statuses {
    fn from_iter<I: IntoIterator<Item = u16>>(statuses: I) -> Self {
        let mut words = [0; 8];
        statuses.into_iter().for_each(|status| words[usize::from(status / 128) % 8] |= 1 << (status % 128));
        Statuses(words)
    }
}

impl Not for Statuses {
    type Output = Statuses;

    fn not(self) -> Statuses {
        Statuses(self.0.map(Not::not))
    }
}

impl BitAnd for Statuses {
    type Output = Statuses;

    fn bitand(self, other: Statuses) -> Statuses {
        Statuses(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl fmt::Display for Statuses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members: Vec<u16> = (100..600).filter(|status| self.contains(*status)).collect();
        let runs = members.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join("|"))
    }
}
