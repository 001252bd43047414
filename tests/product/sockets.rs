//! UDP, and Unix sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;

use crate::support::*;

fn udp_pair(rules: &[&str]) -> (Tarpit, UdpSocket, UdpSocket) {
    let [caller, server] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let tarpit = Tarpit::before(&format!("udp://{}", server.local_addr().unwrap()), rules);
    caller.connect(tarpit.address()).unwrap();
    [&caller, &server].iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
    (tarpit, caller, server)
}

fn receive(socket: &UdpSocket) -> (Vec<u8>, std::net::SocketAddr) {
    let mut datagram = vec![0; 65_535];
    let (length, sender) = socket.recv_from(&mut datagram).unwrap();
    (datagram[..length].into(), sender)
}

#[test]
fn datagrams_pass_whole_in_both_directions() {
    let (tarpit, caller, server) = udp_pair(&["delay: { by: 1ms, at: response }"]);
    for datagram in [vec![], pattern(60_000)] {
        caller.send(&datagram).unwrap();
        let (seen, sender) = receive(&server);
        server.send_to(&seen, sender).unwrap();
        assert_eq!(receive(&caller).0, datagram);
    }
    tarpit.wait_for("requests_total outcome=forwarded", 4);
    assert_eq!(tarpit.metric("faults_total"), 2.0);
}

#[test]
fn datagrams_are_lost_and_overtake_each_other() {
    let (tarpit, caller, server) = udp_pair(&["delay: 500ms, first: 1", "discard: request, every: 3"]);
    (1..=4).for_each(|n| assert_eq!(caller.send(&[n]).unwrap(), 1));
    assert_eq!([(); 3].map(|()| receive(&server).0[0]), [2, 4, 1]);
    tarpit.wait_for("requests_total outcome=injected", 1);
}

#[test]
fn an_outage_refuses_datagrams_and_keeps_the_port() {
    let (tarpit, caller, server) = udp_pair(&["outage: refuse"]);
    caller.send(b"a").unwrap();
    assert_eq!(caller.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    tarpit.set_rules(&[]);
    caller.send(b"b").unwrap();
    assert_eq!(receive(&server).0, b"b");
}

#[test]
fn a_unix_socket_can_be_listened_on_and_be_an_upstream() {
    let origin = Origin::http();
    let file = |rules: &str| {
        format!(
            "proxies:\n  p: {{ listen: 0, upstream: 'unix:inner.sock' }}\n  inner: {{ listen: 'unix:inner.sock', upstream: 'tcp://{}', rules: [{rules}] }}",
            origin.address
        )
    };
    let mut tarpit = Tarpit::with_file(&file(""), &[]);
    let (path, body) = (tarpit.path("inner.sock"), pattern(3 << 20));
    assert_eq!(tarpit.connect().post("/", &body).message().body, body);
    assert!(tarpit.reload(&file("{ outage: refuse }")));
    assert_eq!(UnixStream::connect(&path).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(tarpit.connect().get("/").header("x-tarpit-error"), Some("upstream_refused"));
    assert!(tarpit.reload(&file("{ close: { at: response, bytes: 4 } }")));
    let (mut caller, mut answer) = (UnixStream::connect(&path).unwrap(), String::new());
    caller.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    caller.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "HTTP");
    drop(caller);
    tarpit.signal(rustix::process::Signal::TERM);
    assert_eq!((tarpit.wait(), path.exists()), (0, false));
}

#[test]
fn a_file_that_is_not_a_dead_socket_is_never_replaced_and_the_api_names_none() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let listen = format!("unix:{}", file.path().display());
    let (status, _, error) =
        run_to_end(tarpit_command().args(["run", "--listen", &listen, "--upstream", "1", "--", "true"]));
    assert!(status == 2 && error.contains("cannot listen on unix:") && file.path().is_file(), "{error}");
    assert_eq!(
        Tarpit::empty().call("PUT", "/api/proxies/p", r#"{ "listen": 0, "upstream": "unix:/run/a.sock" }"#).0,
        400
    );
}
