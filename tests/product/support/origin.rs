//! An upstream for tests: one that a test plays by hand, or one that serves by itself.

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::{
    Receiver, {self},
};
use std::sync::{Arc, Mutex};
use std::thread;

use super::{PATIENCE, Peer, ms, pattern};

pub struct Origin {
    pub address: SocketAddr,
    arrivals: Mutex<Receiver<Peer>>,
    targets: Arc<Mutex<Vec<String>>>,
}

impl Origin {
    /// The test takes each connection with [`Origin::accept`].
    pub fn manual() -> Origin {
        Origin::start("127.0.0.1:0", None)
    }

    pub fn echo() -> Origin {
        Origin::start("127.0.0.1:0", Some(|peer, _| drop(std::io::copy(&mut peer.stream(), &mut peer.stream()))))
    }

    /// Accepts an upgrade, and then echoes.
    pub fn upgrading() -> Origin {
        let serve: Serve = |mut peer, _| {
            peer.head();
            peer.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
            let _ = std::io::copy(&mut peer.stream(), &mut peer.stream());
        };
        Origin::start("127.0.0.1:0", Some(serve))
    }

    /// Answers `/size/N` with N bytes, `/status/N` with that status, `/sleep/N` after N ms, and else with the
    /// request's body or, if that is empty, `ok`.
    pub fn http() -> Origin {
        Origin::http_on("127.0.0.1:0")
    }

    pub fn http_on(address: &str) -> Origin {
        Origin::start(address, Some(serve_http))
    }

    pub fn accept(&self) -> Peer {
        self.arrivals.lock().unwrap().recv_timeout(PATIENCE).expect("a connection")
    }

    pub fn has_no_caller(&self) -> bool {
        self.arrivals.lock().unwrap().recv_timeout(ms(100)).is_err()
    }

    /// The targets of the whole requests seen so far.
    pub fn seen(&self) -> Vec<String> {
        self.targets.lock().unwrap().clone()
    }

    fn start(address: &str, serve: Option<Serve>) -> Origin {
        let listener = TcpListener::bind(address).unwrap();
        socket2::SockRef::from(&listener).listen(4_096).unwrap();
        let ((arrived, arrivals), targets) = (mpsc::channel(), Arc::<Mutex<_>>::default());
        let origin =
            Origin { address: listener.local_addr().unwrap(), arrivals: arrivals.into(), targets: targets.clone() };
        thread::spawn(move || {
            for peer in listener.incoming().flatten().map(Peer::new) {
                let targets = targets.clone();
                match serve {
                    Some(serve) => drop(thread::spawn(move || serve(peer, &targets))),
                    None => drop(arrived.send(peer)),
                }
            }
        });
        origin
    }
}

type Serve = fn(Peer, &Mutex<Vec<String>>);

fn serve_http(mut peer: Peer, targets: &Mutex<Vec<String>>) {
    while let Some(request) = peer.try_message() {
        let target = request.word().to_owned();
        targets.lock().unwrap().push(target.clone());
        let number = |prefix: &str| target.strip_prefix(prefix).map(|number| number.parse::<usize>().unwrap());
        thread::sleep(ms(number("/sleep/").unwrap_or(0) as u64));
        let body =
            number("/size/").map_or(if request.body.is_empty() { b"ok".to_vec() } else { request.body }, pattern);
        let head =
            format!("HTTP/1.1 {} X\r\nContent-Length: {}\r\n\r\n", number("/status/").unwrap_or(200), body.len());
        peer.send([head.as_bytes(), &body].concat());
    }
}
