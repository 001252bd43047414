//! Changing what runs, and stopping.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::support::*;

fn answering(status: u16) -> String {
    format!("proxies: {{ p: {{ listen: 0, upstream: 1, rules: [{{ respond: {status} }}] }} }}")
}

#[test]
fn an_edit_in_place_applies_and_a_bad_one_changes_nothing() {
    let tarpit = Tarpit::with_file(&answering(201), &[]);
    let mut caller = tarpit.connect();
    let edit = |text: &str| tarpit.after_reload(|| fs::write(tarpit.path("rules.yaml"), text).unwrap());
    assert!(edit(&answering(202)));
    assert_eq!(caller.get("/").word(), "202");
    assert!(!edit("") && !edit(&answering(203).replace("respond", "respnd")));
    assert!(!tarpit.after_reload(|| fs::remove_file(tarpit.path("rules.yaml")).unwrap()));
    assert_eq!(caller.get("/").word(), "202");
    eventually("the cause is logged", || tarpit.log().contains("did you mean `respond`"));
    let is_told = || tarpit.steer(&["status"]).1.contains("was refused");
    assert!(is_told() && edit(&answering(205)) && !is_told());
    assert!(tarpit.after_reload(|| tarpit.signal(Signal::HUP)));
    assert_eq!(caller.get("/").word(), "205");
}

#[test]
fn a_config_maps_symlink_swap_applies() {
    let folder = tempfile::tempdir().unwrap();
    let mount = folder.path().join("mount");
    let publish = |version: &str, status| {
        fs::create_dir_all(mount.join(version)).unwrap();
        fs::write(mount.join(version).join("rules.yaml"), answering(status)).unwrap();
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    publish("..1", 201);
    symlink("..data/rules.yaml", mount.join("rules.yaml")).unwrap();
    let tarpit = Tarpit::start(tarpit_command().args(["run", "mount"]), folder);
    assert_eq!(tarpit.connect().get("/").word(), "201");
    assert!(tarpit.after_reload(|| publish("..2", 202)));
    assert_eq!(tarpit.connect().get("/").word(), "202");
}

#[test]
fn an_unchanged_rule_keeps_its_count_and_its_hold() {
    let origin = Origin::http();
    let kept = ["respond: 503, every: 3, match: { path: / }", "hang: request, match: { path: /held }"];
    let tarpit = Tarpit::http(&origin, &kept);
    let (mut caller, mut held) = (tarpit.connect(), tarpit.connect());
    assert!(held.ask("/held").is_silent());
    assert_eq!([caller.get("/").word(), caller.get("/").word()], ["200"; 2]);
    tarpit.set_rules(&["delay: 1ms", kept[1], kept[0]]);
    assert!(caller.get("/").word() == "503" && held.is_silent());
}

#[test]
fn upstreams_and_listeners_change_without_harming_open_work() {
    let (old, new) = (Origin::manual(), Origin::http());
    let proxy = |name: &str, listen: &str, origin: &Origin| {
        format!("  {name}: {{ listen: '{listen}', upstream: '{}' }}\n", origin.address)
    };
    let tarpit = Tarpit::with_file(&format!("proxies:\n{}{}", proxy("p", "0", &old), proxy("gone", "0", &new)), &[]);
    let (first_address, gone) = (tarpit.address(), tarpit.address_at("/proxies/gone"));
    let (mut caller, mut idle) = (tarpit.connect(), Peer::connect(gone));
    idle.get("/");
    caller.ask("/");
    let mut server = old.accept();
    server.message();

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(!tarpit.reload(&format!("proxies:\n{}", proxy("p", &taken.local_addr().unwrap().to_string(), &new))));
    assert_eq!(Peer::connect(gone).get("/").body, b"ok");

    // The port of one proxy passes to another, while the first moves away.
    let moved = format!("proxies:\n{}{}", proxy("p", "[::1]:0", &new), proxy("heir", &first_address.to_string(), &new));
    assert!(tarpit.reload(&moved));
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nold");
    assert_eq!(caller.message().body, b"old");
    drop(server);
    assert_eq!(caller.get("/").body, b"ok");
    assert_eq!(idle.rest(), (Vec::new(), Ended::Fin));
    assert_eq!((tarpit.connect().get("/").word(), Peer::connect(first_address).get("/").word()), ("200", "200"));
    assert_eq!(tarpit.metric("requests_total proxy=heir"), 1.0);
}

#[test]
fn sigterm_lifts_the_faults_drains_and_exits_zero() {
    let origin = Origin::manual();
    let mut tarpit = Tarpit::with_flags(&origin.address.to_string(), &["hang: request"], &["--drain", "1m"]);
    assert_eq!(tarpit.admin().get("/readyz").word(), "200");
    let (mut idle, mut held) = (tarpit.connect(), tarpit.connect());
    held.ask("/");
    tarpit.wait_for("faults_active", 1);
    tarpit.signal(Signal::TERM);
    let mut server = origin.accept();
    assert_eq!((tarpit.admin().get("/readyz").word(), tarpit.admin().get("/healthz").word()), ("503", "200"));
    assert!(TcpStream::connect(tarpit.address()).is_err());
    assert_eq!(idle.rest().1, Ended::Fin);
    server.message();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    assert_eq!(held.message().body, b"ok");
    drop((idle, held));
    assert_eq!(tarpit.wait(), 0);
}

#[test]
fn draining_waits_neither_for_idle_tcp_nor_forever() {
    let origin = Origin::manual();
    for (drain, sent) in [("1m", ""), ("200ms", "never answered")] {
        let mut tarpit = Tarpit::with_flags(&format!("tcp://{}", origin.address), &[], &["--drain", drain]);
        let (mut caller, mut server) = (tarpit.connect(), origin.accept());
        caller.send(sent);
        server.expect(sent);
        tarpit.signal(Signal::TERM);
        assert_eq!(tarpit.wait(), 0);
    }
}

#[test]
fn rules_and_guards_that_read_alike_but_differ_are_replaced() {
    let origin = Origin::http();
    let file = |values: &str| {
        let on = |path| format!("match: {{ path: {path}, headers: {{ k: {values} }} }}");
        let (rules, guards) =
            (format!("[{{ respond: 418, {} }}]", on("/")), format!("[{{ timeout: 1ms, {} }}]", on("/sleep/*")));
        format!("proxies: {{ p: {{ listen: 0, upstream: '{}', rules: {rules}, guards: {guards} }} }}", origin.address)
    };
    let tarpit = Tarpit::with_file(&file("'a|b'"), &[]);
    let status =
        |path: &str| tarpit.connect().send(format!("GET {path} HTTP/1.1\r\nk: a\r\n\r\n")).message().word().to_owned();
    assert_eq!(["/", "/sleep/200"].map(status), ["200", "200"]);
    assert!(tarpit.reload(&file("[a, b]")));
    assert_eq!(["/", "/sleep/9000"].map(status), ["418", "504"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_blackhole_outlasts_a_change_of_address() {
    let origin = Origin::echo();
    let file = |listen: &str, rules: &str| {
        format!("proxies: {{ p: {{ listen: '{listen}', upstream: 'tcp://{}', rules: [{rules}] }} }}", origin.address)
    };
    let tarpit = Tarpit::with_file(&file("127.0.0.1:0", ""), &[]);
    let mut caller = tarpit.connect();
    caller.echo("a");
    assert!(["127.0.0.1:0", "127.0.0.2:0"].iter().all(|listen| tarpit.reload(&file(listen, "{ outage: blackhole }"))));
    assert!(caller.send("b").is_silent());
    assert_eq!(tarpit.metric("faults_total"), 1.0);
    assert!(tarpit.reload(&file("127.0.0.2:0", "")));
    caller.expect("b");
}
