//! HTTP/2 and gRPC framing, with the h2 crate on both sides.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::{HeaderMap, Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::support::*;

/// Echoes each body, then sends trailers. It allows few streams, as many servers do.
async fn echo_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("h2c://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                let mut connection =
                    h2::server::Builder::new().max_concurrent_streams(10).handshake(socket).await.unwrap();
                while let Some(Ok((request, responder))) = connection.accept().await {
                    tokio::spawn(echo(request, responder));
                }
            });
        }
    });
    url
}

async fn echo(request: Request<RecvStream>, mut responder: h2::server::SendResponse<Bytes>) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    if head.uri.path() == "/refuse" {
        responder.send_reset(Reason::ENHANCE_YOUR_CALM);
        return Ok(());
    }
    let mut stream =
        responder.send_response(Response::builder().header("x-uri", head.uri.to_string()).body(()).unwrap(), false)?;
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        stream.send_data(data, false)?;
    }
    stream.send_trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]))
}

pub struct Client(SendRequest<Bytes>, PingPong);

#[derive(Debug, Default)]
pub struct Got {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    trailers: HeaderMap,
    pub error: Option<h2::Error>,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Client {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let mut builder = h2::client::Builder::new();
        builder.max_concurrent_reset_streams(10_000).data_frame_budget(1 << 26);
        let (sender, mut connection) = builder.handshake(socket).await.unwrap();
        let pings = connection.ping_pong().unwrap();
        tokio::spawn(connection);
        Client(sender, pings)
    }

    pub async fn start(&self, path: &str, content_type: &str, body: &[u8]) -> ResponseFuture {
        let request = Request::post(format!("http://test{path}")).header("content-type", content_type);
        let request = request.header("cookie", "a=1").header("cookie", "b=2").body(()).unwrap();
        let (response, mut stream) = self.0.clone().ready().await.unwrap().send_request(request, false).unwrap();
        // A reset can come first, and shows in the response.
        let _ = stream.send_data(body.to_vec().into(), true);
        response
    }

    async fn call(&self, path: &str, body: &[u8]) -> Got {
        finish(self.start(path, "text/plain", body).await).await
    }
}

pub async fn finish(response: ResponseFuture) -> Got {
    let mut got = Got::default();
    let read = async {
        let (head, mut body) = response.await?.into_parts();
        got.headers = head.headers;
        while let Some(data) = body.data().await.transpose()? {
            body.flow_control().release_capacity(data.len())?;
            got.body.extend(data);
        }
        got.trailers = body.trailers().await?.unwrap_or_default();
        Ok(())
    };
    let error = timeout(PATIENCE, read).await.unwrap().err();
    Got { error, ..got }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_pairing_passes_bodies_and_trailers() {
    let (tarpit, sent) = (Tarpit::before(&echo_server().await, &[]), pattern(3_000_000));
    let client = Client::connect(tarpit.address()).await;
    let got = client.call("/a?b", &sent).await;
    assert!(got.body == sent && got.trailers["grpc-status"] == "0" && got.headers["x-uri"] == "http://test/a?b");
    assert_eq!(client.call("/refuse", b"").await.error.unwrap().reason(), Some(Reason::ENHANCE_YOUR_CALM));

    let mut old_caller = tarpit.connect();
    let head = old_caller.post("/x", b"hi").head().unwrap();
    assert_eq!(head.header("x-uri"), Some("http://localhost/x"));
    old_caller.expect("2\r\nhi\r\n0\r\ngrpc-status: 0\r\n\r\n");

    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let response = Client::connect(tarpit.address()).await.start("/a?b", "text/plain", b"hi").await;
    let mut server = origin.accept();
    let request = server.message();
    assert_eq!(
        (request.word(), request.header("host"), request.header("cookie")),
        ("/a?b", Some("test"), Some("a=1; b=2"))
    );
    server.send(
        "HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nho\r\n0\r\nSum: 1\r\n\r\n",
    );
    let got = finish(response).await;
    assert!(request.body == b"hi" && got.body == b"ho" && got.trailers["sum"] == "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn held_streams_block_no_others_and_a_burst_of_timeouts_kills_nothing() {
    let rules = ["hang: request, match: { path: /request }", "hang: response, match: { path: /response }"];
    let tarpit = Tarpit::before(&echo_server().await, &rules);
    let (client, mut held) = (Client::connect(tarpit.address()).await, Vec::new());
    // Together far beyond the connection's first window, and the upstream's limit on streams.
    for (path, count, size) in [("/request", 3_000, 4_000), ("/response", 30, 400_000)] {
        for _ in 0..count {
            held.push(client.start(path, "text/plain", &pattern(size)).await);
        }
    }
    tarpit.wait_for("faults_active", 3_030);
    assert!(client.call("/", &pattern(1_000_000)).await.body == pattern(1_000_000));
    let (last, first) = (held.pop().unwrap(), held.swap_remove(0));
    drop(held);
    tarpit.wait_for("requests_total outcome=abandoned", 3_028);
    tarpit.set_rules(&[]);
    let (first, last) = tokio::join!(finish(first), finish(last));
    assert!(first.body == pattern(4_000) && last.body == pattern(400_000));
    drop(client);
    tarpit.wait_until_empty();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reset_hits_one_stream_after_exactly_its_bytes() {
    let rules = [
        "reset: request, match: { path: /plain }",
        "reset: { at: response, bytes: 300000, code: refused_stream }, match: { path: /late }",
        "reset: { bytes: 10, code: 8 }, match: { path: /upload }",
    ];
    let tarpit = Tarpit::before(&echo_server().await, &rules);
    let client = Client::connect(tarpit.address()).await;
    assert_eq!(client.call("/plain", b"").await.error.unwrap().reason(), Some(Reason::INTERNAL_ERROR));
    let got = client.call("/late", &pattern(400_000)).await;
    assert!(got.body == pattern(300_000) && got.error.unwrap().reason() == Some(Reason::REFUSED_STREAM));
    assert_eq!(client.call("/upload", &pattern(100)).await.error.unwrap().reason(), Some(Reason::CANCEL));
    assert_eq!(client.call("/", b"still open").await.body, b"still open");
    assert_eq!(tarpit.metric("requests_total outcome=injected"), 3.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fault_on_the_connection_takes_every_stream() {
    let upstream = echo_server().await;
    for fault in [
        "reset: { scope: connection }",
        "reset: { scope: connection, code: ENHANCE_YOUR_CALM }",
        "close: request",
        "corrupt: framing",
    ] {
        let tarpit = Tarpit::before(
            &upstream,
            &["hang: request, match: { path: /held }", &format!("{fault}, match: {{ path: / }}")],
        );
        let client = Client::connect(tarpit.address()).await;
        let bystander = client.start("/held", "text/plain", b"").await;
        tarpit.wait_for("faults_active", 1);
        assert!(client.call("/", b"").await.error.is_some_and(|error| !error.is_reset()), "{fault}");
        assert!(finish(bystander).await.error.is_some(), "{fault}");
        tarpit.wait_for("requests_total outcome=injected", 2);
        if fault.contains("code") {
            let refusal = client.0.clone().ready().await.unwrap_err();
            assert!(refusal.is_go_away() && refusal.reason() == Some(Reason::ENHANCE_YOUR_CALM), "{refusal:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_hang_of_the_connection_silences_pings() {
    let tarpit =
        Tarpit::before(&echo_server().await, &["hang: request, first: 1", "hang: { scope: connection }, every: 2"]);
    let mut client = Client::connect(tarpit.address()).await;
    let first = client.start("/", "text/plain", b"a").await;
    tarpit.wait_for("faults_active", 1);
    timeout(PATIENCE, client.1.ping(Ping::opaque())).await.unwrap().unwrap();
    let second = client.start("/", "text/plain", b"b").await;
    tarpit.wait_for("faults_active", 2);
    tokio::time::sleep(ms(100)).await;
    let mut pong = Box::pin(client.1.ping(Ping::opaque()));
    assert!(timeout(ms(200), &mut pong).await.is_err());
    tarpit.set_rules(&[]);
    timeout(PATIENCE, pong).await.unwrap().unwrap();
    assert_eq!([finish(first).await.body, finish(second).await.body], [b"a", b"b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_calls_get_statuses_and_are_counted_by_them() {
    let rules = [
        "respond: { grpc_status: unavailable, body: 100% down }, match: { grpc: shop.Cart/Add }",
        "respond: { grpc_status: 10, at: response, messages: 2 }, match: { grpc: shop.Feed }",
    ];
    let tarpit = Tarpit::before(&echo_server().await, &rules);
    let client = Client::connect(tarpit.address()).await;
    let messages = b"\0\0\0\0\x02hi".repeat(3);
    let call = async |path| finish(client.start(path, "application/grpc", &messages).await).await;
    let refused = call("/shop.Cart/Add").await;
    assert!(refused.headers["grpc-status"] == "14" && refused.headers["grpc-message"] == "100%25 down");
    let cut = call("/shop.Feed/Watch").await;
    assert!(cut.body == messages[..14] && cut.trailers["grpc-status"] == "10");
    assert!(call("/shop.Cart/List").await.body == messages && client.call("/shop.Cart/Add", b"x").await.body == b"x");
    for series in ["outcome=injected code=UNAVAILABLE", "outcome=injected code=ABORTED", "outcome=forwarded code=OK"] {
        tarpit.wait_for(&format!("requests_total {series}"), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drip_of_tiny_frames_into_a_held_stream_kills_nothing() {
    let dripping = Tarpit::before(&echo_server().await, &["drip: { size: 1B, gap: 1us }"]);
    let tarpit = Tarpit::before(&format!("h2c://{}", dripping.address()), &["hang: response"]);
    let response = Client::connect(tarpit.address()).await.start("/", "text/plain", &pattern(20_000)).await;
    dripping.wait_for("requests_total", 1);
    tarpit.set_rules(&[]);
    assert!(finish(response).await.body == pattern(20_000));
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_that_an_http1_upstream_does_not_read_block_no_others() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &["respond: { status: 200, bytes: 1MB }, match: { path: /last }"]);
    let (client, mut stalled) = (Client::connect(tarpit.address()).await, Vec::new());
    for _ in 0..40 {
        stalled.push((client.start("/", "text/plain", &vec![0; 8_000_000]).await, origin.accept()));
    }
    eventually("more than the first window is parked", || tarpit.metric("buffered_bytes") > f64::from(4 << 20));
    let last = client.start("/last", "text/plain", &pattern(2_000_000)).await;
    let mut server = origin.accept();
    server.take(1_000_000);
    assert!(finish(last).await.headers.contains_key("x-tarpit-fault"));
}

/// An upstream that the test plays frame by frame.
struct Frames(Peer);

impl Frames {
    const HEADERS: u8 = 1;
    const PING: u8 = 6;

    fn accept(origin: &Origin) -> Frames {
        let mut frames = Frames(origin.accept());
        frames.0.take(24);
        frames.send(4, 0, 0, b"");
        frames
    }

    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.0.send(
            [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat(),
        );
    }

    /// Skips to the next frame of this kind, and returns its stream and payload.
    fn next(&mut self, kind: u8) -> (u32, Vec<u8>) {
        loop {
            let head = self.0.take(9);
            let payload = self.0.take(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize);
            if head[3] == kind {
                return (u32::from_be_bytes(head[5..].try_into().unwrap()), payload);
            }
        }
    }

    fn answer_200(&mut self, stream: u32) {
        self.send(Frames::HEADERS, 5, stream, b"\x88");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ping_is_answered_only_once_the_upstream_has_answered_one() {
    let origin = Origin::manual();
    let tarpit = Tarpit::before(&format!("h2c://{}", origin.address), &[]);
    let mut client = Client::connect(tarpit.address()).await;
    let _call = client.start("/", "text/plain", b"").await;
    let mut server = Frames::accept(&origin);
    server.next(Frames::HEADERS);
    let mut pong = std::pin::pin!(client.1.ping(Ping::opaque()));
    assert!(timeout(ms(200), &mut pong).await.is_err());
    let (_, payload) = server.next(Frames::PING);
    server.send(Frames::PING, 1, 0, &payload);
    timeout(PATIENCE, pong).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_loses_only_the_calls_that_the_old_server_took() {
    let origin = Origin::manual();
    let tarpit = Tarpit::before(&format!("h2c://{}", origin.address), &[]);
    let client = Client::connect(tarpit.address()).await;
    let taken = client.start("/", "application/grpc", b"").await;
    let mut old = Frames::accept(&origin);
    let (last, _) = old.next(Frames::HEADERS);
    let turned_away = client.start("/", "text/plain", b"body").await;
    old.next(Frames::HEADERS);
    old.send(7, 0, 0, &[last.to_be_bytes(), [0; 4]].concat());

    let mut new = Frames::accept(&origin);
    let (stream, body) = new.next(0);
    assert_eq!(body, b"body");
    drop(old);
    assert_eq!(finish(taken).await.headers["grpc-status"], "14");
    new.answer_200(stream);
    assert!(finish(turned_away).await.error.is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_is_not_reused_after_a_pause_that_the_upstream_is_not_known_to_allow() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let (client, mut servers) = (Client::connect(tarpit.address()).await, Vec::new());
    for _ in 0..2 {
        let call = client.start("/", "text/plain", b"").await;
        servers.push_mut(origin.accept()).expect("POST").send("HTTP/1.1 204 No\r\nContent-Length: 2\r\n\r\n");
        assert!(finish(call).await.error.is_none());
        tokio::time::sleep(ms(100)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn held_answers_that_fill_the_buffer_block_no_other_stream() {
    let rules = ["hang: response, match: { path: /held }"];
    let tarpit = Tarpit::with_flags(&echo_server().await, &rules, &["--max-buffer", "64KiB"]);
    let (client, mut held) = (Client::connect(tarpit.address()).await, Vec::new());
    for _ in 0..8 {
        held.push(client.start("/held", "text/plain", &pattern(1_000_000)).await);
    }
    tarpit.wait_for("faults_active", 8);
    assert!(client.call("/", &pattern(200_000)).await.body == pattern(200_000));
    tarpit.set_rules(&[]);
    assert!(
        futures_util::future::join_all(held.into_iter().map(finish))
            .await
            .iter()
            .all(|got| got.body.len() == 1_000_000)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_download_gets_a_wide_window_and_padding_is_granted_back() {
    let origin = Origin::manual();
    let tarpit = Tarpit::before(&format!("h2c://{}", origin.address), &[]);
    let mut caller = tarpit.connect();
    caller.ask("/");
    let mut server = Frames::accept(&origin);
    assert!(server.next(4).1.chunks(6).any(|setting| setting == [0, 4, 0, 0, 255, 255]));
    server.next(Frames::HEADERS);
    assert_eq!(server.next(8), (1, ((16 << 20) - 65_535_u32).to_be_bytes().to_vec()));
    server.send(Frames::HEADERS, 4, 1, b"\x88");
    for byte in b"\0\0\x05\0\x08\0\0\0\x01\x02ok\0\0" {
        server.0.send([*byte]);
    }
    assert_eq!(server.next(8), (1, vec![0, 0, 0, 3]));
    caller.head();
    caller.expect("2\r\nok\r\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_timeout_fires_although_the_stream_is_not_read_and_a_refused_target_is_counted() {
    let origin = Origin::http();
    let tarpit = Tarpit::with_file(
        &format!("proxies: {{ p: {{ listen: 0, upstream: '{}', guards: [{{ timeout: 1s }}] }} }}", origin.address),
        &[],
    );
    let client = Client::connect(tarpit.address()).await;
    let _unread = client.start("/size/1000000", "text/plain", b"").await;
    tarpit.wait_for("requests_total outcome=guarded", 1);

    let mut raw = Frames(tarpit.connect());
    raw.0.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    raw.send(4, 0, 0, b"");
    raw.send(Frames::HEADERS, 5, 1, b"\x82\x86\x04\x02/<\x01\x01x");
    tarpit.wait_for("connection_errors_total cause=malformed_request", 1);
}
