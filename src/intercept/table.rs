//! Which proxy takes a connection. Deciding is pure.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::names::Spellings;
use crate::net::Endpoint;
use crate::net::Instant;
use crate::relay::Destination;
use crate::spec::{AddressPattern, Intercept, LOCALHOST, Target, is_localhost};
use crate::spec::{Outage, Traffic};

/// `--intercept` makes so many proxies, and the destinations after those share one.
pub const MAX_DESTINATIONS: usize = 500;
pub const SHARED_PROXY: &str = "other";

/// A proxy's `intercept` settings, with which of its patterns have taken a connection.
pub struct Selection {
    pub settings: Intercept,
    has_matched: Vec<AtomicBool>,
}

/// A proxy that takes intercepted connections.
pub struct Claim {
    pub destination: Arc<Destination>,
    pub selection: Arc<Selection>,
    /// If not, its connects are refused, as those of a proxy that does not listen are.
    pub is_enabled: bool,
}

/// What becomes of a connect.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    Refuse,
    /// It gets no answer, for as long as that lasts.
    Ignore,
    /// It succeeds, since a fault at `accept` or a spool comes before the upstream.
    Accept,
    /// It fares as the real connect does.
    DialFirst,
}

#[derive(Default)]
pub struct Table {
    /// In the order in which they are tried.
    pub named: Vec<Arc<Claim>>,
    /// What `--intercept` takes of the rest, and the proxies that it has made.
    pub template: Option<Arc<Selection>>,
    pub made: HashMap<String, Arc<Claim>>,
    /// The proxies with a `dns://` upstream.
    pub name_servers: Vec<Arc<Destination>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    /// An index into [`Table::named`].
    Named(usize),
    /// The destination's own proxy, which may not exist yet.
    Own(String),
    Nobody,
}

impl Selection {
    /// Keeps what `before` has seen of the patterns that stay.
    pub fn new(settings: Intercept, before: Option<&Selection>) -> Arc<Selection> {
        let had_matched = |pattern| {
            before.is_some_and(|before| {
                before.settings.patterns.included.contains(pattern) && before.unmatched().all(|other| other != pattern)
            })
        };
        let has_matched = settings.patterns.included.iter().map(|pattern| had_matched(pattern).into()).collect();
        Arc::new(Selection { settings, has_matched })
    }

    pub fn unmatched(&self) -> impl Iterator<Item = &AddressPattern> {
        let patterns = self.settings.patterns.included.iter().zip(&self.has_matched);
        patterns.filter(|(_, has_matched)| !has_matched.load(Relaxed)).map(|(pattern, _)| pattern)
    }

    pub fn note_match(&self, target: Target) {
        self.settings.patterns.matching(target).for_each(|at| self.has_matched[at].store(true, Relaxed));
    }

    fn takes(&self, target: Target) -> bool {
        self.settings.patterns.matching(target).next().is_some()
    }
}

impl Admission {
    pub fn of(claim: Option<&Claim>, traffic: &Traffic, now: Instant) -> Admission {
        let Some(Claim { destination, is_enabled, .. }) = claim else { return Admission::DialFirst };
        let snapshot = destination.snapshot.load();
        match destination.outage() {
            _ if !is_enabled => Admission::Refuse,
            Some(Outage::Refuse) => Admission::Refuse,
            Some(Outage::Blackhole) => Admission::Ignore,
            None if !snapshot.spools.is_empty() || snapshot.rules.acts_at_accept(traffic, now) => Admission::Accept,
            None => Admission::DialFirst,
        }
    }
}

impl Table {
    pub fn selections(&self) -> impl Iterator<Item = &Selection> {
        self.named.iter().map(|claim| &*claim.selection).chain(self.template.as_deref())
    }

    pub fn patterns(&self) -> impl Iterator<Item = &AddressPattern> {
        self.selections().flat_map(|selection| selection.settings.patterns.all())
    }

    pub fn choose(&self, target: Target) -> Choice {
        match self.named.iter().position(|claim| claim.selection.takes(target)) {
            Some(at) => Choice::Named(at),
            None if self.template.as_ref().is_some_and(|template| template.takes(target)) => {
                // An address that has a proxy keeps it, even if a name turns up later.
                let by_address =
                    Some(name_of(Target { names: &[], ..target })).filter(|name| self.made.contains_key(name));
                Choice::Own(by_address.unwrap_or_else(|| name_of(target)))
            }
            None => Choice::Nobody,
        }
    }

    /// The choice at a `connect`, with the name that it goes by. `None` if only the SNI or `Host` can tell.
    pub fn choose_by_address<'a>(&self, address: SocketAddr, names: &'a [Spellings]) -> Option<(Choice, Target<'a>)> {
        let first = target(address, names.first());
        let choice = self.choose(first);
        let is_nameless = names.is_empty() && !is_localhost(address.ip());
        // On loopback only a wildcard is waited for, unless nobody else takes the connection.
        let could_match = |pattern: &AddressPattern| {
            let is_possible =
                is_nameless || (address.ip().is_loopback() && (pattern.name().is_none() || choice == Choice::Nobody));
            is_possible && pattern.goes_by_name() && pattern.takes_port(address.port()) && !pattern.matches(first)
        };
        let place = match choice {
            Choice::Named(at) => at,
            Choice::Own(_) => self.named.len(),
            Choice::Nobody => usize::MAX,
        };
        let earlier = self.selections().take(place).flat_map(|selection| &selection.settings.patterns.included);
        let exclusions = self.selections().nth(place).into_iter().flat_map(|chosen| &chosen.settings.patterns.excluded);
        let is_pinned = || self.patterns().any(|pattern| pattern.endpoint().is_some() && pattern.matches(first));
        let is_undecided = names.iter().skip(1).any(|other| self.choose(target(address, Some(other))) != choice)
            || earlier.chain(exclusions).any(could_match)
            || matches!(&choice, Choice::Own(name) if is_nameless && !self.made.contains_key(name) && !is_pinned());
        (!is_undecided).then_some((choice, first))
    }

    /// The name to go by, if the connection's SNI or `Host`, `said`, can be believed. A reverse proxy passes on its own
    /// caller's `Host`, which says nothing about this address.
    pub fn believe(&self, address: SocketAddr, names: &[Spellings], said: &str) -> Option<Spellings> {
        let alone = vec![said.to_owned()];
        let is_wanted =
            |pattern: &AddressPattern| pattern.goes_by_name() && pattern.matches(target(address, Some(&alone)));
        let is_believed = match said {
            LOCALHOST => is_localhost(address.ip()),
            _ => names.is_empty() || self.patterns().any(is_wanted),
        };
        names.iter().find(|spellings| spellings.contains(&alone[0])).cloned().or(is_believed.then_some(alone))
    }

    /// Of several names that are equally likely, the one that the earliest proxy takes.
    pub fn guess(&self, address: SocketAddr, names: &[Spellings]) -> Spellings {
        let rank = |spellings: &&Spellings| match self.choose(target(address, Some(spellings))) {
            Choice::Named(at) => at,
            Choice::Own(_) => usize::MAX - 1,
            Choice::Nobody => usize::MAX,
        };
        names.iter().min_by_key(rank).cloned().unwrap_or_default()
    }

    /// The names of the service that listens at `target`: that of a proxy for its port first, if there is one.
    pub fn service_names(&self, target: Target) -> Vec<String> {
        let is_for_it = |claim: &&Arc<Claim>| {
            let patterns = &claim.selection.settings.patterns;
            patterns.matching(target).any(|at| patterns.included[at].has_port())
        };
        let named = self.named.iter().find(is_for_it).map(|claim| claim.destination.name.clone());
        let bound = target.address.map(|address| SocketAddr::new(address, target.port).to_string());
        named.into_iter().chain([name_of(target), format!(":{}", target.port)]).chain(bound).collect()
    }
}

pub fn target(address: SocketAddr, spellings: Option<&Spellings>) -> Target<'_> {
    Target { address: Some(address.ip()), names: spellings.map_or(&[], Vec::as_slice), port: address.port() }
}

/// The name of a destination's own proxy.
pub fn name_of(target: Target) -> String {
    let host = match (target.address, target.names.first()) {
        (Some(address), _) if is_localhost(address) => LOCALHOST.to_owned(),
        (_, Some(name)) => name.clone(),
        (address, None) => address.map(|address| address.to_string()).unwrap_or_default(),
    };
    Endpoint { host, port: target.port }.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::AddressPatterns;
    use crate::spec::yaml::Node;

    fn table(patterns: &str) -> Table {
        let patterns = AddressPatterns::read(&Node::literal("", patterns)).unwrap();
        Table {
            template: Some(Selection::new(Intercept { patterns, tls: None, has_upstream_tls: false }, None)),
            ..Table::default()
        }
    }

    fn at_connect(patterns: &str, address: &str, names: &[&str]) -> Option<Choice> {
        let names: Vec<_> = names.iter().map(|name| vec![name.to_string()]).collect();
        table(patterns).choose_by_address(address.parse().unwrap(), &names).map(|(choice, _)| choice)
    }

    #[test]
    fn a_connect_is_decided_only_where_no_name_could_change_that() {
        let own = |name: &str| Some(Choice::Own(name.into()));
        assert_eq!(at_connect("all", "[::1]:80", &["a", "b"]), own("localhost:80"));
        assert_eq!(at_connect("all", "10.0.0.1:80", &["a"]), own("a:80"));
        assert_eq!(at_connect("all", "10.0.0.1:80", &["a", "b"]), None);
        assert_eq!(at_connect("all", "10.0.0.1:80", &[]), None);
        assert_eq!(at_connect("10.0.0.1:80", "10.0.0.1:80", &[]), own("10.0.0.1:80"));
        assert_eq!(at_connect("all, !*.pay", "127.0.0.1:80", &[]), None);
        assert_eq!(at_connect("all, !db", "127.0.0.1:80", &[]), own("localhost:80"));
        assert_eq!(at_connect(":81", "10.0.0.1:80", &[]), Some(Choice::Nobody));
        assert_eq!(at_connect("*.pay:80", "10.0.0.1:80", &["shop"]), Some(Choice::Nobody));
        assert_eq!(at_connect("*.pay:80", "10.0.0.1:80", &[]), None);
        assert_eq!(at_connect("*.pay:80", "127.0.0.1:81", &[]), Some(Choice::Nobody));
    }

    #[test]
    fn a_host_header_names_an_address_only_where_it_can_be_believed() {
        let (address, names) = ("10.0.0.1:80".parse().unwrap(), [vec!["a".to_owned()], vec!["b".to_owned()]]);
        assert_eq!(table("all").believe(address, &names, "b").unwrap(), ["b"]);
        assert_eq!(table("all").believe(address, &names, "outer"), None);
        assert_eq!(table("all").believe(address, &[], "outer").unwrap(), ["outer"]);
        assert_eq!(table("all").believe(address, &[], "localhost"), None);
        assert_eq!(table("b").guess(address, &names), ["b"]);
    }
}
