//! Finds the matchers that could match some traffic, in time that hardly grows with those that could not.
//!
//! Each matcher is filed under one of its conditions: the one that it shares with the fewest others.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use aho_corasick::AhoCorasick;
use http::HeaderName;
use regex::bytes::RegexSet;

use crate::spec::{Clue, Field, Matcher, Traffic, authority, host_forms, octets};

/// Fewer than this many are quicker to try one by one than to look up.
const WORTH_FILING: usize = 4;
/// A larger set would outgrow the cache that makes it fast.
const REGEXES_PER_SET: usize = 200;
/// The time to build an Aho-Corasick finder grows with the square of its pieces.
const PIECES_PER_FINDER: usize = 1_000;

#[derive(Default)]
pub struct Index {
    /// Candidates for all traffic.
    unfiled: Vec<usize>,
    fixed: Vec<(Field, Shelf)>,
    headers: HashMap<HeaderName, Shelf>,
    queries: HashMap<String, Shelf>,
}

/// The matchers that are filed under one field.
struct Shelf {
    /// A trie over beginnings.
    nodes: Vec<Node>,
    /// Substring finders, with the matchers for each substring.
    pieces: Vec<(AhoCorasick, Vec<Vec<usize>>)>,
    /// Regex sets, with the matcher for each regex.
    regexes: Vec<(RegexSet, Vec<usize>)>,
}

#[derive(Default)]
struct Node {
    matchers: Vec<usize>,
    children: Vec<(u8, usize)>,
}

impl Index {
    /// Takes each matcher with the number that `candidates` returns for it.
    pub fn new<'a>(matchers: impl Iterator<Item = (usize, &'a Matcher)>) -> Index {
        let choices: Vec<_> = matchers.map(|(number, matcher)| (number, matcher.clues())).collect();
        let mut uses = HashMap::<_, usize>::new();
        choices.iter().flat_map(|(_, choices)| choices).for_each(|choice| *uses.entry(choice).or_default() += 1);
        let (mut index, mut filed) = (Index::default(), HashMap::<&Field, Vec<(usize, &[Clue])>>::new());
        for (number, choices) in &choices {
            // Most traffic has one of a few methods, so that is the last resort. Cheaper clues come first.
            match choices.iter().min_by_key(|choice| (choice.0 == Field::Method, uses[choice].max(WORTH_FILING))) {
                Some((field, clues)) => filed.entry(field).or_default().push((*number, clues)),
                None => index.unfiled.push(*number),
            }
        }
        let count =
            |wanted: fn(&Field) -> bool| filed.iter().filter(|(field, _)| wanted(field)).map(|(_, on)| on.len()).sum();
        let [on_headers, on_queries]: [usize; 2] =
            [count(|field| matches!(field, Field::Header(_))), count(|field| matches!(field, Field::Query(_)))];
        for (field, matchers) in filed {
            let shelf = || Shelf::new(&matchers);
            match field {
                Field::Header(name) if on_headers >= WORTH_FILING => drop(index.headers.insert(name.clone(), shelf())),
                Field::Query(name) if on_queries >= WORTH_FILING => drop(index.queries.insert(name.clone(), shelf())),
                _ if matchers.len() >= WORTH_FILING => index.fixed.push((field.clone(), shelf())),
                _ => index.unfiled.extend(matchers.iter().map(|(number, _)| number)),
            }
        }
        index.unfiled.sort_unstable();
        index
    }

    /// The numbers of the matchers that could match, in ascending order.
    pub fn candidates(&self, traffic: &Traffic) -> Cow<'_, [usize]> {
        let mut found = Cow::from(&self.unfiled);
        for (field, shelf) in &self.fixed {
            let mut look_up = |text: &[u8]| shelf.add_candidates(text, &mut found);
            match (field, traffic.request) {
                (Field::Client, _) => look_up(&octets(traffic.client)),
                (Field::Path, _) => [traffic.path].into_iter().chain(traffic.decoded_path.as_deref()).for_each(look_up),
                (Field::Route, _) => look_up(traffic.route.as_bytes()),
                (Field::Method, Some(request)) => look_up(request.method.as_str().as_bytes()),
                (Field::Host, Some(request)) => host_forms(&authority(request).to_ascii_lowercase()).for_each(look_up),
                _ => match (field, traffic.command) {
                    (Field::Sql, Some(command)) => command.sql.iter().flat_map(|sql| sql.forms()).for_each(look_up),
                    (Field::Name, Some(command)) => look_up(command.name),
                    (Field::Key, Some(command)) => command.keys.iter().copied().for_each(look_up),
                    (Field::Host, Some(command)) => look_up(command.host),
                    _ => {}
                },
            }
        }
        if let Some(request) = traffic.request.filter(|_| !self.headers.is_empty()) {
            let shelves = request.headers.iter().filter_map(|(name, value)| Some((self.headers.get(name)?, value)));
            shelves.for_each(|(shelf, value)| shelf.add_candidates(value.as_bytes(), &mut found));
        }
        if let Some(query) =
            traffic.request.filter(|_| !self.queries.is_empty()).and_then(|request| request.uri.query())
        {
            let shelves = form_urlencoded::parse(query.as_bytes())
                .filter_map(|(name, value)| Some((self.queries.get(&*name)?, value)));
            shelves.for_each(|(shelf, value)| shelf.add_candidates(value.as_bytes(), &mut found));
        }
        if let Cow::Owned(found) = &mut found {
            found.sort_unstable();
            found.dedup();
        }
        found
    }
}

impl Shelf {
    /// Matchers whose clues are too large to compile together are candidates for every text.
    fn new(matchers: &[(usize, &[Clue])]) -> Shelf {
        let mut shelf = Shelf { nodes: vec![Node::default()], pieces: Vec::new(), regexes: Vec::new() };
        let (mut pieces, mut regexes) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (number, clue) in matchers.iter().flat_map(|(number, clues)| clues.iter().map(|clue| (*number, clue))) {
            match clue {
                Clue::Beginning(beginning) => shelf.insert(beginning, number),
                Clue::Piece(piece) => pieces.entry(piece).or_default().push(number),
                Clue::Regex(regex) => regexes.push((regex, number)),
            }
        }
        for some in Vec::from_iter(pieces).chunks(PIECES_PER_FINDER) {
            let (pieces, owners): (Vec<&Vec<u8>>, Vec<_>) = some.iter().cloned().unzip();
            match AhoCorasick::new(pieces) {
                Ok(finder) => shelf.pieces.push((finder, owners)),
                Err(_) => shelf.nodes[0].matchers.extend(owners.concat()),
            }
        }
        for some in regexes.chunks(REGEXES_PER_SET) {
            let (regexes, owners): (Vec<&String>, Vec<_>) = some.iter().copied().unzip();
            match RegexSet::new(regexes) {
                Ok(set) => shelf.regexes.push((set, owners)),
                Err(_) => shelf.nodes[0].matchers.extend(owners),
            }
        }
        shelf
    }

    fn insert(&mut self, beginning: &[u8], matcher: usize) {
        let mut at = 0;
        for &byte in beginning {
            at = self.child(at, byte).unwrap_or_else(|| {
                let new = self.nodes.len();
                self.nodes.push(Node::default());
                self.nodes[at].children.push((byte, new));
                new
            });
        }
        self.nodes[at].matchers.push(matcher);
    }

    fn add_candidates(&self, text: &[u8], found: &mut Cow<[usize]>) {
        let walk = text.iter().scan(0, |at, &byte| self.child(*at, byte).inspect(|next| *at = *next));
        [0].into_iter()
            .chain(walk)
            .flat_map(|at| &self.nodes[at].matchers)
            .for_each(|matcher| found.to_mut().push(*matcher));
        for (finder, owners) in &self.pieces {
            let mut seen = BTreeSet::new();
            for piece in
                finder.find_overlapping_iter(text).map(|found| found.pattern()).filter(|piece| seen.insert(*piece))
            {
                found.to_mut().extend(&owners[piece]);
            }
        }
        for (set, owners) in self.regexes.iter().filter(|(set, _)| set.is_match(text)) {
            found.to_mut().extend(set.matches(text).iter().map(|at| owners[at]));
        }
    }

    fn child(&self, at: usize, byte: u8) -> Option<usize> {
        self.nodes[at].children.iter().find(|(edge, _)| *edge == byte).map(|(_, child)| *child)
    }
}

#[test]
fn every_matcher_that_matches_is_a_candidate() {
    use rand::prelude::*;

    use crate::spec::yaml::parse_inline;
    use crate::spec::{MatchContext, Protocol};

    let conditions = [
        &[
            "path: /a",
            "path: /a/**",
            "path: '/*/b'",
            "path: '**/b'",
            "path: [/b, { regex: 'a$' }]",
            "path: '/a b'",
            "path: ['/*a/**', '/**/b']",
        ][..],
        &["host: x.test", "host: '*.TEST'", "host: 'x.test:81'", "host: { regex: '^X' }"],
        &["headers: { k: a }", "headers: { k: '*' }", "headers: { j: 'a*b' }", "headers: { host: x.test }"],
        &["query: { q: a b }", "query: { r: '*' }"],
        &["method: GET", "method: [PUT, POST]"],
        &["client: 10.1.0.0/17", "client: 0.0.0.0/0", "client: '::1'"],
        &["route: r", "grpc: a"],
        &["not: { path: /a }"],
    ];
    let context = MatchContext::new(Protocol::Http);
    let (mut rng, mut matches) = (rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1), 0);
    for size in [3, 10, 30, 100, 100, 100] {
        let mut matcher = || {
            let keys: Vec<_> = conditions
                .iter()
                .filter_map(|kind| kind.choose(&mut rng).copied().filter(|_| rng.random_bool(0.2)))
                .collect();
            Matcher::read(&parse_inline("", &keys.join(", ")).unwrap(), context).unwrap()
        };
        let matchers: Vec<_> = (0..size).map(|_| matcher()).collect();
        let index = Index::new(matchers.iter().enumerate());
        for _ in 0..300 {
            let mut pick = |options: &[&'static str]| *options.choose(&mut rng).unwrap();
            let uri = [
                pick(&["", "http://x.test"]),
                pick(&["/a", "/a/b", "/b", "/%61", "/a%20b"]),
                pick(&["", "?q=a+b", "?r="]),
            ];
            let request = http::Request::builder().method(pick(&["GET", "PUT"])).uri(uri.concat());
            let request = request
                .header("host", pick(&["x.test", "X.Test:81", "y"]))
                .header(pick(&["k", "j"]), pick(&["a", "ab", ""]));
            let head =
                request.header("content-type", pick(&["a", "application/grpc"])).body(()).unwrap().into_parts().0;
            let client = pick(&["10.1.127.1", "10.1.128.1", "::1"]).parse().unwrap();
            let traffic = Traffic::request(client, &head).on_route(pick(&["r", "other"]));
            let matching = |numbers: &[usize]| {
                numbers.iter().copied().filter(|at| matchers[*at].matches(&traffic)).collect::<Vec<_>>()
            };
            let expected = matching(&(0..size).collect::<Vec<_>>());
            assert_eq!(matching(&index.candidates(&traffic)), expected, "{head:?}");
            matches += expected.len();
        }
    }
    assert!(matches > 10_000);
}
