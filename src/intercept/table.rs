//! Which proxy takes a connection. Deciding is pure.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::names::Spellings;
use crate::net::Endpoint;
use crate::relay::Destination;
use crate::spec::{AddressPattern, Intercept, LOCALHOST, Target, is_localhost};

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

#[derive(Default)]
pub struct Table {
    /// In the order in which they are tried.
    pub named: Vec<Arc<Claim>>,
    /// What `--intercept` takes of the rest, and the proxies that it has made.
    pub template: Option<Arc<Selection>>,
    pub made: HashMap<String, Arc<Claim>>,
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
                Choice::Own(name_of(target))
            }
            None => Choice::Nobody,
        }
    }

    /// The choice at a `connect`, with the name that it goes by. `None` if only the SNI or `Host` can tell.
    pub fn choose_by_address<'a>(&self, address: SocketAddr, names: &'a [Spellings]) -> Option<(Choice, Target<'a>)> {
        let first = target(address, names.first());
        let choice = self.choose(first);
        let may_have_other_name = names.is_empty() || address.ip().is_loopback();
        let waits_for_name = |pattern: &AddressPattern| {
            pattern.goes_by_name() && pattern.takes_port(address.port()) && !pattern.matches(first)
        };
        let is_open = match &choice {
            _ if names.iter().skip(1).any(|other| self.choose(target(address, Some(other))) != choice) => true,
            Choice::Own(name) if names.is_empty() && !is_localhost(address.ip()) => !self.made.contains_key(name),
            Choice::Own(_) => false,
            Choice::Named(_) => false,
            Choice::Nobody => may_have_other_name && self.patterns().any(waits_for_name),
        };
        (!is_open).then_some((choice, first))
    }

    /// The name to go by, once the first bytes have shown `said`, or no name.
    pub fn choose_name(&self, address: SocketAddr, names: &[Spellings], said: Option<&str>) -> Spellings {
        if let Some(said) = said {
            let alone = vec![said.to_owned()];
            let is_wanted =
                |pattern: &AddressPattern| pattern.goes_by_name() && pattern.matches(target(address, Some(&alone)));
            let is_unnamed = names.is_empty() && !self.made.contains_key(&name_of(target(address, None)));
            match names.iter().find(|spellings| spellings.iter().any(|name| name == said)) {
                Some(known) => return known.clone(),
                None if is_unnamed || said == LOCALHOST || self.patterns().any(is_wanted) => return alone,
                // A reverse proxy passes on its own caller's `Host`, which says nothing about this address.
                None => {}
            }
        }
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
        named.into_iter().chain([name_of(target)]).collect()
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
        Table { template: Some(Selection::new(Intercept { patterns, tls: None }, None)), ..Table::default() }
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
        assert_eq!(at_connect(":81", "10.0.0.1:80", &[]), Some(Choice::Nobody));
        assert_eq!(at_connect("*.pay:80", "10.0.0.1:80", &["shop"]), Some(Choice::Nobody));
        assert_eq!(at_connect("*.pay:80", "10.0.0.1:80", &[]), None);
        assert_eq!(at_connect("*.pay:80", "127.0.0.1:81", &[]), Some(Choice::Nobody));
    }

    #[test]
    fn a_host_header_names_an_address_only_where_it_can_be_believed() {
        let (address, names) = ("10.0.0.1:80".parse().unwrap(), [vec!["a".to_owned()], vec!["b".to_owned()]]);
        assert_eq!(table("all").choose_name(address, &names, Some("b")), ["b"]);
        assert_eq!(table("all").choose_name(address, &names, Some("outer")), ["a"]);
        assert_eq!(table("all").choose_name(address, &[], Some("outer")), ["outer"]);
        assert_eq!(table("b").choose_name(address, &names, None), ["b"]);
    }
}
