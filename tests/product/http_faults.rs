//! Each fault, as an HTTP/1 caller and its upstream experience it.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::thread;

use crate::support::*;

#[test]
fn a_delay_is_never_early_at_any_stage_and_is_not_the_upstreams_time() {
    let origin = Origin::http();
    let rules = ["delay: { by: 100ms, at: accept }", "delay: 100ms", "delay: { by: 100ms, at: response }"];
    let tarpit = Tarpit::http(&origin, &rules);
    let (answer, took) = timed(|| tarpit.connect().get("/"));
    assert!(answer.body == b"ok" && took >= ms(300));
    tarpit.wait_until_empty();
    let injected = tarpit.metric("blocked_seconds_total cause=injected");
    assert!(injected > 0.29 && tarpit.metric("request_duration_seconds_sum") >= 0.3);
    assert!(tarpit.metric("upstream_duration_seconds_sum") <= took.as_secs_f64() - 0.29);
    assert!(tarpit.metric("requests_total") == 1.0 && tarpit.metric("timer_lateness_seconds_count") >= 1.0);
}

#[test]
fn a_delay_shifts_a_large_transfer_once() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["delay: 500ms", "delay: { by: 500ms, at: response }"]);
    let sent = pattern(30_000_000);
    let (answer, took) = timed(|| tarpit.connect().post("/", &sent).message());
    // Even once for each megabyte would take thirty seconds.
    assert!(answer.body == sent && took >= ms(1_000) && took < ms(10_000), "{took:?}");
}

#[test]
fn a_hang_holds_at_its_point_and_lifting_it_does_no_harm() {
    let origin = Origin::http();
    for (point, upstream_saw_it, head_arrives) in [
        ("accept", false, false),
        ("request", false, false),
        ("{ bytes: 10 }", false, false),
        ("response", true, false),
        ("{ at: response, bytes: 10 }", true, true),
    ] {
        let (tarpit, before) = (Tarpit::http(&origin, &[&format!("hang: {point}")]), origin.seen().len());
        let mut caller = tarpit.connect();
        caller.post("/", &pattern(100));
        tarpit.wait_for("faults_active", 1);
        let early = if head_arrives { caller.head().map(|_| caller.take(10)).unwrap() } else { Vec::new() };
        assert!(caller.is_silent() && tarpit.metric("in_flight") == 1.0, "{point}");
        assert!(
            tarpit.metric("oldest_in_flight_seconds") > 0.1
                && tarpit.metric("blocked_seconds_total cause=injected") > 0.1
        );
        assert_eq!(origin.seen().len() - before, usize::from(upstream_saw_it), "{point}");
        tarpit.set_rules(&[]);
        let late = if head_arrives { caller.take(90) } else { caller.message().body };
        assert_eq!([early, late].concat(), pattern(100), "{point}");
        assert_eq!((tarpit.metric("rule_armed"), tarpit.metric("faults_total")), (0.0, 1.0));
    }
}

#[test]
fn a_hang_ends_when_its_time_is_up() {
    let origin = Origin::http();
    let (answer, took) = timed(|| Tarpit::http(&origin, &["hang: request, for: 700ms"]).connect().get("/"));
    assert!(answer.body == b"ok" && took >= ms(700));
}

#[test]
fn reset_and_close_come_after_exactly_their_bytes() {
    let origin = Origin::http();
    for (fault, end) in [("reset", Ended::Reset), ("close", Ended::Fin)] {
        let points = [
            ("request", None),
            ("response", None),
            ("response, bytes: 0", Some(0)),
            ("response, bytes: 3MB", Some(3_000_000)),
        ];
        for (point, bytes) in points {
            let (tarpit, before) =
                (Tarpit::http(&origin, &[&format!("{fault}: {{ at: {point} }}")]), origin.seen().len());
            let mut caller = tarpit.connect();
            caller.ask("/size/5000000");
            // A slow reader: the bytes must still be waiting for it.
            thread::sleep(ms(100));
            assert_eq!(bytes.is_some(), bytes.and_then(|_| caller.head()).is_some());
            let (received, ended) = caller.rest();
            assert!(
                received == pattern(bytes.unwrap_or(0)) && ended == end,
                "{fault} at {point}: {} {ended:?}",
                received.len()
            );
            assert_eq!(origin.seen().len() - before, usize::from(point != "request"));
            tarpit.wait_for("requests_total outcome=injected", 1);
        }
        // The reset can be quicker than the end of `connect`.
        let tarpit = Tarpit::http(&origin, &[&format!("{fault}: {{ at: accept, after: 50ms }}")]);
        assert_eq!(tarpit.connect().ask("/").rest(), (Vec::new(), end));
    }
}

#[test]
fn the_upstream_gets_exactly_the_bytes_before_a_fault_in_the_upload() {
    let origin = Origin::manual();
    for (rule, end) in [("reset: { bytes: 5 }", Ended::Reset), ("close: { bytes: 5 }", Ended::Fin)] {
        let tarpit = Tarpit::http(&origin, &[rule]);
        let mut caller = tarpit.connect();
        caller.post("/", b"0123456789");
        let mut server = origin.accept();
        server.head();
        assert_eq!(caller.rest().1, end);
        assert_eq!(server.rest(), (b"01234".to_vec(), end));
    }
    let tarpit = Tarpit::http(&origin, &["respond: { status: 413, bytes: 5 }"]);
    assert_eq!(tarpit.connect().post("/", b"0123456789").message().word(), "413");
}

#[test]
fn a_point_beyond_the_body_does_not_count_as_fired() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["reset: { at: response, bytes: 10 }"]);
    let mut caller = tarpit.connect();
    assert_eq!([0, 9, 10].map(|size| caller.get(&format!("/size/{size}")).body.len()), [0, 9, 10]);
    assert_eq!(tarpit.metric("faults_total"), 0.0);
}

#[test]
fn respond_says_who_answered_and_keeps_the_connection() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(
        &origin,
        &[
            "name: busy, match: { path: /a }, respond: { status: 429, headers: { Retry-After: 3 }, body: later, after: 50ms }",
            "name: lost, match: { status: 201 }, respond: { status: 500, at: response }",
        ],
    );
    let mut caller = tarpit.connect();
    let (answer, took) = timed(|| caller.post("/a", &pattern(3_000_000)).message());
    assert_eq!(
        (answer.word(), answer.header("retry-after"), answer.header("x-tarpit-fault")),
        ("429", Some("3"), Some("busy"))
    );
    assert!(answer.body == b"later" && took >= ms(50));
    assert_eq!(caller.send("HEAD /a HTTP/1.1\r\n\r\n").head().unwrap().word(), "429");
    assert_eq!(caller.get("/status/201").header("x-tarpit-fault"), Some("lost"));
    assert_eq!(caller.get("/status/202").word(), "202");
    assert_eq!(origin.seen(), ["/status/201", "/status/202"]);
    assert_eq!(tarpit.metric("requests_total outcome=injected code=429"), 2.0);
}

#[test]
fn max_active_spares_the_rest() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["hang: request, max_active: 1"]);
    let mut held = tarpit.connect();
    held.ask("/");
    tarpit.wait_for("faults_active", 1);
    assert_eq!(tarpit.connect().get("/").body, b"ok");
    drop(held);
    tarpit.wait_for("faults_active", 0);
    assert!(tarpit.connect().ask("/").is_silent());
}

#[test]
fn a_seed_gives_the_same_faults_on_any_number_of_threads() {
    let origin = Origin::http();
    let run = |flags: &[&str]| {
        let tarpit = Tarpit::with_flags(&origin.address.to_string(), &["respond: 503, chance: 50%"], flags);
        (0..40).map(|_| tarpit.connect().get("/").word().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(run(&["--threads", "1"]), run(&["--threads", "3"]));
    assert_ne!(run(&[]), run(&["--seed", "2"]));
}

#[test]
fn routes_label_traffic_and_a_streaming_one_is_not_stuck() {
    let origin = Origin::manual();
    let routes = "{ events: { path: /events, streaming: true }, api: { path: /api/** } }";
    let rules = "[{ respond: 503, match: { route: api } }]";
    let file =
        format!("proxies: {{ p: {{ listen: 0, upstream: '{}', routes: {routes}, rules: {rules} }} }}", origin.address);
    let tarpit = Tarpit::with_file(&file, &[]);
    assert_eq!(tarpit.connect().get("/api/x").word(), "503");
    let mut listener = tarpit.connect();
    listener.ask("/events");
    let mut server = origin.accept();
    server.message();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    listener.head();
    assert_eq!((tarpit.metric("in_flight route=events"), tarpit.metric("oldest_in_flight_seconds")), (1.0, 0.0));
    drop(listener);
    tarpit.wait_for("requests_total route=events outcome=forwarded", 1);
    assert_eq!(tarpit.metric("requests_total route=api code=503"), 1.0);
}

#[test]
fn throttle_and_drip_slow_a_body_and_keep_it_whole() {
    let origin = Origin::http();
    for (rule, least) in [
        ("throttle: 100KB/s", 300),
        ("throttle: { rate: 100KB/s, at: request }", 300),
        ("throttle: { rate: 200KB/s, shared: true }", 450),
        ("drip: { size: 10KB, gap: 150ms }", 300),
    ] {
        let tarpit = Tarpit::http(&origin, &[rule]);
        let call = || assert!(tarpit.connect().post("/", &pattern(30_000)).message().body == pattern(30_000));
        let ((), took) = timed(|| thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call))));
        assert!(took >= ms(least), "{rule}: {took:?}");
    }
}

#[test]
fn corruption_hits_the_body_or_the_framing() {
    let origin = Origin::http();
    let rules =
        ["corrupt: { bytes: 4, share: 100% }, match: { path: /size/* }", "corrupt: framing, match: { path: / }"];
    let tarpit = Tarpit::http(&origin, &rules);
    assert_eq!(tarpit.connect().get("/size/6").body, [0, 1, 2, 3, !4, !5]);
    let (bytes, end) = tarpit.connect().ask("/").rest();
    assert!(!bytes.is_empty() && !bytes.starts_with(b"HTTP") && end == Ended::Fin);
    tarpit.wait_for("requests_total outcome=injected", 2);
}

#[test]
fn starve_lets_one_slow_route_block_the_others() {
    let origin = Origin::http();
    let starve = "starve: { workers: 1, queue: 1 }";
    let tarpit = Tarpit::http(&origin, &[starve, "hang: response, match: { path: /slow }"]);
    let (mut slow, mut healthy) = (tarpit.connect(), tarpit.connect());
    slow.ask("/slow");
    tarpit.wait_for("faults_active fault=hang", 1);
    assert!(healthy.ask("/").is_silent());
    eventually("queueing shows", || tarpit.metric("blocked_seconds_total cause=queued") > 0.1);
    assert_eq!(tarpit.connect().get("/").word(), "503");
    tarpit.set_rules(&[starve]);
    assert_eq!((slow.message().body, healthy.message().body), (b"ok".to_vec(), b"ok".to_vec()));
}

#[test]
fn a_refusing_outage_resets_and_refuses_and_keeps_its_port() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut open = tarpit.connect();
    open.ask("/sleep/5000");
    tarpit.wait_for("in_flight", 1);
    tarpit.set_rules(&["outage: refuse"]);
    assert_eq!(open.rest().1, Ended::Reset);
    assert_eq!(TcpStream::connect(tarpit.address()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert!(std::net::TcpListener::bind(tarpit.address()).is_err());
    assert_eq!((tarpit.metric("requests_total outcome=injected"), tarpit.metric("faults_active")), (1.0, 1.0));
    tarpit.set_rules(&["outage: refuse, for: 200ms"]);
    eventually("the outage ends", || TcpStream::connect(tarpit.address()).is_ok());
    assert_eq!(tarpit.connect().get("/").body, b"ok");
}

#[test]
#[cfg(target_os = "linux")]
fn a_blackhole_times_connects_out_and_silences_open_connections() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut open = tarpit.connect();
    open.get("/");
    tarpit.set_rules(&["outage: blackhole"]);
    assert!(open.ask("/").is_silent());
    assert_eq!(TcpStream::connect_timeout(&tarpit.address(), ms(300)).unwrap_err().kind(), ErrorKind::TimedOut);
    tarpit.set_rules(&[]);
    assert_eq!(open.message().body, b"ok");
    assert_eq!(tarpit.connect().get("/").body, b"ok");
}

#[test]
fn stream_faults_follow_an_upgrade() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["delay: 100ms", "reset: { at: response, bytes: 6 }"]);
    let mut caller = tarpit.connect();
    caller.send("GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    let mut server = origin.accept();
    server.message();
    server.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    caller.head();
    let (_, took) = timed(|| {
        caller.send("ping");
        server.expect("ping").send("pong").send("pong");
    });
    assert!(took >= ms(100));
    assert_eq!(caller.rest(), (b"pongpo".to_vec(), Ended::Reset));
}

#[test]
fn envoys_headers_work_only_where_a_proxy_opts_in() {
    let origin = Origin::http();
    let proxy = |more| format!("{{ listen: 0, upstream: '{}'{more} }}", origin.address);
    let file = format!("proxies: {{ p: {}, plain: {} }}", proxy(", envoy_headers: { max_delay: 200ms }"), proxy(""));
    let tarpit = Tarpit::with_file(&file, &[]);
    let ask = |proxy: &str, headers: &[&str]| {
        let headers: String = headers.iter().map(|header| format!("x-envoy-fault-{header}\r\n")).collect();
        let mut caller = Peer::connect(tarpit.address_at(&format!("/proxies/{proxy}")));
        timed(|| caller.send(format!("GET /size/2048 HTTP/1.1\r\n{headers}\r\n")).message())
    };
    assert_eq!(ask("plain", &["abort-request: 503"]).0.word(), "200");
    assert_eq!(ask("p", &["abort-request: 503", "abort-request-percentage: 0"]).0.word(), "200");
    assert_eq!(ask("p", &["abort-request: 99", "delay-request: soon"]).0.word(), "200");
    assert_eq!(ask("p", &["abort-grpc-request: 14"]).0.header("grpc-status"), Some("14"));
    let (answer, took) =
        ask("p", &["delay-request: 999999", "abort-request: 418", "abort-request: 500", "abort-grpc-request: 1"]);
    assert!(answer.word() == "418" && took >= ms(200));
    assert!(ask("p", &["throughput-response: 8"]).1 >= ms(249));
}
