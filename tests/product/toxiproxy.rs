//! Toxiproxy's API, down to the words that its clients compare, and each toxic's effect.

use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};

use crate::support::*;

const TOXICS: &str = "/proxies/db/toxics";

fn with_proxy(origin: &Origin) -> (Tarpit, SocketAddr) {
    let tarpit = Tarpit::empty();
    let (status, proxy) = tarpit.call(
        "POST",
        "/proxies",
        &json!({ "name": "db", "listen": "localhost:0", "upstream": origin.address }).to_string(),
    );
    let address: SocketAddr = proxy["listen"].as_str().unwrap().parse().unwrap();
    let expected = json!({ "name": "db", "listen": address, "upstream": origin.address, "enabled": true, "Logger": {}, "toxics": [] });
    assert_eq!((status, proxy), (201, expected));
    (tarpit, address)
}

fn add(tarpit: &Tarpit, kind: &str, attributes: Value) {
    assert_eq!(tarpit.call("POST", "/reset", "").0, 204);
    assert_eq!(
        tarpit.call("POST", TOXICS, &json!({ "name": "t", "type": kind, "attributes": attributes }).to_string()).0,
        200
    );
}

#[test]
fn toxics_have_toxiproxys_defaults_order_and_merging() {
    let (tarpit, _) = with_proxy(&Origin::echo());
    let latency = json!({ "attributes": { "latency": 100, "jitter": 0 }, "name": "latency_downstream", "type": "latency", "stream": "downstream", "toxicity": 1 });
    assert_eq!(
        tarpit.call(
            "POST",
            TOXICS,
            r#"{"TYPE": "latency", "name": "", "x": 1, "toxicity": null, "attributes": {"Latency": 100}} rest"#
        ),
        (200, latency)
    );
    tarpit.call("POST", TOXICS, r#"{"type": "noop", "stream": "UPSTREAM", "attributes": null}"#);
    let updated = tarpit
        .call("PATCH", &format!("{TOXICS}/latency_downstream"), r#"{"toxicity": 0.3, "attributes": {"jitter": 5}}"#)
        .1;
    assert_eq!(json!([updated["attributes"], updated["toxicity"]]), json!([{ "latency": 100, "jitter": 5 }, 0.3]));
    let all = tarpit.call("GET", "/proxies", "").1["db"]["toxics"].take();
    assert!(all[0]["name"] == "noop_UPSTREAM" && all[1] == updated);
    assert!(tarpit.steer(&["status"]).1.contains("delay 95ms to 105ms at response, chance 30%"));
    tarpit.steer(&["clear"]);
    assert_eq!(tarpit.call("GET", TOXICS, "").1, json!([]));
}

#[test]
fn errors_are_in_toxiproxys_words() {
    let (tarpit, address) = with_proxy(&Origin::echo());
    add(&tarpit, "latency", json!({ "latency": 1 }));
    let before = tarpit.call("GET", "/proxies", "");
    let in_use = format!("listen tcp {address}: bind: address already in use");
    for (method, path, body, status, error) in [
        ("POST", "/proxies", "", 400, "bad request body: EOF"),
        ("POST", "/proxies", r#"{"name": "a"}"#, 400, "missing required field: upstream"),
        ("POST", "/proxies", r#"{"name": "db", "upstream": "a:1"}"#, 409, "proxy already exists"),
        ("POST", "/proxies", &json!({ "name": "a", "upstream": "a:1", "listen": address }).to_string(), 500, &in_use),
        (
            "POST",
            "/populate",
            r#"[{"name": "a", "upstream": "a:1"}, {}]"#,
            400,
            "missing required field: name at proxy 2",
        ),
        ("GET", "/proxies/a/toxics", "", 404, "proxy not found"),
        ("DELETE", "/proxies/db/toxics/a", "", 404, "toxic not found"),
        ("POST", TOXICS, r#"{"type": "Latency"}"#, 400, "invalid toxic type"),
        ("POST", TOXICS, r#"{"stream": "up"}"#, 400, "stream was invalid, can be either upstream or downstream"),
        ("POST", TOXICS, r#"{"type": "noop", "name": "t"}"#, 409, "toxic already exists"),
        ("POST", TOXICS, r#"{"type": "slicer"}"#, 400, "average_size must be greater than 0"),
        (
            "POST",
            "/proxies/db/toxics/t",
            r#"{"attributes": {"latency": 7, "jitter": 5.0}}"#,
            400,
            "bad request body: jitter",
        ),
    ] {
        let (found, answer) = tarpit.call(method, path, body);
        assert!(
            found == status && answer["status"] == status && answer["error"].as_str().unwrap().starts_with(error),
            "{answer}"
        );
    }
    assert_eq!(tarpit.call("GET", "/proxies", ""), before);
    assert_eq!(
        [tarpit.call("GET", "/proxies/", ""), tarpit.call("PUT", "/reset", "")],
        [(404, json!("404 page not found\n")), (405, json!(""))]
    );
    assert_eq!(tarpit.call("GET", "/version", "").1, json!({ "version": "2.12.0" }));
    assert_eq!(tarpit.admin().send("GET /version HTTP/1.1\r\nUser-Agent: Mozilla/5.0\r\n\r\n").message().word(), "403");
}

#[test]
fn disabling_closes_everything_and_keeps_the_port_and_the_toxics() {
    let origin = Origin::echo();
    let (tarpit, address) = with_proxy(&origin);
    add(&tarpit, "latency", json!({ "latency": 100 }));
    let mut open = Peer::connect(address);
    let same = json!([{ "name": "db", "listen": address, "upstream": origin.address, "enabled": false }]).to_string();
    assert_eq!(tarpit.call("POST", "/populate", &same).1["proxies"][0]["enabled"], true);
    tarpit.call("POST", "/proxies/db", &json!({ "listen": address, "enabled": null }).to_string());
    open.echo("untouched");

    assert_eq!(tarpit.call("POST", "/proxies/db", r#"{"enabled": false}"#).1["enabled"], false);
    assert!(open.rest().0.is_empty() && TcpStream::connect(address).is_err());
    tarpit.call("PATCH", "/proxies/db", r#"{"enabled": true}"#);
    let mut open = Peer::connect(address);
    assert!(timed(|| _ = open.echo("slow")).1 >= ms(100));

    let other = json!([{ "name": "db", "listen": address, "upstream": Origin::echo().address }]).to_string();
    assert_eq!(tarpit.call("POST", "/populate", &other).1["proxies"][0]["toxics"], json!([]));
    assert!(open.rest().0.is_empty());
    let mut open = Peer::connect(address);
    open.echo("replaced");
    assert_eq!(tarpit.call("DELETE", "/proxies/db", "").0, 204);
    assert!(open.rest().0.is_empty());
    assert_eq!(tarpit.call("POST", "/populate", "[]"), (201, json!({ "proxies": [] })));
}

#[test]
fn each_toxic_has_its_effect() {
    let (tarpit, address) = with_proxy(&Origin::echo());
    let connect = || Peer::connect(address);
    for (kind, attributes) in [
        ("latency", json!({ "latency": 250, "jitter": 50 })),
        ("bandwidth", json!({ "rate": 1 })),
        ("slicer", json!({ "average_size": 50, "size_variation": 50, "delay": 70_000 })),
    ] {
        add(&tarpit, kind, attributes);
        assert!(timed(|| _ = connect().echo(&"x".repeat(200))).1 >= ms(200), "{kind}");
    }

    add(&tarpit, "bandwidth", json!({ "rate": 0 }));
    let mut stalled = connect();
    assert!(stalled.send("kept").is_silent());
    add(&tarpit, "limit_data", json!({ "bytes": 3 }));
    stalled.expect("kept");
    assert_eq!(connect().send("abcdef").rest(), (b"abc".to_vec(), Ended::Fin));

    add(&tarpit, "slow_close", json!({ "delay": 200 }));
    let (rest, took) = timed(|| connect().echo("prompt").half_close().rest());
    assert!(rest == (Vec::new(), Ended::Fin) && took >= ms(200));

    add(&tarpit, "reset_peer", json!({ "timeout": 100 }));
    let mut idle = connect();
    assert!(idle.is_silent());
    assert_eq!(idle.send("a").rest(), (Vec::new(), Ended::Reset));

    add(&tarpit, "packet_loss", json!({ "loss_rate": 1 }));
    let mut lossy = connect();
    assert!(lossy.send("lost").is_silent());
    add(&tarpit, "noop", json!({}));
    lossy.echo("kept");

    let (rest, took) = timed(|| {
        add(&tarpit, "timeout", json!({ "timeout": 200 }));
        lossy.rest()
    });
    assert!(rest == (Vec::new(), Ended::Fin) && took >= ms(200));
    add(&tarpit, "timeout", json!({}));
    let mut forever = connect();
    assert!(forever.send("lost").is_silent());
    tarpit.call("DELETE", &format!("{TOXICS}/t"), "");
    assert_eq!(forever.rest(), (Vec::new(), Ended::Fin));

    tarpit.call("POST", TOXICS, r#"{"type": "timeout", "toxicity": 0}"#);
    connect().echo("spared");
}

#[test]
fn a_toxiproxy_config_file_runs() {
    let origin = Origin::echo();
    let file = json!([{ "name": "p", "listen": "127.0.0.1:0", "upstream": origin.address, "x": 1 }, { "name": "off", "upstream": "nowhere", "enabled": false }]);
    let tarpit = Tarpit::with_file(&file.to_string(), &[]);
    tarpit.connect().echo("hello");
    let off = tarpit.call("GET", "/proxies/off", "").1;
    assert_eq!(json!([off["enabled"], off["upstream"]]), json!([false, "nowhere"]));
}

#[test]
fn a_files_toxics_apply_and_are_toxics_like_any_other() {
    let origin = Origin::echo();
    let toxics = json!([{ "type": "latency", "toxicity": 1.0, "attributes": { "latency": 200 } }]);
    let file = json!([{ "name": "p", "upstream": "old:1" }, { "name": "p", "listen": "127.0.0.1:0", "upstream": origin.address, "toxics": toxics }]);
    let tarpit = Tarpit::with_file(&format!("{file}\n// a note"), &[]);
    assert!(timed(|| _ = tarpit.connect().echo("a")).1 >= ms(200));
    assert_eq!(tarpit.call("DELETE", "/proxies/p/toxics/latency_downstream", "").0, 204);
    assert!(!tarpit.reload(r#"[{ "name": "p", "upstream": "localhost" }]"#));
}

#[test]
fn a_cut_by_bandwidth_keeps_the_bytes_and_the_end_of_a_client_that_left() {
    let origin = Origin::manual();
    let (tarpit, address) = with_proxy(&origin);
    for stream in ["upstream", "downstream"] {
        assert_eq!(tarpit.call("POST", TOXICS, &json!({ "type": "bandwidth", "stream": stream }).to_string()).0, 200);
    }
    Peer::connect(address).send("last words");
    let mut server = origin.accept();
    assert!(server.is_silent());
    assert_eq!(tarpit.call("POST", "/reset", "").0, 204);
    assert_eq!(server.rest(), (b"last words".to_vec(), Ended::Fin));
}

#[test]
fn a_proxy_that_has_never_listened_gives_its_address_as_written() {
    let tarpit = Tarpit::empty();
    let body = json!({ "name": "db", "listen": "localhost:0", "upstream": "localhost:1", "enabled": false });
    assert_eq!(tarpit.call("POST", "/proxies", &body.to_string()).1["listen"], "localhost:0");
    let enabled = tarpit.call("POST", "/proxies/db", r#"{"enabled": true}"#).1;
    assert!(enabled["listen"].as_str().unwrap().starts_with("127.0.0.1:"));
}
