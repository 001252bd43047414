//! Random traffic, rules, reloads and departures through every protocol. Whatever happens, bytes that no fault touched
//! arrive intact and in order, every exchange is counted once, and nothing is left behind.
//!
//! `ROUNDS=100 cargo test --test product property` runs longer, and `SEED` chooses the first round.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rand::prelude::*;
use rand::rngs::Xoshiro256PlusPlus as Random;
use serde_json::Value;

use crate::http2::{Client, finish};
use crate::support::*;

const CALLS: usize = 25;
/// These only ever slow bytes down.
const GENTLE: [&str; 9] = [
    "delay: { min: 0ms, max: 5ms }",
    "delay: { by: 2ms, at: response, bytes: 100 }",
    "delay: { by: 1ms, at: accept }",
    "hang: request",
    "hang: { at: response, bytes: 10 }",
    "throttle: 20MB/s",
    "throttle: { rate: 50MB/s, at: request, shared: true }",
    "drip: { size: 20KB, gap: 1ms }",
    "starve: { workers: 2, hold: 1ms }",
];
/// These end an exchange, and get only those that are marked for it.
const FATAL: [&str; 6] = [
    "reset: request",
    "reset: { at: response, bytes: 50 }",
    "close: { at: request, bytes: 10 }",
    "close: { at: response, bytes: 1KB }",
    "respond: 503",
    "corrupt: framing",
];
const GUARDS: [&str; 4] =
    ["", "{ timeout: 1m }", "{ bulkhead: { max: 2, queue: 1000 } }", "{ timeout: { idle: 1m } }, { retry: 2 }"];
/// `web` leads to HTTP/1, `h2` to HTTP/2, `secure` from TLS to TLS, and `socket` to an upgrade.
const HTTP: [&str; 4] = ["web", "h2", "secure", "socket"];

/// Each request's path, and whether an answer to it began.
type Asked = Mutex<HashMap<String, bool>>;

fn rules(rng: &mut Random, fatal: &[&str], marked: &str) -> String {
    let gentle: Vec<_> =
        (0..rng.random_range(0..4)).map(|_| format!("{{ {}, chance: 40% }}", GENTLE.choose(rng).unwrap())).collect();
    let mut rules = gentle;
    rules.extend(fatal.choose(rng).map(|fault| format!("{{ {fault}, chance: 60%{marked} }}")));
    rules.shuffle(rng);
    rules.join(", ")
}

fn file(upstreams: &[String; 6], rng: &mut Random) -> String {
    let mut text = "proxies:\n".to_owned();
    for (name, upstream) in HTTP.iter().chain(&["raw", "doomed"]).zip(upstreams) {
        let (rules, guards) = match *name {
            "raw" => (rules(rng, &[], ""), ""),
            "doomed" => (rules(rng, &FATAL[..4], ""), ""),
            _ => (rules(rng, &FATAL, ", match: { path: /doomed/** }"), *GUARDS.choose(rng).unwrap()),
        };
        let tls = if *name == "secure" { "tls: auto, upstream_tls: { verify: false }," } else { "" };
        text +=
            &format!("  {name}: {{ listen: 0, {tls} upstream: '{upstream}', rules: [{rules}], guards: [{guards}] }}\n");
    }
    text
}

fn bytes(rng: &mut Random) -> Vec<u8> {
    let mut bytes = vec![0; *[1, 100, 3_000, 70_000, 400_000].choose(rng).unwrap() + rng.random_range(0..50)];
    rng.fill_bytes(&mut bytes);
    bytes
}

/// The path, and whether the caller is to leave without its answer.
fn next_call(rng: &mut Random, asked: &Asked) -> (String, bool) {
    let path = format!("/{}/{}", if rng.random_bool(0.25) { "doomed" } else { "safe" }, rng.next_u64());
    asked.lock().unwrap().insert(path.clone(), false);
    (path, rng.random_bool(0.15))
}

fn leave(peer: Peer, rng: &mut Random) {
    std::thread::sleep(ms(rng.random_range(0..3)));
    if rng.random() {
        peer.reset();
    }
}

fn call_http1(address: SocketAddr, rng: &mut Random, asked: &Asked) {
    let mut kept = None;
    for _ in 0..CALLS {
        let ((path, leaves), body) = (next_call(rng, asked), bytes(rng));
        let mut peer = kept.take().unwrap_or_else(|| Peer::connect(address));
        if rng.random() {
            peer.post(&path, &body);
        } else {
            peer.send(format!("PUT {path} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"));
            body.chunks(9_000).for_each(|piece| {
                _ = peer.send([format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat())
            });
            peer.send("0\r\n\r\n");
        }
        if leaves {
            leave(peer, rng);
            continue;
        }
        let answer = peer.try_message();
        asked.lock().unwrap().insert(path.clone(), answer.is_some());
        let is_whole = answer.as_ref().is_some_and(|answer| answer.word() == "200" && answer.body == body);
        if path.starts_with("/safe") {
            assert!(is_whole, "{path}: {:?}", answer.map(|answer| answer.head));
            kept = Some(peer);
        } else {
            assert!(is_whole || answer.is_none_or(|answer| answer.header("x-tarpit-fault").is_some()), "{path}");
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn call_http2(address: SocketAddr, rng: &mut Random, asked: &Asked) {
    let shared = Client::connect(address).await;
    for _ in 0..CALLS / 5 {
        let mut streams = Vec::new();
        for _ in 0..5 {
            let ((path, leaves), body) = (next_call(rng, asked), bytes(rng));
            // A fatal fault may take its whole connection.
            let own = if path.starts_with("/safe") { None } else { Some(Client::connect(address).await) };
            let response = own.as_ref().unwrap_or(&shared).start(&path, "text/plain", &body).await;
            streams.push((own, tokio::spawn(finish(response)), path, body, leaves));
        }
        for (_own, stream, path, body, leaves) in streams {
            if leaves {
                stream.abort();
                continue;
            }
            let got = stream.await.unwrap();
            asked.lock().unwrap().insert(path.clone(), !got.headers.is_empty());
            let is_whole = got.error.is_none() && got.body == body;
            assert!(
                is_whole || (path.starts_with("/doomed") && body.starts_with(&got.body)),
                "{path}: {:?}",
                got.error
            );
        }
    }
}

/// Through an echo. Where faults may end the connection, what does come back is still the start of what was sent.
fn call_stream(address: SocketAddr, rng: &mut Random, upgrades: Option<&Asked>, may_end: bool) {
    for _ in 0..CALLS / 5 {
        let mut peer = Peer::connect(address);
        if let Some(asked) = upgrades {
            let path = format!("/safe/{}", rng.next_u64());
            peer.send(format!("GET {path} HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"));
            assert_eq!(peer.head().unwrap().word(), "101");
            asked.lock().unwrap().insert(path, true);
        }
        for _ in 0..5 {
            let (sent, mut echoed) = (bytes(rng), Vec::new());
            peer.send(&sent);
            if rng.random_bool(0.1) {
                break;
            }
            let _ = std::io::Read::read_to_end(&mut std::io::Read::take(peer.stream(), sent.len() as u64), &mut echoed);
            assert!(sent.starts_with(&echoed) && (may_end || echoed == sent), "{} of {}", echoed.len(), sent.len());
        }
        leave(peer, rng);
    }
}

/// Changes the file and the API's rules until `is_done`. Every change releases what a hang holds, sooner or later.
fn churn(tarpit: &Tarpit, upstreams: &[String; 6], rng: &mut Random, is_done: &AtomicBool) {
    while !is_done.load(Relaxed) {
        std::fs::write(tarpit.path("next"), file(upstreams, rng)).unwrap();
        assert!(tarpit.after_reload(|| {
            std::fs::rename(tarpit.path("next"), tarpit.path("rules.yaml")).unwrap();
            tarpit.signal(rustix::process::Signal::HUP);
        }));
        let path = format!("/api/proxies/{}/rules/extra", HTTP.choose(rng).unwrap());
        assert_eq!(tarpit.call("PUT", &path, r#"{ "hang": "response", "every": 2 }"#).0, 200);
        std::thread::sleep(ms(rng.random_range(0..20)));
        assert_eq!(tarpit.call("DELETE", if rng.random() { &path } else { "/api/rules" }, "").0, 200);
    }
}

fn round(seed: u64) {
    let (origin, echo, switching, state) =
        (Origin::http(), Origin::echo(), Origin::upgrading(), tempfile::tempdir().unwrap());
    let flags = ["--state-dir", state.path().to_str().unwrap(), "--log-format", "json", "--log-exchanges"];
    // Tarpits without rules give the HTTP/1 origin its HTTP/2 and its TLS, and the callers their TLS.
    let back = format!(
        "proxies: {{ p: {{ listen: 0, upstream: '{0}' }}, tls: {{ listen: 0, upstream: '{0}', tls: auto }} }}",
        origin.address
    );
    let back = Tarpit::with_file(&back, &flags[..2]);
    let (h2c, https, tcp) = (
        format!("h2c://{}", back.address()),
        format!("https://{}", back.address_at("/proxies/tls")),
        format!("tcp://{}", echo.address),
    );
    let upstreams = [origin.address.to_string(), h2c, https, switching.address.to_string(), tcp.clone(), tcp];
    let tarpit = Tarpit::with_file(&file(&upstreams, &mut Random::seed_from_u64(seed)), &flags);
    let at = |name: &str| tarpit.address_at(&format!("/proxies/{name}"));
    let front = format!(
        "proxies: {{ p: {{ listen: 0, upstream: 'tls://{}', upstream_tls: {{ verify: false }} }} }}",
        at("secure")
    );
    let front = Tarpit::with_file(&front, &[]);
    let at_rest = tarpit.descriptors();

    let (asked, is_done) = (&Asked::default(), &AtomicBool::new(false));
    let mut generators = (0..).map(|n| Random::seed_from_u64(seed << 8 | n));
    std::thread::scope(|threads| {
        let (mut rng, tarpit, upstreams) = (generators.next().unwrap(), &tarpit, &upstreams);
        threads.spawn(move || churn(tarpit, upstreams, &mut rng, is_done));
        let mut callers = Vec::new();
        for (address, call) in [at("web"), at("h2"), front.address()]
            .into_iter()
            .flat_map(|address| [call_http1, call_http2].map(|call| (address, call)))
        {
            let mut rng = generators.next().unwrap();
            callers.push(threads.spawn(move || call(address, &mut rng, asked)));
        }
        for (address, upgrades, may_end) in
            [(at("socket"), Some(asked), false), (at("raw"), None, false), (at("doomed"), None, true)]
        {
            let mut rng = generators.next().unwrap();
            callers.push(threads.spawn(move || call_stream(address, &mut rng, upgrades, may_end)));
        }
        let failures = callers.into_iter().filter_map(|caller| caller.join().err()).count();
        is_done.store(true, Relaxed);
        assert_eq!(failures, 0, "with SEED={seed}");
    });
    tarpit.call("DELETE", "/api/rules", "");
    tarpit.wait_until_empty();
    eventually("the descriptors to be back", || tarpit.descriptors() <= at_rest);

    let logged = || -> Vec<Value> {
        let lines = tarpit.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>();
        lines.into_iter().filter(|line| line["message"] == "exchange").collect()
    };
    eventually("a line for each exchange that was counted", || {
        logged().len() as f64 == tarpit.metric("requests_total")
    });
    assert_eq!(tarpit.metric("requests_total"), tarpit.metric("request_duration_seconds_count"));
    let logged = logged();
    for (path, was_answered) in asked.lock().unwrap().iter() {
        // One whose caller left at once may never have been read.
        let count = logged.iter().filter(|line| line["path"] == **path).count();
        assert!(count == 1 || (count == 0 && !was_answered), "{path} was counted {count} times with SEED={seed}");
    }
    assert!(tarpit.metric("faults_total") > 0.0);
}

#[test]
fn nothing_is_harmed_miscounted_or_left_behind() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    (number("SEED", 0)..).take(number("ROUNDS", 2) as usize).for_each(round);
}
