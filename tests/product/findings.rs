//! Findings, on topologies whose true values are known.

use serde_json::Value;

use crate::experiments::{finish, start};
use crate::support::*;

struct Found(Vec<Value>);

fn findings(text: &str) -> Found {
    let ran = finish(start(text, &[]));
    let found = ran.json["findings"].as_array().unwrap().clone();
    assert!(ran.status == 0 && found.iter().all(|one| ran.out.contains(one["text"].as_str().unwrap())), "{}", ran.out);
    Found(found)
}

impl Found {
    fn get(&self, kind: &str, subject: &str) -> Option<&Value> {
        self.0.iter().find(|one| one["kind"] == kind && one["subject"] == subject)
    }

    #[track_caller]
    fn assert(&self, kind: &str, subject: &str, figure: &str, range: std::ops::RangeInclusive<f64>) {
        let value = self.get(kind, subject).and_then(|one| one["evidence"][figure].as_f64());
        assert!(value.is_some_and(|value| range.contains(&value)), "{kind} {subject} {figure}: {:#?}", self.0);
    }
}

#[test]
fn a_cascade_is_told_in_order_with_its_pools_and_timers() {
    let found = findings(
        "
services:
  shop: { workers: 40, routes: { /buy: [{ call: orders/place }], /look: [] } }
  orders: { workers: 10, routes: { /place: [{ call: bank/pay }] } }
  bank: { routes: { /pay: [{ work: 20ms }] } }
load:
  buy: { to: shop/buy, rate: 30/s, timeout: 1s }
  look: { to: shop/look, rate: 20/s, timeout: 1s }
phases: [{ name: steady, for: 2s }, { name: outage, for: 4s, rules: { bank: [{ hang: request }] } }, { name: after, for: 3s }]
",
    );
    found.assert("saturation", "orders", "orders_ms", 200.0..=900.0);
    found.assert("saturation", "orders", "shop_ms", 1_100.0..=2_000.0);
    found.assert("healthy_route_hurt", "look", "success_during", 0.2..=0.7);
    assert!(found.get("healthy_route_hurt", "buy").is_none());
    found.assert("pool_size", "bank", "size", 10.0..=10.0);
    found.assert("pool_size", "orders", "size", 40.0..=40.0);
    assert!(found.get("pool_size", "shop").is_none());
    found.assert("timeout", "shop", "timeout_ms", 900.0..=1_200.0);
    found.assert("no_timeout", "bank", "waited_ms", 3_500.0..=4_500.0);
    found.assert("inner_timer", "shop", "inner_ms", 3_500.0..=4_500.0);
    found.assert("wasted_work", "shop", "calls", 100.0..=220.0);
    found.assert("recovery", "look", "recovered_in_ms", 0.0..=2_000.0);
    found.assert("recommended_timer", "bank", "timer_ms", 50.0..=1_000.0);
    found.assert("recommended_timer", "bank", "threads", 10.0..=10.0);
}

#[test]
fn retries_multiply_from_hop_to_hop() {
    let found = findings(
        "
services:
  front: { routes: { /x: [{ call: back/x }] }, guards: [{ retry: { attempts: 2, backoff: 1ms } }] }
  back: { routes: { /x: [] }, guards: [{ retry: { attempts: 3, backoff: 1ms } }] }
load: { l: { to: front/x, rate: 20/s } }
phases: [{ name: steady, for: 1500ms }, { name: outage, for: 2s, rules: { back: [{ respond: 503 }] } }]
",
    );
    found.assert("retry_amplification", "front", "factor", 1.8..=2.0);
    found.assert("retry_amplification", "back", "factor", 2.7..=3.0);
    found.assert("more_calls", "back", "factor", 1.6..=2.4);
    assert!(found.get("more_calls", "front").is_none());
}

#[test]
fn a_route_behind_an_outage_is_not_called_healthy() {
    let found = findings(
        "
services: { shop: { routes: { /buy: [{ call: bank/pay }] } }, bank: { routes: { /pay: [] } } }
load: { buy: { to: shop/buy, rate: 20/s, timeout: 300ms } }
phases: [{ name: steady, for: 1s }, { name: down, for: 1s, rules: { bank: [{ outage: refuse }] } }, { name: after, for: 1s }]
",
    );
    assert!(
        found.get("recovery", "buy").is_some() && found.get("healthy_route_hurt", "buy").is_none(),
        "{:#?}",
        found.0
    );
}

#[test]
fn a_healthy_run_has_none_however_slow_or_full() {
    let found = findings(
        "
services:
  shop: { workers: 2, routes: { /x: [{ call: stock/x }] } }
  stock: { routes: { /x: [{ work: 10ms }], /slow: [{ work: 1200ms }] } }
load: { crowd: { to: shop/x, users: 10 }, patient: { to: stock/slow, users: 4 } }
phases: [{ name: steady, for: 3s }]
",
    );
    assert!(found.0.is_empty(), "{:#?}", found.0);
}

#[test]
fn status_is_about_the_latest_rule() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut callers: Vec<_> = (0..4).map(|_| tarpit.connect()).collect();
    (0..60).for_each(|n| drop(callers[n % 4].get("/")));
    assert!(!tarpit.steer(&["status"]).1.contains("Findings"));

    tarpit.steer(&["inject", "p", "hang: request"]);
    callers.iter_mut().for_each(|caller| _ = caller.ask("/"));
    eventually("advice", || {
        ["- Give calls to `p` a timer of", "and never gave up"].map(|text| tarpit.steer(&["status"]).1.contains(text))
            == [true; 2]
    });
    let status = tarpit.steer(&["status"]).1;
    assert!(status.contains("levelled off at 4,"), "{status}");

    tarpit.steer(&["clear"]);
    callers.iter_mut().for_each(|caller| drop(caller.message()));
    tarpit.steer(&["inject", "p", "delay: 1ms"]);
    assert_eq!(tarpit.call("GET", "/api/proxies", "").1["findings"], serde_json::json!([]));
}

#[test]
fn the_summary_of_a_command_has_its_timeout() {
    let (origin, folder) = (Origin::http(), tempfile::tempdir().unwrap());
    let mut command = tarpit_command();
    command.args(["run", "--listen", "0", "--upstream", &origin.address.to_string(), "--rule", "hang: request"]);
    let mut tarpit = Tarpit::start(command.args(["--", "sh", "-c", "until [ -e done ]; do sleep 0.05; done"]), folder);
    for _ in 0..4 {
        let mut caller = Peer::connect(tarpit.address_at("/proxies/default"));
        caller.ask("/");
        std::thread::sleep(ms(1_000));
    }
    std::fs::write(tarpit.path("done"), "").unwrap();
    assert_eq!(tarpit.wait(), 0);
    let out = std::fs::read_to_string(tarpit.path("out")).unwrap();
    assert!(out.contains("Findings\n- The caller of `default` gives up after "), "{out}");
}
