//! The gateway, and what all intercepted connections share: patterns, recognition, faults and guards.

use std::net::SocketAddr;

use serde_json::json;

use crate::support::*;

fn gateway(flags: &[&str]) -> Tarpit {
    Tarpit::start(tarpit_command().args(["run", "--gateway", "0"]).args(flags), tempfile::tempdir().unwrap())
}

fn name(origin: &Origin) -> String {
    format!("localhost:{}", origin.address.port())
}

fn ask_for_tunnel(tarpit: &Tarpit, to: SocketAddr) -> Peer {
    let mut peer = Peer::connect(tarpit.address_at("/gateway"));
    peer.send(format!("CONNECT {to} HTTP/1.1\r\n\r\n"));
    peer
}

fn tunnel(tarpit: &Tarpit, origin: &Origin) -> Peer {
    let mut peer = ask_for_tunnel(tarpit, origin.address);
    assert_eq!(peer.head().unwrap().word(), "200");
    peer
}

fn inject(tarpit: &Tarpit, origin: &Origin, rule: &str) -> String {
    let (status, out, error) = tarpit.steer(&["inject", &name(origin), rule, "--name", "r"]);
    assert_eq!(status, 0, "{error}");
    out
}

#[test]
fn one_connection_can_ask_for_several_hosts_and_each_has_its_own_rules() {
    let (tarpit, healthy, broken) = (gateway(&[]), Origin::http(), Origin::http());
    inject(&tarpit, &broken, "respond: 503");
    let mut peer = Peer::connect(tarpit.address_at("/gateway"));
    let statuses = [&healthy, &healthy, &broken, &healthy]
        .map(|origin| peer.get(&format!("http://{}/a?b", origin.address)).word().to_owned());
    assert_eq!(statuses, ["200", "200", "503", "200"]);
    assert_eq!((healthy.seen().len(), broken.seen().len()), (3, 0));
    tarpit.wait_for(&format!("requests_total proxy={} outcome=forwarded", name(&healthy)), 3);
}

#[test]
fn the_server_gets_the_request_that_it_would_get_directly() {
    let (tarpit, origin) = (gateway(&[]), Origin::manual());
    let mut peer = Peer::connect(tarpit.address_at("/gateway"));
    peer.send(format!(
        "GET http://{}?q HTTP/1.1\r\nHost: a\r\nProxy-Authorization: secret\r\nX-Last: 1\r\n\r\n",
        origin.address
    ));
    origin.accept().expect("GET /?q HTTP/1.1\r\nHost: a\r\nX-Last: 1\r\n\r\n");
}

#[test]
fn socks_carries_a_server_that_speaks_first() {
    let (tarpit, origin) = (gateway(&[]), Origin::manual());
    let mut peer = Peer::connect(tarpit.address_at("/gateway"));
    assert_eq!(peer.send([5, 1, 0]).take(2), [5, 0]);
    peer.send([&b"\x05\x01\x00\x03\x09localhost"[..], &origin.address.port().to_be_bytes()].concat());
    origin.accept().send("220 ready\r\n");
    assert_eq!(peer.take(10)[..2], [5, 0]);
    peer.expect("220 ready\r\n");
    let status = tarpit.call("GET", &format!("/api/proxies/{}", name(&origin)), "").1;
    assert_eq!(
        status["intercept"],
        json!({ "patterns": name(&origin), "protocols": ["tcp"], "callers": { "localhost": 1 } })
    );
}

#[test]
fn a_closed_port_tarpit_itself_and_a_request_without_a_host_are_refused() {
    let tarpit = gateway(&[]);
    let closed = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    closed.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let targets =
        [closed.local_addr().unwrap().as_socket().unwrap(), tarpit.address_at("/admin"), tarpit.address_at("/gateway")];
    assert_eq!(targets.map(|to| ask_for_tunnel(&tarpit, to).message().word().to_owned()), ["502", "403", "403"]);
    assert_eq!(Peer::connect(tarpit.address_at("/gateway")).get("/").word(), "400");
}

#[test]
fn a_rule_applies_to_the_protocols_that_it_suits_and_status_names_the_others() {
    let (tarpit, web, raw) =
        (gateway(&["--rule", "respond: 503", "--rule", "discard: request"]), Origin::http(), Origin::echo());
    assert_eq!(tunnel(&tarpit, &web).get("/").word(), "503");
    assert!(tunnel(&tarpit, &raw).send("GET key\r\n").is_silent());
    let status = tarpit.steer(&["status"]).1;
    let skipped: Vec<_> = status.lines().filter(|line| line.contains("skipped")).collect();
    let has = |words: [&str; 3]| skipped.iter().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(
        skipped.len() == 2
            && has([&name(&web), "discard", "not for http"])
            && has([&name(&raw), "respond", "not for tcp"]),
        "{status}"
    );
}

#[test]
fn an_outage_reaches_open_connections_and_new_ones_of_one_destination() {
    let (tarpit, broken, healthy) = (gateway(&[]), Origin::echo(), Origin::echo());
    let (mut open, mut other) = (tunnel(&tarpit, &broken), tunnel(&tarpit, &healthy));
    open.echo("a");
    inject(&tarpit, &broken, "outage: refuse");
    assert_eq!(open.rest().1, Ended::Reset);
    assert_eq!(ask_for_tunnel(&tarpit, broken.address).message().word(), "502");
    inject(&tarpit, &broken, "outage: blackhole");
    let mut waiting = ask_for_tunnel(&tarpit, broken.address);
    assert!(waiting.is_silent());
    other.echo("b");
    tarpit.steer(&["clear"]);
    assert_eq!(waiting.head().unwrap().word(), "200");
    waiting.echo("c");
}

#[test]
fn a_held_request_keeps_no_connection_open_at_the_server_and_a_guard_ends_it() {
    let (tarpit, origin) = (gateway(&["--rule", "hang: request", "--guard", "timeout: 300ms"]), Origin::manual());
    let mut peer = tunnel(&tarpit, &origin);
    let mut server = origin.accept();
    peer.ask("/");
    assert_eq!(server.rest().0, b"");
    assert_eq!(peer.message().word(), "504");
}

#[test]
fn the_first_proxy_that_matches_takes_a_connection_and_a_reload_changes_that() {
    let (first, second, nobody) = (Origin::http(), Origin::http(), Origin::http());
    let file = |left_out: &Origin| {
        format!(
            "proxies:\n  z: {{ intercept: ':{}', rules: [{{ respond: 501 }}] }}\n  a: {{ intercept: [all, '!{}'], rules: [{{ respond: 502 }}] }}",
            first.address.port(),
            left_out.address
        )
    };
    let tarpit = Tarpit::with_file(&file(&nobody), &["--gateway", "0"]);
    let statuses = || [&first, &second, &nobody].map(|origin| tunnel(&tarpit, origin).get("/").word().to_owned());
    assert_eq!(statuses(), ["501", "502", "200"]);
    assert!(tarpit.reload(&file(&second)));
    assert_eq!(statuses(), ["501", "200", "502"]);
}

#[test]
fn destinations_past_the_limit_share_one_proxy_and_a_clear_reaches_later_ones() {
    let (tarpit, origin) = (gateway(&["--rule", "respond: 503"]), Origin::http());
    let mut peer = Peer::connect(tarpit.address_at("/gateway"));
    // The rule answers, so none of these ports is dialled.
    (1..=502).for_each(|port| assert_eq!(peer.get(&format!("http://127.0.0.1:{port}/")).word(), "503"));
    tarpit.wait_for("requests_total proxy=other", 2);
    assert_eq!(tarpit.call("GET", "/api/proxies", "").1["proxies"].as_array().unwrap().len(), 501);
    let tarpit = gateway(&["--rule", "respond: 503"]);
    tarpit.steer(&["clear"]);
    assert_eq!(tunnel(&tarpit, &origin).get("/").word(), "200");
}

#[test]
fn a_reverse_proxy_that_is_used_as_an_http_proxy_says_so() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    tarpit.connect().get(&format!("http://{}/", origin.address));
    tarpit.connect().get("http://other.example/");
    eventually("the warning", || tarpit.log().contains("asked for other.example:80 as if of an HTTP_PROXY"));
    assert_eq!(tarpit.log().matches("as if of").count(), 1);
}
