//! Rules that look into bodies and streams, or change them.

use crate::support::*;

const UPGRADE: &str = "GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
const EVENTS: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n";

/// The caller and the server of one request.
fn call(tarpit: &Tarpit, origin: &Origin, request: &str) -> (Peer, Peer, String) {
    let mut caller = tarpit.connect();
    caller.send(request);
    let mut server = origin.accept();
    let head = server.head().unwrap().head;
    (caller, server, head)
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

#[test]
fn a_body_chooses_one_operation_and_arrives_whole() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["match: { path: /graphql, body: '*createOrder*' }, respond: 503"]);
    let mut caller = tarpit.connect();
    assert_eq!(caller.post("/graphql", b"{\n\"query\": \"mutation createOrder\"}").message().word(), "503");
    let late = [pattern(200_000), b"createOrder".into()].concat();
    assert_eq!(caller.post("/graphql", &late).message().body, late);
    assert_eq!(caller.post("/other", b"createOrder").message().word(), "200");
    caller.send("POST /graphql HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 11\r\n\r\n");
    assert_eq!(caller.head().unwrap().word(), "100");
    assert!(caller.send("create").is_silent());
    assert_eq!(caller.send("Order").message().word(), "503");
}

#[test]
fn a_streamed_request_is_not_held_for_a_body_matcher() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["match: { body: 'x*' }, respond: 503"]);
    let (_caller, mut server, _) =
        call(&tarpit, &origin, "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n");
    server.expect("1\r\na\r\n");
}

#[test]
fn a_body_chooses_one_tcp_turn() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &["match: { body: 'DELETE *' }, reset: request"]);
    let mut caller = tarpit.connect();
    caller.echo("GET a").echo("no DELETE a");
    assert_eq!(caller.send("DELETE a").rest(), (vec![], Ended::Reset));
}

#[test]
fn an_event_stream_stalls_after_its_nth_event_and_other_answers_do_not_count() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["name: r, hang: { at: response, messages: 2 }, first: 1"]);
    let (mut caller, mut server, _) = call(&tarpit, &origin, "GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 27\r\n\r\ndata: 1\n\ndata: 2\n\ndata: 3\n\n");
    assert_eq!(caller.message().body.len(), 27);
    caller.ask("/");
    server.head();
    server.send([EVENTS, &chunk(": ping\n\ndata: 1\n\ndata: 2\n\ndata: 3\n\n")].concat());
    caller.head();
    assert!(caller.expect("1A\r\n: ping\n\ndata: 1\n\ndata: 2\n\n\r\n").is_silent());
    tarpit.set_rules(&[]);
    caller.expect(&chunk("data: 3\n\n"));
}

#[test]
fn a_stream_ends_in_good_order_with_a_last_event() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["respond: { messages: 1, body: oops }"]);
    let (mut caller, mut server, _) = call(&tarpit, &origin, "GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    server.send([EVENTS, &chunk("data: 1\n\n")].concat());
    assert_eq!(caller.message().body, b"data: 1\n\ndata: oops\n\n");
    tarpit.wait_for("requests_total outcome=injected", 1);

    let (mut caller, mut server, _) = call(&tarpit, &origin, UPGRADE);
    server.send("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
    caller.head();
    server.send(b"\x89\x00\x81\x01a\x81\x01b");
    assert_eq!(caller.rest(), (b"\x89\x00\x81\x01a\x81\x04oops\x88\x02\x03\xf3".into(), Ended::Fin));
}

#[test]
fn a_websocket_breaks_after_the_callers_nth_message() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["close: { at: request, messages: 1 }"]);
    let (mut caller, mut server, _) = call(&tarpit, &origin, UPGRADE);
    server.send("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
    caller.head();
    caller.send(b"\x81\x81maskA\x81\x81maskB");
    assert_eq!(server.rest().0, b"\x81\x81maskA");
}

#[test]
fn an_edit_changes_the_real_answer_and_fires_only_if_it_does() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(
        &origin,
        &["name: r, edit: { json: { items.*.price: -1.5, note: null }, remove_json: id, remove_headers: etag }"],
    );
    let (mut caller, mut server, head) =
        call(&tarpit, &origin, "GET / HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n");
    assert!(!head.contains("gzip"));
    let json = [r#"{"id": 1, "items": [{"pri"#, r#"ce": 2}]}"#, ""].map(chunk).concat();
    server.send(format!("HTTP/1.1 200 OK\r\nETag: x\r\nTransfer-Encoding: chunked\r\n\r\n{json}"));
    let answer = caller.message();
    assert_eq!((answer.header("etag"), &answer.body[..]), (None, &br#"{"items":[{"price":-1.5}],"note":null}"#[..]));
    caller.ask("/");
    server.head();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>");
    assert_eq!(caller.message().body, b"<html>");
    assert_eq!((tarpit.metric("faults_total rule=r"), tarpit.metric("requests_total outcome=injected")), (1.0, 1.0));
}

#[test]
fn a_page_can_read_an_injected_answer_and_its_preflight_reaches_the_server() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["respond: { status: 429, headers: { retry-after: 3 } }"]);
    let mut caller = tarpit.connect();
    let headers = "Host: a\r\nOrigin: http://app.example\r\n";
    assert_eq!(
        caller
            .send(format!("OPTIONS / HTTP/1.1\r\n{headers}Access-Control-Request-Method: PUT\r\n\r\n"))
            .message()
            .word(),
        "200"
    );
    let answer = caller.send(format!("PUT / HTTP/1.1\r\n{headers}\r\n")).message();
    assert_eq!((answer.word(), answer.header("access-control-allow-origin")), ("429", Some("http://app.example")));
    assert!(answer.header("access-control-expose-headers").unwrap().contains("retry-after"));
    assert_eq!(caller.get("/").header("access-control-allow-origin"), None);
}
