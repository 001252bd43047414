//! Rules that choose connections by when they were opened.

use crate::support::*;

const UPGRADE: &str = "GET /ws HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";

#[test]
fn old_connections_hang_and_new_ones_work() {
    let (web, raw) = (Origin::http(), Origin::echo());
    let (http, tcp) = (Tarpit::http(&web, &[]), Tarpit::tcp(&raw, &[]));
    let (mut pooled, mut raw_pooled) = (http.connect(), tcp.connect());
    pooled.get("/");
    raw_pooled.echo("a");
    [&http, &tcp].iter().for_each(|tarpit| tarpit.set_rules(&["match: { connection: old }, hang: request"]));
    assert!(pooled.ask("/").is_silent() && raw_pooled.send("b").is_silent());
    assert_eq!(http.connect().get("/").word(), "200");
    tcp.connect().echo("c");
    http.wait_for("in_flight", 1);
    http.set_rules(&[]);
    assert_eq!(pooled.message().word(), "200");
}

#[test]
fn a_stream_under_way_is_stopped_and_goes_on_when_that_is_lifted() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut caller = tarpit.connect();
    caller.ask("/");
    let mut server = origin.accept();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na");
    caller.head();
    caller.expect("a");
    tarpit.set_rules(&["match: { connection: old }, hang: request"]);
    server.send("b");
    assert!(caller.is_silent());
    tarpit.set_rules(&[]);
    caller.expect("b");
}

#[test]
fn an_idle_tunnel_breaks_at_its_age_and_another_path_does_not() {
    let origin = Origin::upgrading();
    let tarpit = Tarpit::http(&origin, &["name: r, match: { age: 1s, path: /ws }, reset: request"]);
    let mut other = tarpit.connect();
    other.send(UPGRADE.replace("/ws", "/other")).head();
    let (ended, time) = timed(|| {
        let mut caller = tarpit.connect();
        caller.send(UPGRADE).head();
        caller.rest().1
    });
    assert!(ended == Ended::Reset && time >= ms(1_000));
    other.echo("a");
    assert_eq!(tarpit.metric("faults_total rule=r"), 1.0);
}

#[test]
fn an_idle_old_connection_is_reset_at_once() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let mut idle = tarpit.connect();
    idle.echo("a");
    tarpit.set_rules(&["match: { connection: old }, reset: request"]);
    assert_eq!(idle.rest().1, Ended::Reset);
    tarpit.connect().echo("b");
}
