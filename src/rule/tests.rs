use std::time::Duration;

use http::Request;
use tokio::time::advance;

use super::{Plan, RuleSet};
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::spec::Protocol::{Http, Tcp};
use crate::spec::yaml::{ConfigError, parse_inline};
use crate::spec::{MatchContext, Protocol, Rule, Traffic};

fn read(protocol: Protocol, rules: &[&str]) -> Result<Vec<Rule>, ConfigError> {
    let nodes: Result<Vec<_>, _> = rules.iter().map(|rule| parse_inline("--rule", rule)).collect();
    Rule::read_all(&nodes?, MatchContext { routes: Some(&["search".into()]), ..MatchContext::new(protocol) })
}

fn arm(seed: u64, rules: &[&str]) -> RuleSet {
    RuleSet::new(RuleSet::arm(read(Protocol::Http, rules).unwrap(), &[], "p", seed, &Metrics::new(1).unwrap()))
}

fn plan(rules: &RuleSet, request: http::request::Builder) -> Plan {
    let (head, ()) = request.body(()).unwrap().into_parts();
    rules.for_exchange(&Traffic::request([10, 1, 2, 3].into(), &head), Instant::now())
}

fn hits(rules: &RuleSet, count: usize) -> Vec<usize> {
    (1..=count).filter(|_| !plan(rules, Request::get("/")).request.is_clear()).collect()
}

#[test]
fn every_and_first_count_matches() {
    assert_eq!(hits(&arm(1, &["hang: request, every: 3"]), 10), [3, 6, 9]);
    assert_eq!(hits(&arm(1, &["hang: request, first: 2"]), 10), [1, 2]);
    assert_eq!(hits(&arm(1, &["hang: request, every: 2, first: 5"]), 10), [2, 4]);
}

#[test]
fn a_draw_depends_only_on_the_seed_and_the_rule() {
    let rule = "hang: request, chance: 30%";
    let alone = hits(&arm(7, &[rule]), 10_000);
    assert!((2_850..3_150).contains(&alone.len()));
    assert_eq!(alone, hits(&arm(7, &["reset: response, chance: 50%", "Chance: 30 %, HANG: { at: Request }"]), 10_000));
    assert_ne!(alone, hits(&arm(8, &[rule]), 10_000));
    // A seed must mean the same in every release.
    assert_eq!(alone[..6], [3, 9, 10, 11, 17, 18]);
}

#[test]
fn matchers_see_the_request() {
    let request = || {
        Request::post("/caf%C3%A9/7?q=a+b&x").header("Host", "API.example:8080").header("x-a", "1").header("x-a", "2")
    };
    for (matcher, expected) in [
        ("method: [get, post]", true),
        ("method: GET", false),
        ("path: /café/*", true),
        ("path: { regex: '/\\d+$' }", true),
        ("host: api.example", true),
        ("host: '*.example:8080'", true),
        ("host: api.example:80", false),
        ("headers: { X-A: 2 }", true),
        ("headers: { x-b: '*' }", false),
        ("query: { q: a b, x: '' }", true),
        ("client: 10.0.0.0/8", true),
        ("client: 10.1.2.4", false),
        ("grpc: café", false),
        ("method: POST, not: { path: /**, client: 10.1.2.3 }", false),
        ("not: [{ method: GET }, { path: /health }]", true),
    ] {
        let rules = arm(1, &[&format!("hang: request, match: {{ {matcher} }}")]);
        assert_eq!(!plan(&rules, request()).request.is_clear(), expected, "{matcher}");
    }
}

#[test]
fn a_status_is_matched_at_the_response() {
    let rules = arm(1, &["reset: response, match: { status: [2xx, 404], not: { method: GET, status: 204 } }"]);
    let fires = |status| {
        let mut plan = plan(&rules, Request::get("/"));
        plan.decide(status, None);
        !plan.response.is_clear()
    };
    assert_eq!([200, 204, 404, 500].map(fires), [true, false, true, false]);
    assert_eq!(rules.all()[0].matched(), 2);
}

#[tokio::test(start_paused = true)]
async fn time_keys_open_and_close_windows() {
    let in_three = jiff::Timestamp::now() + Duration::from_millis(2_500);
    let before = in_three - Duration::from_secs(40);
    for (keys, expected) in [
        ("start: 2s, for: 3s".to_owned(), "..###....."),
        ("start: 1s, for: 1s, repeat: 4s".to_owned(), ".#...#...#"),
        (format!("until: {in_three}"), "###......."),
        (format!("from: {in_three}, for: 2s"), "...##....."),
        (format!("from: {before}, for: 1s, repeat: 4s"), "...#...#.."),
    ] {
        let (rules, mut seen) = (arm(1, &[&format!("hang: request, {keys}")]), String::new());
        for _ in 0..10 {
            seen.push(if hits(&rules, 1).is_empty() { '.' } else { '#' });
            advance(Duration::from_secs(1)).await;
        }
        assert_eq!(seen, expected, "{keys}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_ramp_raises_the_chance_from_nothing() {
    let rules = arm(1, &["respond: 503, chance: 80%, ramp: 10s"]);
    for expected in [0..1, 360..440, 760..840, 760..840] {
        assert!(expected.contains(&hits(&rules, 1_000).len()));
        advance(Duration::from_secs(5)).await;
    }
}

#[test]
fn unchanged_rules_keep_their_counters() {
    let before = arm(1, &["name: a, delay: 1s", "name: b, delay: 1s", "respond: { status: 500, body: x }"]);
    hits(&before, 2);
    let edited =
        read(Protocol::Http, &["respond: { status: 500, body: y }", "name: b, delay: 2s", "name: a, delay: 1000 ms"]);
    let after = RuleSet::arm(edited.unwrap(), before.all(), "p", 1, &Metrics::new(1).unwrap());
    assert_eq!(after.iter().map(|armed| armed.matched()).collect::<Vec<_>>(), [0, 0, 2]);
}

#[test]
fn a_description_keeps_secrets() {
    let rules = read(
        Protocol::Http,
        &["respond: { status: 401, body: s3cret }, match: { not: { headers: { authorization: s3cret } } }"],
    );
    assert_eq!(rules.unwrap()[0].to_string(), "respond 401 at request if not (header authorization)");
}

#[test]
fn senseless_rules_are_refused_with_the_mend() {
    for (protocol, rule, mend) in [
        (Http, "dealy: 1s", "did you mean `delay`"),
        (Http, "delay:1s", "write `delay: 1s`"),
        (Http, "delay: 1,5s", "with a point"),
        (Http, "chance: 10%", "no fault"),
        (Http, "delay: 1s, hang: request", "a rule each"),
        (Http, "delay: 1s, at: response", "inside the fault"),
        (Http, "delay: 1s, path: /a", "inside `match`"),
        (Http, "delay: { min: 1s }", "`min` and `max`"),
        (Http, "delay: { p50: 2s, p99: 1s }", "swap"),
        (Http, "hang: reqest", "did you mean `request`"),
        (Http, "hang: { at: accept, bytes: 1 }", "nothing is read"),
        (Http, "hang: accept, match: { path: /a }", "not known yet"),
        (Http, "hang: request, match: { status: 500 }", "at: response"),
        (Http, "hang: request, match: { route: serch }", "did you mean `search`"),
        (Http, "hang: request, match: { path: ^/a }", "regex"),
        (Http, "hang: request, match: { path: { regex: ( } }", "unclosed group"),
        (Http, "hang: request, repeat: 1s", "shorter `for`"),
        (Http, "hang: request, every: 0", "1 or more"),
        (Http, "hang: request, per: turn", "for TCP"),
        (Http, "hang: request, from: 2030-01-01 10:00", "with a zone"),
        (Http, "respond: 99", "200 to 599"),
        (Http, "respond: { status: 503, at: accept }", "no request"),
        (Http, "respond: { status: 503, at: response, bytes: 1 }", "`close` or `reset`"),
        (Http, "respond: { status: 503, headers: { a: \"b\\nc\" } }", "control characters"),
        (Http, "throttle: 0B/s", "below 1B/s"),
        (Http, "drip: { size: 0B, gap: 1s }", "from 1B"),
        (Http, "drip: { size: 1B, gap: 0s }", "more than zero"),
        (Http, "starve: { workers: 0 }", "1 or more"),
        (Http, "outage: refuse, chance: 5%", "whole listener"),
        (Tcp, "respond: 503", "raw TCP"),
        (Tcp, "corrupt: framing", "needs an HTTP upstream"),
        (Tcp, "reset: { scope: connection }", "raw TCP"),
        (Tcp, "hang: request, match: { method: GET }", "only on `client`"),
    ] {
        let error = read(protocol, &[rule]).err().unwrap_or_else(|| panic!("accepted: {rule}")).to_string();
        assert!(error.contains(mend), "{error}");
    }
}
