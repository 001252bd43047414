//! Guards in `tarpit run`, reacting to faults.

use crate::support::*;

fn guarded(upstream: &str, guards: &[&str], rules: &[&str]) -> Tarpit {
    let mut command = tarpit_command();
    command.args(["run", "--listen", "0", "--upstream", upstream]);
    command
        .args(guards.iter().flat_map(|guard| ["--guard", guard]))
        .args(rules.iter().flat_map(|rule| ["--rule", rule]));
    Tarpit::start(&mut command, tempfile::tempdir().unwrap())
}

fn connect(tarpit: &Tarpit) -> Peer {
    Peer::connect(tarpit.address_at("/proxies/default"))
}

#[test]
fn a_timeout_frees_the_caller_and_keeps_its_connection() {
    let origin = Origin::http();
    let tarpit = guarded(&origin.address.to_string(), &["timeout: 500ms"], &["hang: request, first: 1"]);
    let mut caller = connect(&tarpit);
    for path in ["/", "/sleep/9000"] {
        let (answer, took) = timed(|| caller.get(path));
        assert!(answer.word() == "504" && answer.header("x-tarpit-guard") == Some("timeout") && took >= ms(500));
    }
    assert_eq!(caller.get("/").body, b"ok");
    assert_eq!(
        (tarpit.metric("requests_total outcome=guarded"), tarpit.metric("guard_actions_total action=timed_out")),
        (2.0, 2.0)
    );
    assert_eq!(tarpit.metric("faults_active"), 0.0);
}

#[test]
fn a_drip_defeats_an_idle_timer_but_not_a_deadline() {
    let upstream = Origin::http().address.to_string();
    let drip = "drip: { size: 1B, gap: 30ms }";
    assert_eq!(connect(&guarded(&upstream, &["timeout: { idle: 700ms }"], &[drip])).get("/size/30").body, pattern(30));
    for (guard, rule) in [("timeout: 700ms", drip), ("timeout: { idle: 700ms }", "hang: { at: response, bytes: 3 }")] {
        let tarpit = guarded(&upstream, &[guard], &[rule]);
        let mut caller = connect(&tarpit);
        caller.ask("/size/1000").head();
        let (bytes, end) = caller.rest();
        assert!(!bytes.is_empty() && bytes.len() < 30 && end == Ended::Reset);
        tarpit.wait_for("requests_total outcome=guarded", 1);
    }
}

#[test]
fn a_timeout_resets_a_tcp_turn_and_spares_an_idle_connection() {
    let tarpit = guarded(
        &format!("tcp://{}", Origin::echo().address),
        &["timeout: 400ms"],
        &["hang: request, per: turn, every: 2"],
    );
    let mut caller = connect(&tarpit);
    caller.echo("a");
    std::thread::sleep(ms(500));
    let (end, took) = timed(|| caller.send("b").rest());
    assert!(end == (Vec::new(), Ended::Reset) && took >= ms(400));
    tarpit.wait_for("requests_total outcome=guarded", 1);
}

#[test]
fn a_retry_draws_the_faults_afresh_and_sends_the_whole_body() {
    let origin = Origin::http();
    let rules = ["reset: { bytes: 1000 }, first: 1", "respond: { status: 503, at: response }, first: 2"];
    let tarpit = guarded(&origin.address.to_string(), &["retry: { attempts: 3, methods: POST }"], &rules);
    assert!(connect(&tarpit).post("/", &pattern(700_000)).message().body == pattern(700_000));
    assert_eq!(origin.seen().len(), 2);
    assert_eq!((tarpit.metric("requests_total"), tarpit.metric("guard_actions_total action=retried")), (1.0, 2.0));
    tarpit.wait_until_empty();

    let tarpit = guarded(&origin.address.to_string(), &["retry: 3"], &["reset: response"]);
    assert_eq!(connect(&tarpit).post("/", b"pay").rest().1, Ended::Reset);
    assert_eq!(origin.seen().len(), 3);
}

#[test]
fn a_bulkhead_holds_its_place_until_the_body_ends() {
    let rule = "hang: { at: response, bytes: 1 }, first: 1";
    let tarpit = guarded(&Origin::http().address.to_string(), &["bulkhead: { max: 1, queue: 1 }"], &[rule]);
    let (mut stuck, mut queued) = (connect(&tarpit), connect(&tarpit));
    stuck.ask("/").head();
    queued.ask("/");
    eventually("queueing shows", || tarpit.metric("blocked_seconds_total cause=queued") > 0.0);
    assert_eq!(connect(&tarpit).get("/").header("x-tarpit-guard"), Some("bulkhead"));
    drop(stuck);
    assert_eq!(queued.message().body, b"ok");
}

#[test]
fn a_breaker_spares_the_upstream_and_shows_its_state() {
    let origin = Origin::http();
    let tarpit = guarded(&origin.address.to_string(), &["name: b, breaker: { min_calls: 2, open_for: 1h }"], &[]);
    assert_eq!(tarpit.metric("breaker_state guard=b state=closed"), 1.0);
    let statuses = ["/status/500", "/status/500", "/"].map(|path| connect(&tarpit).get(path).word().to_owned());
    assert!(statuses == ["500", "500", "503"] && origin.seen().len() == 2);
    assert_eq!((tarpit.metric("breaker_state state=open"), tarpit.metric("breaker_state")), (1.0, 1.0));
}

#[test]
fn a_worker_is_free_during_a_retrys_backoff() {
    let origin = Origin::http();
    let tarpit =
        guarded(&origin.address.to_string(), &["retry: { attempts: 2, backoff: 1h }"], &["starve: { workers: 1 }"]);
    let mut failing = connect(&tarpit);
    failing.ask("/status/503");
    eventually("the first attempt is made", || origin.seen().len() == 1);
    assert_eq!(connect(&tarpit).get("/").body, b"ok");
}

#[test]
fn a_timeout_fires_although_the_caller_has_stopped_reading() {
    let origin = Origin::http();
    let tarpit = guarded(&origin.address.to_string(), &["timeout: 1s"], &[]);
    let mut caller = connect(&tarpit);
    caller.ask("/size/60000000");
    tarpit.wait_for("requests_total outcome=guarded", 1);
    tarpit.wait_until_empty();
    assert_eq!((caller.rest().1, tarpit.metric("guard_actions_total")), (Ended::Reset, 1.0));
}

#[test]
fn a_spool_leaves_reads_alone_unless_its_match_chooses_them() {
    let origin = Origin::http();
    for (guard, expected) in [
        ("spool: s", "200"),
        ("spool: s, match: { not: { path: /x } }", "200"),
        ("spool: s, match: { path: /a }", "202"),
    ] {
        let tarpit = guarded(&origin.address.to_string(), &[guard], &[]);
        assert_eq!(
            [connect(&tarpit).get("/a").word(), connect(&tarpit).post("/a", b"x").message().word()],
            [expected, "202"]
        );
    }
}
