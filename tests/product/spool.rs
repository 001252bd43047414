//! The spool: whatever was acknowledged arrives.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Mutex;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::*;

const DOWN: &str = "{ name: down, reset: request }";

fn file(upstream: impl std::fmt::Display, dir: &Path, keys: &str, rules: &str) -> String {
    let guard = format!("{{ spool: {{ dir: '{}', backoff: 10ms, max_backoff: 100ms, {keys} }} }}", dir.display());
    format!("proxies: {{ p: {{ listen: 0, upstream: '{upstream}', rules: [{rules}], guards: [{guard}] }} }}")
}

fn start(origin: &Origin, dir: &Path, keys: &str, rules: &str) -> Tarpit {
    Tarpit::with_file(&file(origin.address, dir, keys, rules), &[])
}

/// Returns the id.
#[track_caller]
fn send(caller: &mut Peer, path: &str, body: &[u8]) -> String {
    let answer = caller.post(path, body).message();
    assert_eq!(answer.word(), "202", "{answer:?}");
    let id = answer.header("x-tarpit-message-id").unwrap();
    assert_eq!(answer.header("location").unwrap(), location(id));
    id.to_owned()
}

fn location(id: &str) -> String {
    format!("/_tarpit/spool/{id}")
}

fn spool(tarpit: &Tarpit, arguments: &[&str]) -> Value {
    let (status, out, error) = tarpit.steer(&[&["spool"], arguments, &["--json"]].concat());
    assert_eq!(status, 0, "{error}");
    serde_json::from_str(&out).unwrap()
}

fn contents(dir: &Path) -> Vec<(std::ffi::OsString, Vec<u8>)> {
    let files = fs::read_dir(dir).unwrap().map(|file| file.unwrap());
    let files: BTreeSet<_> = files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect();
    files.into_iter().collect()
}

#[test]
fn every_try_has_the_same_id_and_the_reply_can_be_fetched() {
    let (origin, dir) = (Origin::manual(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "", "");
    let mut caller = tarpit.connect();
    caller.send(
        "PUT /a?b=1 HTTP/1.1\r\nHost: shop\r\nX-Key: k\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n",
    );
    assert_eq!(caller.message().word(), "100");
    let accepted = caller.send("2\r\nhi\r\n0\r\n\r\n").message();
    let id = accepted.header("x-tarpit-message-id").unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&accepted.body).unwrap()["id"], id);

    let answers = ["", "HTTP/1.1 503 X\r\nConnection: close\r\n\r\n", "HTTP/1.1 409 X\r\nX-Why: late\r\n\r\nno"];
    for (answer, attempt) in answers.into_iter().zip(["1", "2", "3"]) {
        let mut upstream = origin.accept();
        let request = upstream.message();
        assert!(request.head.starts_with("PUT /a?b=1 HTTP/1.1\r\n") && request.body == b"hi", "{request:?}");
        let names = ["host", "x-key", "x-tarpit-message-id", "idempotency-key", "x-tarpit-attempt", "expect"];
        assert_eq!(
            names.map(|name| request.header(name)),
            [Some("shop"), Some("k"), Some(id), Some(id), Some(attempt), None]
        );
        assert_eq!(caller.get(&location(id)).word(), "202");
        upstream.send(answer);
    }
    tarpit.wait_for("spool_depth", 0);
    let reply = caller.get(&location(id));
    assert_eq!((reply.word(), reply.header("x-why"), &reply.body[..]), ("409", Some("late"), &b"no"[..]));
    assert_eq!(
        ["failed", "delivered"].map(|result| tarpit.metric(&format!("spool_deliveries_total result={result}"))),
        [2.0, 1.0]
    );
    // Only the caller's own exchanges are counted.
    assert_eq!((tarpit.metric("requests_total outcome=guarded"), tarpit.metric("requests_total")), (5.0, 5.0));

    for guess in [format!("1-{}", "0".repeat(32)), "1".into(), "../x".into()] {
        assert_eq!(caller.get(&location(&guess)).word(), "404");
    }
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert!(mode(dir.path()) == 0o700 && fs::read_dir(&dir).unwrap().all(|file| mode(&file.unwrap().path()) == 0o600));
}

#[test]
fn acknowledged_messages_outlive_kills_at_random_moments() {
    let (origin, dir, acknowledged) = (Origin::http(), tempdir().unwrap(), Mutex::new(BTreeSet::new()));
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    for round in 0..8 {
        let tarpit = start(&origin, dir.path(), "", "{ reset: response, chance: 30% }");
        let before = acknowledged.lock().unwrap().len();
        std::thread::scope(|threads| {
            for (sender, mut caller) in (0..8).map(|sender| (sender, tarpit.connect())) {
                let acknowledged = &acknowledged;
                threads.spawn(move || {
                    for path in (0..2_000).map(|n| format!("/{round}/{sender}/{n}")) {
                        let Some(answer) = caller.post(&path, &pattern(5_000)).try_message() else { return };
                        assert_eq!(answer.word(), "202");
                        acknowledged.lock().unwrap().insert(path);
                    }
                });
            }
            eventually("some messages", || acknowledged.lock().unwrap().len() > before + 20);
            std::thread::sleep(ms(rng.random_range(0..100)));
            tarpit.signal(Signal::KILL);
        });
    }
    start(&origin, dir.path(), "", "").wait_for("spool_depth", 0);
    assert!(acknowledged.into_inner().unwrap().is_subset(&origin.seen().into_iter().collect()));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_refuses_and_still_delivers_all_that_it_took() {
    use rustix::process::{Resource, Rlimit, prlimit};
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "", DOWN);
    let limit = |bytes| prlimit(Some(tarpit.pid()), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    limit(Some(300_000));
    let (mut caller, mut taken) = (tarpit.connect(), BTreeSet::new());
    for path in (0..200).map(|n| format!("/{n}")) {
        let answer = caller.post(&path, &pattern(9_000)).message();
        assert!(["202", "503"].contains(&answer.word()));
        taken.extend((answer.word() == "202").then_some(path));
    }
    assert!((5..100).contains(&taken.len()), "{}", taken.len());
    // From here on, not even a delivery can be recorded. The log is a file too, so it must fit.
    limit(Some(4_096));
    tarpit.steer(&["clear"]);
    eventually("every message", || origin.seen().len() == taken.len());
    limit(None);
    tarpit.wait_for("spool_depth", 0);
    assert_eq!((origin.seen().len(), origin.seen().into_iter().collect::<BTreeSet<_>>()), (taken.len(), taken));
    send(&mut caller, "/again", b"");
}

#[test]
fn what_does_not_fit_is_refused_and_expiry_makes_room() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "max_size: 25KB, max_body: 10KB, keep: 200ms", DOWN);
    let mut caller = tarpit.connect();
    assert_eq!(caller.post("/", &pattern(10_001)).message().word(), "413");
    let chunked = format!(
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2711\r\n{}\r\n0\r\n\r\n",
        "x".repeat(10_001)
    );
    assert_eq!(caller.send(chunked).message().word(), "413");
    tarpit.connect().send("POST /half HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf");
    let ids = [1, 2].map(|_| send(&mut caller, "/", &pattern(10_000)));
    assert_eq!(caller.post("/", &pattern(10_000)).message().word(), "503");

    tarpit.steer(&["clear"]);
    tarpit.wait_for("spool_size_bytes", 0);
    assert_eq!((caller.get(&location(&ids[0])).word(), origin.seen()), ("404", vec!["/".to_owned(); 2]));
    send(&mut caller, "/", &pattern(10_000));
}

#[test]
fn order_and_concurrency_are_kept() {
    let (origin, dirs) = (Origin::http(), [tempdir().unwrap(), tempdir().unwrap()]);
    let ordered = start(&origin, dirs[0].path(), "ordered: true", "{ reset: request, every: 2 }");
    let paths: Vec<_> = (0..20).map(|n| format!("/{n}")).collect();
    paths.iter().for_each(|path| drop(send(&mut ordered.connect(), path, b"")));
    ordered.wait_for("spool_depth", 0);
    assert_eq!(origin.seen(), paths);

    let bounded = start(&origin, dirs[1].path(), "concurrency: 3", "{ hang: request }");
    paths.iter().for_each(|path| drop(send(&mut bounded.connect(), path, b"")));
    bounded.wait_for("faults_active", 3);
    assert_eq!(
        (bounded.metric("faults_total"), bounded.metric("spool_depth"), bounded.metric("in_flight")),
        (3.0, 20.0, 0.0)
    );
    assert!(bounded.metric("spool_oldest_age_seconds") > 0.0);
}

#[test]
fn a_reply_is_posted_until_it_is_taken() {
    let (origin, receiver, dir) = (Origin::http(), Origin::manual(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), &format!("reply_to: 'http://{}/in?key=sesame'", receiver.address), "");
    let id = send(&mut tarpit.connect(), "/status/201", b"made");
    drop(receiver.accept());
    let mut line = receiver.accept();
    for status in [500, 204] {
        let posted = line.message();
        assert_eq!((posted.word(), &posted.body[..]), ("/in?key=sesame", &b"made"[..]));
        assert_eq!(
            ["x-tarpit-message-id", "x-tarpit-status"].map(|name| posted.header(name)),
            [Some(id.as_str()), Some("201")]
        );
        assert_eq!(tarpit.metric("spool_replies_waiting"), 1.0);
        line.send(format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n"));
    }
    tarpit.wait_for("spool_replies_waiting", 0);
    assert!(origin.seen().len() == 1 && !(tarpit.log() + &tarpit.steer(&["status"]).1).contains("sesame"));
}

#[test]
fn dead_messages_are_kept_shown_without_credentials_retried_and_purged() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "attempts: 2, timeout: 300ms", "{ hang: request }");
    let mut caller = tarpit.connect();
    let head = "POST /pay?key=sesame&sesame HTTP/1.1\r\nHost: a\r\nAuthorization: sesame\r\nX-Sig: sesame\r\nContent-Length: 6";
    let id = caller.send(format!("{head}\r\n\r\nsesame")).message().header("x-tarpit-message-id").unwrap().to_owned();
    let others = ["/b", "/c"].map(|path| send(&mut caller, path, b""));
    tarpit.wait_for("spool_dead_messages", 3);
    assert_eq!(caller.get(&location(&id)).word(), "502");

    let (shown, listed) = (spool(&tarpit, &["show", &id]), tarpit.steer(&["spool", "list", "--state", "dead"]).1);
    assert_eq!((&shown["tries"], &shown["failure"]), (&json!(2), &json!("no answer within 300ms")));
    assert!(listed.contains("POST /pay") && listed.ends_with("Listed: 3 of 3.\n"), "{listed}");
    assert!(!format!("{shown}{listed}{}", tarpit.log()).contains("sesame"));
    assert_eq!(spool(&tarpit, &["show", &id, "--body"])["body"], "sesame");
    assert_eq!(spool(&tarpit, &["list", "--after", "1", "--limit", "1"])["messages"][0]["id"], others[0]);

    assert_eq!(tarpit.call("DELETE", "/api/spool/messages", "").0, 400);
    assert_eq!(spool(&tarpit, &["purge", &others[0]]), json!({ "purged": 1 }));
    tarpit.steer(&["clear"]);
    assert_eq!(spool(&tarpit, &["retry", "--state", "dead"]), json!({ "retried": 2 }));
    eventually("both", || spool(&tarpit, &[])["spools"][0]["delivered"] == 2);
    assert_eq!(
        origin.seen().into_iter().collect::<BTreeSet<_>>(),
        ["/c".into(), "/pay?key=sesame&sesame".into()].into()
    );
    assert_eq!(tarpit.steer(&["spool", "retry", &id]).0, 2);
}

#[test]
fn the_commands_of_the_manual_work() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "attempts: 1", "{ respond: 503 }");
    let id = send(&mut tarpit.connect(), "/a", b"");
    tarpit.wait_for("spool_dead_messages", 1);
    assert!(tarpit.steer(&["status"]).1.contains("ran out of tries or time (1)"));
    for command in include_str!("../../docs/spool.md").lines().filter(|line| line.starts_with("tarpit spool")) {
        let command = command.replace("ID", &id);
        let (status, _, error) = tarpit.steer(&command.split(' ').skip(1).collect::<Vec<_>>());
        assert_eq!(status, 0, "{command}: {error}");
    }
    assert_eq!(tarpit.connect().get(&location(&id)).word(), "404");
}

#[test]
fn a_changed_file_neither_redirects_nor_loses_messages() {
    let ([old, new], dir) = ([Origin::http(), Origin::http()], tempdir().unwrap());
    let tarpit = start(&old, dir.path(), "", DOWN);
    send(&mut tarpit.connect(), "/for-old", b"");
    let mut uploading = tarpit.connect();
    uploading.send("POST /late HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n");
    tarpit.wait_for("in_flight", 1);

    assert!(tarpit.reload(&format!("proxies: {{ p: {{ listen: 0, upstream: '{}' }} }}", new.address)));
    assert_eq!(uploading.send("x").message().word(), "503");
    let removed = "was removed while messages were waiting (1)";
    assert!(tarpit.steer(&["status"]).1.contains(removed));
    eventually("the warning", || tarpit.log().contains(removed));

    assert!(tarpit.reload(&file(new.address, dir.path(), "", "")));
    send(&mut tarpit.connect(), "/for-new", b"");
    tarpit.wait_for("spool_deliveries_total result=delivered", 1);
    let status = tarpit.steer(&["status"]).1;
    assert!(status.contains("stored for another upstream") && !status.contains(removed), "{status}");
    assert_eq!((tarpit.metric("spool_stranded_messages"), new.seen()), (1.0, vec!["/for-new".to_owned()]));

    assert_eq!(spool(&tarpit, &["purge", "--state", "waiting"]), json!({ "purged": 0 }));
    assert_eq!(tarpit.steer(&["spool", "retry", "--state", "stranded"]).0, 2);

    assert!(tarpit.reload(&file(old.address, dir.path(), "", "")));
    eventually("the old upstream's message", || old.seen().contains(&"/for-old".to_owned()));
}

#[test]
fn a_reply_is_not_posted_to_a_new_address_by_itself() {
    let (origin, new, dir) = (Origin::http(), Origin::http(), tempdir().unwrap());
    let old = Origin::manual();
    let tarpit = start(&origin, dir.path(), &format!("reply_to: 'http://{}/', timeout: 200ms", old.address), "");
    send(&mut tarpit.connect(), "/", b"");
    tarpit.wait_for("spool_replies_waiting", 1);
    assert!(tarpit.reload(&file(origin.address, dir.path(), &format!("reply_to: 'http://{}/'", new.address), "")));
    assert_eq!((tarpit.metric("spool_stranded_messages"), new.seen().len()), (1.0, 0));
    spool(&tarpit, &["retry", "--state", "stranded", "--redirect"]);
    eventually("the reply", || new.seen().len() == 1);
}

#[test]
fn messages_that_always_fail_hold_up_no_others() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "concurrency: 2", "");
    let mut caller = tarpit.connect();
    (0..200).for_each(|_| drop(send(&mut caller, "/status/500", b"")));
    send(&mut caller, "/good", b"");
    eventually("the good one", || origin.seen().contains(&"/good".to_owned()));
}

#[test]
fn nothing_is_acknowledged_into_a_deleted_store() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let tarpit = start(&origin, dir.path(), "", "");
    send(&mut tarpit.connect(), "/", b"");
    fs::remove_dir_all(&dir).unwrap();
    assert_eq!(tarpit.connect().post("/", b"").message().word(), "503");
    assert!(tarpit.steer(&["status"]).1.contains("its files were deleted"));
}

#[test]
fn the_api_cannot_make_a_spool() {
    let tarpit = Tarpit::before("1", &[]);
    let guards = r#""guards": [{ "spool": "anywhere" }]"#;
    for (path, keys) in
        [("/api/proxies/q", r#""listen": 0, "upstream": 1"#), ("/api/proxies/p/leases/a", r#""for": "1s""#)]
    {
        assert_eq!(tarpit.call("PUT", path, &format!("{{ {keys}, {guards} }}")).0, 400);
    }
}

#[test]
fn a_locked_newer_or_damaged_store_is_refused_and_left_alone() {
    let (origin, dir) = (Origin::http(), tempdir().unwrap());
    let refusal = |cause: &str| {
        let before = contents(dir.path());
        let mut second = start(&origin, dir.path(), "", "");
        assert!(second.wait() == 2 && second.log().contains(cause), "{cause}: {}", second.log());
        assert!(contents(dir.path()) == before, "{cause}");
    };
    let mut first = start(&origin, dir.path(), "", "{ hang: request }");
    send(&mut first.connect(), "/", b"precious");
    refusal("locked by another tarpit");
    first.signal(Signal::KILL);
    first.wait_until_gone();
    let (path, log) = (dir.path().join("spool.db"), dir.path().join("spool.db-wal"));
    let with_log = fs::read(&path).unwrap();
    fs::write(&path, "not a database, and long enough to be read as one".repeat(200)).unwrap();
    refusal("damaged");
    fs::remove_file(&path).unwrap();
    refusal("but no spool.db");
    fs::write(&path, with_log).unwrap();
    assert!(
        run_to_end(tarpit_command().args(["spool", "list", "--dir"]).arg(dir.path())).1.contains("1 of 1")
            && !log.exists()
    );

    let whole = fs::read(&path).unwrap();
    let changed = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    let body_at = whole.windows(8).position(|bytes| bytes == b"precious").unwrap();
    // The last byte of SQLite's `user_version`.
    let cases = [
        (changed(63, 2), "newer tarpit"),
        (changed(body_at, b'P'), "checksum"),
        (whole[..9_000].to_vec(), "damaged"),
        (Vec::new(), "empty"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        refusal(cause);
    }
}

/// The fixture was written by the release that introduced its format, and must never be made again.
#[test]
fn a_store_of_format_1_opens_whole() {
    let (origin, dir) = (Origin::manual(), tempdir().unwrap());
    fs::write(dir.path().join("spool.db"), include_bytes!("fixtures/spool-format-1.db")).unwrap();
    let offline = |arguments: &[&str]| -> Value {
        serde_json::from_str(
            &run_to_end(tarpit_command().args(["spool", "--json", "--dir"]).arg(dir.path()).args(arguments)).1,
        )
        .unwrap()
    };
    let listed = offline(&["list"]);
    let read = |message: &Value| {
        let shown = offline(&["show", "--body", message["id"].as_str().unwrap()]);
        ["state", "request", "body"].map(|key| shown[key].as_str().unwrap().to_owned()).join(", ")
    };
    assert_eq!(
        listed["messages"].as_array().unwrap().iter().map(read).collect::<Vec<_>>(),
        [
            "delivered, POST /delivered, reply to one",
            "dead, POST /unposted, reply to two",
            "dead, POST /dead, three",
            "replying, POST /replying, reply to four",
            "waiting, PUT /waiting, five é",
        ]
    );
    let tarpit = start(&origin, dir.path(), "", "");
    assert_eq!(spool(&tarpit, &["retry", "--state", "stranded", "--redirect"]), json!({ "retried": 2 }));
    let request = origin.accept().message();
    assert_eq!((request.word(), &request.body[..]), ("/waiting?q=1", "five é".as_bytes()));
    assert_eq!(
        (request.header("x-note"), request.header("x-tarpit-message-id")),
        (Some("é"), listed["messages"][4]["id"].as_str())
    );
}

#[test]
fn each_variant_has_a_fresh_store_and_leaves_none() {
    let text = "
services: { a: { routes: { /x: [] }, rules: [{ respond: 503 }], guards: [{ spool: queue }] } }
load: { l: { to: a/x, users: 5, think: 1h } }
phases: [{ name: only, for: 1s }]
variants: { one: {}, two: {} }
expect: [{ success: 100% }, { guard: spool, backlog: 5, dead: 0 }]
";
    let ran = crate::experiments::finish(crate::experiments::start(text, &[]));
    assert!(ran.status == 0 && !ran.tarpit.path("queue").exists() && !ran.tarpit.log().contains("WARN"), "{}", ran.out);
}
