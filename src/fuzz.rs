//! What the targets in `fuzz/` call: the parsers that are tarpit's own. Each may refuse its input, and none may panic.

use crate::experiment::Plan;
use crate::protocol::greeting::{Greeting, request_line};
use crate::rule::RuleSet;
use crate::spec::yaml::{Node, parse};
use crate::spec::{Guard, MatchContext, Protocol, Rule, Statuses, Traffic, read_url};
use crate::units::{Size, Time};
use crate::{metrics, net, spool, units};

/// Lists of `rules` and `guards`, as a file or as the API's JSON. Those that are taken are also armed and drawn.
pub fn rules(bytes: &[u8]) {
    let from_json = serde_json::from_slice(bytes).map(|json| Node::from_json(&json));
    let Ok(document) = from_json.or_else(|_| parse("f", bytes)).inspect_err(|error| drop(error.to_string())) else {
        return;
    };
    let list = |key| document.get(key).and_then(|node| node.list().ok()).unwrap_or_default();
    for protocol in Protocol::KNOWN.into_iter().chain([Protocol::Udp, Protocol::Any]) {
        let context = MatchContext::new(protocol);
        let _ = Guard::read_all(list("guards"), context, true)
            .map(|guards| guards.iter().map(|guard| format!("{guard:#}")).count());
        let rules = Rule::read_all(list("rules"), context).inspect_err(|error| drop(error.to_string()));
        let Some((rules, metrics)) = rules
            .ok()
            .filter(|rules| !rules.is_empty())
            .and_then(|rules| Some((rules, metrics::Metrics::new(1).ok()?)))
        else {
            continue;
        };
        rules.iter().for_each(|rule| _ = rule.planned_time());
        let (set, head) =
            (RuleSet::new(RuleSet::arm(rules, &[], "p", 1, &metrics)), http::Request::new(()).into_parts().0);
        let (traffic, now) = (Traffic::request([127, 0, 0, 1].into(), &head), net::Instant::now());
        set.for_exchange(&traffic, now).decide(200, None);
        set.for_connection(&traffic, now, &mut Vec::new());
        let _ = (set.outage(now), set.next_change_for_connections(&traffic, now));
    }
}

/// An experiment file, unless reading it could look a name up or open a file.
pub fn experiment(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).to_lowercase();
    if !["listen", "file", "tls", "port.", "\\", "\0"].iter().any(|word| text.contains(word)) {
        let _ = Plan::read("f", bytes).map(|plan| plan.to_string()).map_err(|error| error.to_string());
    }
}

/// What callers and servers send: databases' conversations, SQL, and the first bytes of an intercepted connection.
pub fn wire(bytes: &[u8]) {
    crate::protocol::fuzz_databases(bytes);
    for sql in [false, true].map(|is_mysql| crate::spec::Sql::new(bytes, is_mysql)) {
        let _ = (sql.forms().count(), sql.masked());
    }
    let _ = (
        Greeting::of_caller(bytes),
        Greeting::of_upstream(bytes),
        request_line(bytes).flatten().map(|line| line.endpoint()),
    );
}

/// Single values. What can be shown has to read back the same.
pub fn values(bytes: &[u8]) {
    let text = &String::from_utf8_lossy(bytes);
    if let Ok(time) = units::duration(text) {
        assert!(units::duration(&Time(time).to_string()).is_ok_and(|again| again.abs_diff(time).as_nanos() < 16));
    }
    units::size(text).into_iter().for_each(|size| assert_eq!(units::size(&Size(size).to_string()), Ok(size)));
    text.parse::<spool::Id>()
        .into_iter()
        .filter(|id| id.number >= 0)
        .for_each(|id| assert_eq!(id.to_string().parse(), Ok(id)));
    if let Ok((_, endpoint)) = read_url(text) {
        assert_eq!(net::Endpoint::parse(&endpoint.to_string(), None), Ok(endpoint));
    }
    let _ = (units::byte_rate(text), units::frequency(text), units::share(text), Statuses::range(text));
}

#[test]
fn damaged_examples_are_taken_or_refused() {
    use rand::prelude::*;
    let samples = ["fuzz/seeds/rules.yaml", "examples/experiments/2-timer-sweep.yaml", "fuzz/seeds/value.txt"]
        .map(|file| std::fs::read(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap());
    let document = parse("f", &samples[0]).unwrap();
    let context = MatchContext::new(Protocol::Http);
    assert!(Rule::read_all(document.get("rules").unwrap().list().unwrap(), context).is_ok());
    let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1);
    for (target, sample) in [rules, experiment, values].into_iter().zip(samples) {
        for _ in 0..100 {
            let mut bytes = sample.clone();
            let [from, to] = [(); 2].map(|()| rng.random_range(0..bytes.len()));
            bytes[to] = bytes[from];
            target(&bytes);
        }
    }
}
