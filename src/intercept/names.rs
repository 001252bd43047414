//! The names of addresses, since `connect` carries none. Pure.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::net::Instant;

const MAX_ADDRESSES: usize = 10_000;
const MAX_NAMES_PER_ADDRESS: usize = 16;
/// A connect this soon after a DNS answer is taken to be for the name in that answer.
const FRESH: Duration = Duration::from_secs(2);

/// One name in its spellings with and without a search domain, such as `db` and `db.internal`. The first is shown.
pub type Spellings = Vec<String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// A program has got it from DNS, at this time.
    Answer(Instant),
    /// A program has sent it as its SNI or `Host`.
    Greeting,
    HostsFile,
    /// tarpit has looked it up for a pattern. Perhaps no program uses it.
    Pattern,
}

#[derive(Default)]
pub struct Names {
    known: HashMap<IpAddr, Address>,
    clock: u64,
}

#[derive(Default)]
struct Address {
    /// The latest that a program has used comes first.
    names: Vec<Spellings>,
    /// So many at the end are only from patterns.
    unused: usize,
    answered_at: Option<Instant>,
    /// By the clock of [`Names`].
    last_seen: u64,
}

impl Names {
    /// Leaves out the names that only stand for this machine, since they would make every loopback address ambiguous.
    pub fn from_hosts_file(text: &str, own_name: &str) -> Names {
        let mut names = Names::default();
        for line in text.lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            let Some(address) = words.next().and_then(|word| word.parse::<IpAddr>().ok()) else { continue };
            let is_generic = |name: &str| {
                name.eq_ignore_ascii_case(own_name) || name.starts_with("localhost") || name.starts_with("ip6-")
            };
            for name in words.filter(|name| !(address.is_loopback() && is_generic(name))) {
                names.add(address, name, Source::HostsFile);
            }
        }
        names
    }

    /// Once a program's own look-ups of an address are seen, a name that only a pattern has does not count.
    pub fn of(&self, address: IpAddr) -> &[Spellings] {
        self.known.get(&address).map_or(&[], |known| {
            &known.names[..known.names.len() - if known.answered_at.is_some() { known.unused } else { 0 }]
        })
    }

    /// Like [`Names::of`], but only the name that has just been looked up, if there is one.
    pub fn likely_for(&self, address: IpAddr, now: Instant) -> &[Spellings] {
        let answered_at = self.known.get(&address).and_then(|known| known.answered_at);
        let names = self.of(address);
        if answered_at.is_some_and(|at| now - at < FRESH) { &names[..names.len().min(1)] } else { names }
    }

    pub fn address_of(&self, name: &str) -> Option<IpAddr> {
        let has_it = |known: &Address| known.names.iter().flatten().any(|spelling| spelling == name);
        self.known.iter().filter(|(_, known)| has_it(known)).map(|(address, _)| *address).min()
    }

    pub fn add(&mut self, address: IpAddr, name: &str, source: Source) {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return;
        }
        self.clock += 1;
        let is_lasting = matches!(source, Source::HostsFile | Source::Pattern) && self.known.len() < MAX_ADDRESSES / 4;
        let known = self.known.entry(address.to_canonical()).or_default();
        known.add(name, source);
        known.last_seen = known.last_seen.max(if is_lasting { u64::MAX } else { self.clock });
        if self.known.len() > MAX_ADDRESSES {
            let oldest = self.clock.saturating_sub(MAX_ADDRESSES as u64 / 2);
            self.known.retain(|_, known| known.last_seen > oldest);
        }
    }
}

impl Address {
    fn add(&mut self, name: String, source: Source) {
        let extends = |long: &str, short: &str| long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'));
        let is_same = |known: &String| *known == name || extends(known, &name) || extends(&name, known);
        let at = self.names.iter().position(|spellings| spellings.iter().any(is_same)).unwrap_or_else(|| {
            if self.names.len() == MAX_NAMES_PER_ADDRESS {
                self.names.remove((MAX_NAMES_PER_ADDRESS - self.unused).saturating_sub(1));
            }
            self.names.push(Spellings::new());
            self.unused = (self.unused + 1).min(self.names.len());
            self.names.len() - 1
        });
        if !self.names[at].contains(&name) && self.names[at].len() < MAX_NAMES_PER_ADDRESS {
            self.names[at].push(name);
        }
        if source != Source::Pattern {
            self.unused -= usize::from(at >= self.names.len() - self.unused);
        }
        if let Source::Answer(_) | Source::Greeting = source {
            self.names[..=at].rotate_right(1);
        }
        if let Source::Answer(now) = source {
            self.answered_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DB: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 5));

    #[test]
    fn spellings_stay_together_and_the_latest_name_comes_first() {
        let hosts = "127.0.0.1 localhost Box # api\r\n10.0.0.5\tDB.internal db\nnonsense\n";
        let (mut names, now) = (Names::from_hosts_file(hosts, "box"), Instant::now());
        assert!(names.of([127, 0, 0, 1].into()).is_empty());
        names.add(DB, "cache.", Source::Answer(now));
        assert_eq!(names.of(DB), [vec!["cache"], vec!["db.internal", "db"]]);
        assert_eq!([now, now + FRESH].map(|then| names.likely_for(DB, then).len()), [1, 2]);
        (0..30_000).for_each(|n| names.add(std::net::Ipv4Addr::from_bits(n).into(), "many", Source::Greeting));
        assert!(names.known.len() <= MAX_ADDRESSES && names.of(DB).len() == 2);
    }

    #[test]
    fn a_patterns_name_gives_way_to_what_the_program_looks_up() {
        let (mut names, answer) = (Names::default(), Source::Answer(Instant::now()));
        names.add(DB, "db", Source::Pattern);
        assert_eq!(names.of(DB), [["db"]]);
        names.add(DB, "cache", answer);
        assert_eq!(names.of(DB), [["cache"]]);
        names.add(DB, "db.internal", answer);
        assert_eq!(names.of(DB), [vec!["db", "db.internal"], vec!["cache"]]);
        for source in [Source::Pattern, answer, Source::Pattern] {
            (0..40).for_each(|n| names.add(DB, &format!("name{n}"), source));
            assert!(names.of(DB).len() <= MAX_NAMES_PER_ADDRESS);
        }
    }
}
