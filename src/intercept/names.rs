//! The names of addresses, since `connect` carries none. Pure.

use std::collections::HashMap;
use std::net::IpAddr;

const MAX_ADDRESSES: usize = 10_000;
const MAX_NAMES_PER_ADDRESS: usize = 16;

/// One name in its spellings with and without a search domain, such as `db` and `db.internal`. The first is shown.
pub type Spellings = Vec<String>;

#[derive(Default)]
pub struct Names {
    /// The names of each address, the latest first, and when it was last looked up.
    known: HashMap<IpAddr, (Vec<Spellings>, u64)>,
    clock: u64,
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
            words
                .filter(|name| !(address.is_loopback() && is_generic(name)))
                .for_each(|name| names.add_lasting(address, name));
        }
        names
    }

    pub fn of(&self, address: IpAddr) -> &[Spellings] {
        self.known.get(&address).map_or(&[], |(names, _)| names)
    }

    pub fn address_of(&self, name: &str) -> Option<IpAddr> {
        let has_it = |names: &[Spellings]| names.iter().flatten().any(|known| known == name);
        self.known.iter().filter(|(_, (names, _))| has_it(names)).map(|(address, _)| *address).min()
    }

    /// A program has just asked for this name.
    pub fn add(&mut self, address: IpAddr, name: &str) {
        self.clock += 1;
        self.insert(address, name, self.clock);
        if self.known.len() > MAX_ADDRESSES {
            let oldest = self.clock.saturating_sub(MAX_ADDRESSES as u64 / 2);
            self.known.retain(|_, (_, seen)| *seen > oldest);
        }
    }

    /// For a name from the hosts file or a pattern, which is never forgotten.
    pub fn add_lasting(&mut self, address: IpAddr, name: &str) {
        if self.known.len() < MAX_ADDRESSES / 4 || self.known.contains_key(&address) {
            self.insert(address, name, u64::MAX);
        } else {
            self.add(address, name);
        }
    }

    fn insert(&mut self, address: IpAddr, name: &str, now: u64) {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return;
        }
        let extends = |long: &str, short: &str| long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'));
        let is_same = |known: &String| *known == name || extends(known, &name) || extends(&name, known);
        let (names, seen) = self.known.entry(address.to_canonical()).or_default();
        let at = names.iter().position(|spellings| spellings.iter().any(is_same)).unwrap_or_else(|| {
            names.truncate(MAX_NAMES_PER_ADDRESS - 1);
            names.push(Spellings::new());
            names.len() - 1
        });
        if !names[at].contains(&name) && names[at].len() < MAX_NAMES_PER_ADDRESS {
            names[at].push(name);
        }
        if now != u64::MAX {
            names[..=at].rotate_right(1);
        }
        *seen = now.max(*seen);
    }
}

#[test]
fn spellings_stay_together_and_the_latest_name_comes_first() {
    let hosts = "127.0.0.1 localhost Box # api\r\n10.0.0.5\tDB.internal db\nnonsense\n";
    let (mut names, db) = (Names::from_hosts_file(hosts, "box"), IpAddr::from([10, 0, 0, 5]));
    assert!(names.of([127, 0, 0, 1].into()).is_empty());
    names.add(db, "cache.");
    assert_eq!(names.of(db), [vec!["cache"], vec!["db.internal", "db"]]);
    (0..30_000).for_each(|n| names.add(std::net::Ipv4Addr::from_bits(n).into(), "many"));
    assert!(names.known.len() <= MAX_ADDRESSES && names.of(db).len() == 2);
}
