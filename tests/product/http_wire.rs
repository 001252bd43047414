//! With no rule firing, HTTP/1 passes as if over a wire.

use std::net::TcpListener;
use std::thread;

use crate::support::*;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const GET: &str = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";

/// Sends `request`, and returns both ends once it has arrived unchanged.
fn deliver(tarpit: &Tarpit, origin: &Origin, request: &str) -> (Peer, Peer) {
    let mut caller = tarpit.connect();
    caller.send(request);
    let mut server = origin.accept();
    server.expect(request);
    (caller, server)
}

#[test]
fn messages_pass_byte_for_byte_on_one_connection() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["hang: request, match: { path: /never }"]);
    let (mut caller, mut server) = deliver(&tarpit, &origin, GET);
    server.send(OK);
    caller.expect(OK);
    let exchanges = [
        (
            "GET /a/../b//%2f?x=%41&y={z} HTTP/1.1\r\nhOsT: other\r\nX-a: 1\r\nx-A: 2\r\nConnection: keep-alive\r\n\r\n",
            "HTTP/1.1 200 Fine Thanks\r\nSet-Cookie: a\r\nset-cookie: b\r\nCONTENT-LENGTH: 1\r\n\r\nx",
        ),
        ("HEAD / HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"),
        ("DELETE / HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n", "HTTP/1.1 204 No Content\r\n\r\n"),
        (GET, "HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\nETag: \"a\"\r\n\r\n"),
        ("OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"),
        ("GET http://elsewhere/x HTTP/1.1\r\nHost: elsewhere\r\n\r\n", OK),
        (
            "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nundeclared: 1\r\n\r\n",
            "HTTP/1.1 200 OK\r\nTrailer: X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nho\r\n0\r\nX-Sum: 7\r\n\r\n",
        ),
        (GET, &format!("HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n{OK}")),
        (&format!("GET / HTTP/1.1\r\n{}\r\n", format!("X-Big: {}\r\n", "v".repeat(300)).repeat(300)), OK),
        (
            "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
            "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\nx",
        ),
    ];
    for (request, response) in exchanges {
        caller.send(request);
        server.expect(request).send(response);
        caller.expect(response);
    }
    assert!(caller.is_silent() && origin.has_no_caller());
    tarpit.wait_for("requests_total outcome=forwarded", exchanges.len() + 1);
    let sent = exchanges.iter().map(|(request, _)| request.len()).sum::<usize>() + GET.len();
    tarpit.wait_for("bytes_total direction=request", sent);
}

#[test]
fn an_answer_that_ends_by_closing_stays_so() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    for (request, version) in
        [(GET, "1.1"), (GET, "1.0"), ("GET / HTTP/1.0\r\n\r\n", "1.0"), ("GET / HTTP/1.0\r\n\r\n", "1.1")]
    {
        let (mut caller, mut server) = deliver(&tarpit, &origin, request);
        let response = format!("HTTP/{version} 200 OK\r\nServer: old\r\n\r\nuntil the end");
        server.send(&response);
        drop(server);
        assert_eq!(caller.rest(), (response.into_bytes(), Ended::Fin));
    }
    tarpit.wait_for("requests_total outcome=forwarded", 4);
}

#[test]
fn bodies_stream_both_ways_at_once() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let (mut caller, mut server) = deliver(&tarpit, &origin, "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
    server.send(head);
    caller.expect(head);
    for chunk in ["1\r\na\r\n", "1\r\nb\r\n", "0\r\n\r\n"] {
        caller.send(chunk);
        server.expect(chunk).send(chunk);
        caller.expect(chunk);
    }
}

#[test]
fn only_the_upstream_says_continue() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let request = "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";

    let (mut caller, mut server) = deliver(&tarpit, &origin, request);
    assert!(caller.is_silent());
    server.send("HTTP/1.1 100 Continue\r\n\r\n");
    caller.expect("HTTP/1.1 100 Continue\r\n\r\n").send("hi");
    server.expect("hi").send(OK);
    caller.expect(OK);

    let (mut impatient, mut server) = deliver(&tarpit, &origin, &format!("{request}hi"));
    server.send(OK);
    impatient.expect(OK);

    let (mut refused, mut server) = deliver(&tarpit, &origin, request);
    server.send("HTTP/1.1 417 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(refused.message().word(), "417");
}

#[test]
fn pipelined_and_large_requests_are_answered_in_order() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut caller = tarpit.connect();
    let sizes = [3_000_000, 1, 0, 70_000, 5];
    sizes.iter().for_each(|size| _ = caller.ask(&format!("/size/{size}")));
    sizes.iter().for_each(|size| assert!(caller.message().body == pattern(*size)));
    assert!(caller.post("/", &pattern(9_000_000)).message().body == pattern(9_000_000));
}

#[test]
fn an_upgrade_becomes_a_tunnel_with_no_byte_lost() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    for (request, response) in [
        (
            "GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n",
            "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n",
        ),
        ("CONNECT a:1 HTTP/1.1\r\nHost: a:1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n"),
    ] {
        let mut caller = tarpit.connect();
        caller.send(format!("{request}early"));
        let mut server = origin.accept();
        server.expect(request).send(format!("{response}greeting")).expect("early");
        caller.expect(response).expect("greeting").send("bye").half_close();
        tarpit.wait_for("in_flight", 0);
        assert_eq!(server.rest(), (b"bye".to_vec(), Ended::Fin));
        server.send("last").half_close();
        assert_eq!(caller.rest(), (b"last".to_vec(), Ended::Fin));
    }
    tarpit.wait_until_empty();
}

#[test]
fn the_caller_sees_the_upstreams_closes_and_resets() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    for sent in ["", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart", OK] {
        for end in [Ended::Fin, Ended::Reset] {
            let (mut caller, mut server) = deliver(&tarpit, &origin, GET);
            server.send(sent);
            caller.expect(sent);
            if end == Ended::Reset {
                server.reset()
            } else {
                drop(server)
            }
            assert_eq!(caller.rest(), (Vec::new(), end), "after {sent:?}");
        }
    }
    tarpit.wait_for("requests_total outcome=upstream_error", 4);
    assert!(origin.has_no_caller(), "a request was sent twice");
}

#[test]
fn the_upstream_sees_a_caller_leave() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    for pipelined in ["", GET] {
        let (mut caller, mut server) = deliver(&tarpit, &origin, GET);
        caller.send(pipelined);
        drop(caller);
        assert!(server.rest().0.is_empty());
    }
    tarpit.wait_for("requests_total outcome=abandoned", 2);
    tarpit.wait_until_empty();
}

#[test]
fn an_early_answer_survives_an_upstream_that_does_not_read() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let (mut caller, mut server) = deliver(&tarpit, &origin, "PUT / HTTP/1.1\r\nContent-Length: 20000000\r\n\r\n");
    let mut uploader = Peer::new(caller.stream());
    thread::spawn(move || _ = uploader.send(pattern(20_000_000)));
    server.take(1);
    server.send("HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno");
    drop(server);
    assert_eq!(caller.message().body, b"no");
}

#[test]
fn tarpit_names_the_cause_when_the_upstream_fails() {
    // Bound and not listening, so that nothing else can take the port.
    let closed = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    closed.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let tarpit = Tarpit::before(&closed.local_addr().unwrap().as_socket().unwrap().to_string(), &[]);
    let mut caller = tarpit.connect();
    let answer = caller.post("/", &pattern(500_000)).message();
    assert_eq!((answer.word(), answer.header("x-tarpit-error")), ("502", Some("upstream_refused")));

    closed.listen(1).unwrap();
    caller.ask("/");
    let mut server = Peer::new(TcpListener::from(closed).accept().unwrap().0);
    server.expect(GET).send("SSH-2.0-server\r\n");
    assert_eq!(caller.message().header("x-tarpit-error"), Some("upstream_protocol"));
    tarpit.wait_for("connection_errors_total", 2);
}

#[test]
fn a_malformed_request_gets_400_and_harms_nobody() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut neighbour = tarpit.connect();
    neighbour.get("/");
    for request in [
        "NOT HTTP\r\n\r\n",
        "\x16\x03\x01\x02\x00\x01",
        "GET / HTTP/1.1\r\nBad Name: x\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ] {
        let mut used = tarpit.connect();
        used.get("/");
        for refusal in [tarpit.connect(), used].map(|mut caller| caller.send(request).message()) {
            assert_eq!(
                (refusal.word(), refusal.header("x-tarpit-error")),
                ("400", Some("malformed_request")),
                "{request:?}"
            );
        }
    }
    assert_eq!(
        tarpit.connect().send(format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(300_000))).message().word(),
        "431"
    );
    assert_eq!(neighbour.get("/").body, b"ok");
    assert_eq!(origin.seen().len(), 7);
}

#[test]
fn an_upstreams_own_refusal_is_not_marked_as_ours() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let (refusal, mut caller) = ("HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n", tarpit.connect());
    caller.send(GET.repeat(3));
    let mut server = origin.accept();
    for _ in 0..3 {
        server.expect(GET).send(refusal);
        caller.expect(refusal);
    }
}

#[test]
fn ipv6_names_and_the_host_key_work() {
    let (six, four) = (Origin::http_on("[::1]:0"), Origin::manual());
    let port = four.address.port();
    let file = format!(
        "proxies:\n  p: {{ listen: '[::1]:0', upstream: '{}' }}\n  named: {{ listen: 0, upstream: 'localhost:{port}', host: upstream }}",
        six.address
    );
    let tarpit = Tarpit::with_file(&file, &[]);
    assert_eq!(tarpit.connect().get("/").body, b"ok");
    let mut caller = Peer::connect(tarpit.address_at("/proxies/named"));
    caller.ask("/");
    assert_eq!(four.accept().message().header("host").unwrap(), format!("localhost:{port}"));
}

#[test]
fn ambiguous_framing_never_hides_a_second_request() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let hidden = "0\r\n\r\nGET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    let cases = [
        ("Content-Length: 5\r\nContent-Length: 38", "400"),
        ("Content-Length: +38", "400"),
        ("Transfer-Encoding : chunked\r\nContent-Length: 38", "400"),
        ("Transfer-Encoding: chunked, identity", "400"),
        ("Transfer-Encoding: identity\r\nTransfer-Encoding: chunked\r\nConnection: close", "501"),
        ("Transfer-Encoding: ,chunked\r\nConnection: close", "501"),
        ("Content-Length: 38\r\nTransfer-Encoding: chunked", "200"),
    ];
    for (framing, status) in cases {
        let mut caller = tarpit.connect();
        let answer = caller.send(format!("POST /first HTTP/1.1\r\nHost: a\r\n{framing}\r\n\r\n{hidden}")).message();
        assert_eq!((answer.word(), caller.rest().0.len()), (status, 0), "{framing}");
    }
    assert_eq!(origin.seen(), ["/first"]);
}

#[test]
fn lengths_that_are_to_be_ignored_or_merged_cost_no_answer() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let cases = [
        ("CONNECT a:1", "Content-Length: 0", "HTTP/1.1 200 OK\r\n\r\nok"),
        ("GET /", "Content-Length: 2, 2", "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"),
    ];
    for (request, length, expected) in cases {
        let mut caller = tarpit.connect();
        caller.send(format!("{request} HTTP/1.1\r\nHost: a:1\r\n\r\n"));
        let mut upstream = origin.accept();
        upstream.head();
        upstream.send(format!("HTTP/1.1 200 OK\r\n{length}\r\n\r\nok"));
        caller.expect(expected);
    }
}

#[test]
fn only_a_real_change_of_protocol_becomes_a_tunnel() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    for (offer, passed) in [
        ("Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n", ""),
        ("Connection: keep-alive, Upgrade\r\nUpgrade: TLS/1.2\r\n", "Connection: keep-alive\r\n"),
    ] {
        let mut caller = tarpit.connect();
        caller.send(format!("GET / HTTP/1.1\r\n{offer}\r\n"));
        let mut server = origin.accept();
        assert_eq!(server.message().head, format!("GET / HTTP/1.1\r\n{passed}\r\n"));
        server.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n");
        assert_eq!(caller.message().header("x-tarpit-error"), Some("upstream_protocol"));
    }
}

#[test]
fn a_target_that_hyper_cannot_carry_arrives_escaped_and_a_body_is_left_alone() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let (mut caller, long) = (tarpit.connect(), "a".repeat(20_000));
    assert_eq!(caller.get("/series?match[]=up{job=\"x\"}").word(), "200");
    caller.send("POST /`?q=age:>30 HTTP/1.1\r\nContent-Length: 7\r\n\r\n");
    assert!(caller.is_silent());
    assert_eq!(caller.send("GET /< ").message().body, b"GET /< ");
    assert_eq!(caller.get(&format!("/{long}<")).word(), "200");
    assert_eq!(origin.seen(), ["/series?match[]=up{job=%22x%22}", "/%60?q=age:%3E30", &format!("/{long}%3C")]);
}

#[test]
fn a_target_is_still_escaped_after_a_body_that_nobody_wanted() {
    let tarpit = Tarpit::http(&Origin::http(), &["respond: 503, match: { method: POST }"]);
    let mut caller = tarpit.connect();
    assert_eq!(caller.post("/", b"hi").message().word(), "503");
    assert!(caller.is_silent());
    assert_eq!(caller.get("/?q=a:>3").word(), "200");
}

#[test]
fn an_answer_passes_without_its_invalid_header_lines() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut caller = tarpit.connect();
    caller.ask("/");
    origin
        .accept()
        .expect("GET")
        .send("HTTP/1.1 200 OK\r\nX Bad: 1\r\n: 1\r\nA: \x01\r\nContent-Length: 2\r\n\r\nok")
        .message();
    caller.expect("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
}

#[test]
fn a_redirect_to_the_rewritten_host_leads_back_to_the_proxy() {
    let origin = Origin::manual();
    let tarpit = Tarpit::with_file(
        &format!("proxies: {{ p: {{ listen: 0, upstream: '{}', host: api.test }} }}", origin.address),
        &[],
    );
    for (location, expected) in [
        ("https://API.test/a?b".to_owned(), "http://localhost/a?b"),
        (format!("http://{}", origin.address), "http://localhost"),
        ("https://api.test.example/a".to_owned(), "https://api.test.example/a"),
        ("https://api.test:8443/a".to_owned(), "https://api.test:8443/a"),
        ("/a//api.test/".to_owned(), "/a//api.test/"),
    ] {
        let mut caller = tarpit.connect();
        caller.ask("/");
        let mut server = origin.accept();
        server.message();
        server.send(format!("HTTP/1.1 302 Found\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n"));
        assert_eq!(caller.message().header("location"), Some(expected));
    }
}

#[test]
fn a_database_that_is_taken_for_http_gets_the_scheme_to_write() {
    let tarpit = Tarpit::before("localhost:5432", &["respond: 503"]);
    eventually("a warning", || {
        tarpit.log().contains("PostgreSQL's") && tarpit.log().contains("`tcp://localhost:5432`")
    });
    for first_words in ["*1\r\n$4\r\nPING\r\n", ""] {
        let tarpit = Tarpit::before("1", &[]);
        tarpit.connect().send(first_words);
        let mut waiting = tarpit.connect();
        assert!(!first_words.is_empty() || (0..4).all(|_| waiting.is_silent()));
        drop(waiting);
        eventually("a hint", || tarpit.log().contains("`tcp://127.0.0.1:1`"));
    }
}

#[test]
fn envoys_three_faults_share_one_max_active() {
    let origin = Origin::http();
    let file = format!(
        "proxies: {{ p: {{ listen: 0, upstream: '{}', envoy_headers: {{ max_active: 1 }} }} }}",
        origin.address
    );
    let tarpit = Tarpit::with_file(&file, &[]);
    let ask = |headers: &str| {
        let mut caller = tarpit.connect();
        caller.send(format!("GET / HTTP/1.1\r\nx-envoy-fault-abort-request: 503\r\n{headers}\r\n"));
        caller
    };
    assert_eq!(ask("x-envoy-fault-delay-request: 1\r\n").message().word(), "503");
    let grpc = ask("content-type: application/grpc\r\n").message();
    assert_eq!((grpc.word(), grpc.header("grpc-status")), ("200", Some("14")));
    let _delayed = ask("x-envoy-fault-delay-request: 60000\r\n");
    tarpit.wait_for("faults_active", 1);
    assert_eq!(ask("").message().word(), "200");
}

#[test]
fn a_continue_passes_on_a_connection_whose_last_upload_outlasted_its_answer() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut caller = tarpit.connect();
    caller.send("POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n");
    let mut server = origin.accept();
    server.head();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n");
    caller.head();
    caller.send("hi");
    server.expect("hi").send("ok");
    caller.expect("ok").send("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    server.head();
    server.send("HTTP/1.1 100 Continue\r\n\r\n");
    caller.expect("HTTP/1.1 100 Continue\r\n\r\n");
}

#[test]
fn a_connection_that_idles_after_a_large_answer_is_reused_and_still_shares_its_upstreams_end() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let (mut caller, mut server) = (tarpit.connect(), None);
    for _ in 0..2 {
        caller.ask("/");
        let server = server.get_or_insert_with(|| origin.accept());
        server.head();
        server.send("HTTP/1.1 200 OK\r\nContent-Length: 30000\r\n\r\n").send(pattern(30_000));
        assert!(caller.message().body == pattern(30_000));
        std::thread::sleep(ms(200));
    }
    drop(server);
    assert!(caller.rest().0.is_empty());
}
