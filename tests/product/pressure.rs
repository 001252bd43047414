//! Where other proxies fail: many stuck callers, full buffers, slow dials and no descriptors.

use std::thread;

use crate::support::*;

#[test]
#[cfg(target_os = "linux")]
fn callers_that_leave_a_hang_give_everything_back() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(
        &origin,
        &["hang: request, match: { path: /request }", "delay: 1h, match: { path: /delay }", "hang: response"],
    );
    let descriptors = || std::fs::read_dir(tarpit.proc_file("fd")).unwrap().count();
    let before = descriptors();
    let mut callers = Vec::new();
    for path in ["/request", "/delay", "/response"] {
        for n in 0..30 {
            let mut caller = tarpit.connect();
            match n % 3 {
                0 => caller.ask(path),
                1 => caller.ask(path).ask(path),
                _ => caller.post(path, &pattern(600_000)),
            };
            callers.push(caller);
        }
    }
    tarpit.wait_for("faults_active", 90);
    callers.into_iter().enumerate().for_each(|(n, caller)| if n % 2 == 0 { caller.reset() } else { drop(caller) });
    tarpit.wait_until_empty();
    eventually("descriptors are back", || descriptors() <= before);
    assert_eq!((tarpit.metric("requests_total outcome=abandoned"), tarpit.metric("in_flight_peak")), (90.0, 90.0));
    tarpit.set_rules(&[]);
    assert_eq!(origin.seen(), ["/response"; 30], "a held request was forwarded after its caller left");
}

#[test]
fn a_rule_is_removed_while_its_connections_are_blocked_or_dead() {
    let origin = Origin::http();
    let tarpit = Tarpit::tcp(&origin, &["delay: { by: 1ms, at: response }", "hang: request, every: 2"]);
    let mut callers: Vec<_> = (0..8).map(|_| tarpit.connect()).collect();
    callers.iter_mut().for_each(|caller| _ = caller.ask("/size/20000000"));
    tarpit.wait_for("faults_total", 8);
    callers.drain(..4).for_each(Peer::reset);
    // Nobody has read a byte, so a change that waited for traffic would never finish.
    tarpit.set_rules(&[]);
    callers.iter_mut().for_each(|caller| assert!(caller.message().body == pattern(20_000_000)));
}

#[test]
#[cfg(target_os = "linux")]
fn a_slow_dial_holds_up_no_other_client() {
    let origin = Origin::http();
    let unreachable = Tarpit::http(&origin, &["outage: blackhole"]);
    let rules = ["respond: 200, match: { path: /quick }"];
    let tarpit = Tarpit::with_flags(&unreachable.address().to_string(), &rules, &["--threads", "1"]);
    let mut slow = tarpit.connect();
    assert!(slow.ask("/").is_silent());
    assert_eq!(tarpit.connect().get("/quick").word(), "200");
    drop(slow);
    tarpit.wait_until_empty();

    let tarpit = Tarpit::with_flags(
        &format!("tcp://{}", unreachable.address()),
        &["close: accept, every: 2"],
        &["--threads", "1"],
    );
    let mut slow = tarpit.connect();
    slow.send("query");
    tarpit.wait_for("in_flight", 1);
    assert!(slow.is_silent());
    assert_eq!(tarpit.connect().rest().1, Ended::Fin);
    drop(slow);
    tarpit.wait_until_empty();
}

#[test]
fn buffers_stay_under_the_limit_and_nothing_is_lost() {
    let origin = Origin::http();
    for scheme in ["http", "tcp"] {
        let upstream = format!("{scheme}://{}", origin.address);
        let tarpit = Tarpit::with_flags(&upstream, &["delay: { by: 1h, at: response }"], &["--max-buffer", "2MiB"]);
        let mut caller = tarpit.connect();
        caller.ask("/size/30000000");
        eventually("the buffer fills", || tarpit.metric("buffered_bytes") >= f64::from(2 << 20));
        thread::sleep(ms(200));
        // The limit, and the read that crossed it.
        assert!(tarpit.metric("buffered_bytes") < f64::from((2 << 20) + (520 << 10)));
        tarpit.set_rules(&[]);
        assert!(caller.message().body == pattern(30_000_000));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn running_out_of_descriptors_is_survived_without_spinning() {
    let origin = Origin::http();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -Sn 40 && ulimit -Hn 100 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_tarpit"), "run"]);
    command.args(["--admin", "0", "--threads", "1", "--listen", "0", "--upstream", &origin.address.to_string()]);
    let tarpit =
        Tarpit::start(command.args(["--rule", "hang: request, match: { path: /hang }"]), tempfile::tempdir().unwrap());
    let address = tarpit.address_at("/proxies/default");
    let mut early = Peer::connect(address);
    let mut callers: Vec<_> = (0..150).map(|_| Peer::connect(address)).collect();
    callers.iter_mut().for_each(|caller| _ = caller.ask("/hang"));
    eventually("the soft limit was raised", || tarpit.metric("in_flight") > 40.0);
    eventually("exhaustion is reported", || tarpit.log().contains("out of descriptors"));
    assert_eq!(early.get("/").body, b"ok");

    let failures = || tarpit.metric("connection_errors_total cause=out_of_descriptors");
    let (retries, took) = timed(|| {
        let before = failures();
        thread::sleep(ms(300));
        failures() - before
    });
    assert!(retries <= took.as_secs_f64() * 20.0 + 2.0, "{retries} tries in {took:?}");
    drop(callers);
    assert_eq!(Peer::connect(address).get("/").body, b"ok");
}

#[test]
fn idle_clients_cannot_lock_out_the_admin_port() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    let mut idle: Vec<_> = (0..100).map(|_| tarpit.admin()).collect();
    idle.iter_mut().for_each(|client| _ = client.send("GET /met"));
    assert_eq!(tarpit.admin().get("/healthz").word(), "200");
}

#[test]
fn a_caller_that_leaves_a_hung_upload_after_an_early_answer_is_noticed() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["hang: { bytes: 10 }"]);
    let mut caller = tarpit.connect();
    caller.post("/", &pattern(100_000));
    let mut server = origin.accept();
    server.head();
    server.send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(caller.message().word(), "401");
    drop(caller);
    tarpit.wait_until_empty();
}

#[test]
#[cfg(target_os = "linux")]
fn without_descriptors_callers_wait_and_another_proxy_is_spared() {
    let (origin, folder) = (Origin::http(), tempfile::tempdir().unwrap());
    let proxy = format!("{{ listen: 0, upstream: '{}' }}", origin.address);
    std::fs::write(folder.path().join("rules.yaml"), format!("proxies: {{ p: {proxy}, other: {proxy} }}")).unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -n 200 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_tarpit"), "run", "rules.yaml"]);
    let tarpit = Tarpit::start(command.args(["--admin", "0", "--threads", "1"]), folder);
    let mut callers: Vec<_> = (0..150).map(|_| tarpit.connect()).collect();
    callers.iter_mut().for_each(|caller| _ = caller.ask("/"));
    eventually("exhaustion is reported", || tarpit.log().contains("out of descriptors"));
    assert_eq!(Peer::connect(tarpit.address_at("/proxies/other")).get("/").body, b"ok");
    thread::scope(|scope| {
        callers.into_iter().for_each(|mut caller| _ = scope.spawn(move || assert_eq!(caller.message().body, b"ok")))
    });
}
