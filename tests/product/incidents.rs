//! The files in `rules/` do what they say.

use crate::support::*;

/// Runs the file before `origin`, with its long times shortened.
fn run(name: &str, origin: &Origin, shortened: &[(&str, &str)]) -> Tarpit {
    let text = std::fs::read_to_string(format!("{}/rules/{name}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let text = regex::Regex::new(r"listen: \d+").unwrap().replace(&text, "listen: 0");
    let text = regex::Regex::new(r"localhost:\d+").unwrap().replace(&text, origin.address.to_string());
    let text = shortened.iter().fold(text.replace(&format!("  {name}:"), "  p:"), |text, (long, short)| {
        assert!(text.contains(long));
        text.replace(long, short)
    });
    Tarpit::with_file(&text, &["--seed", "1"])
}

#[test]
fn the_folder_runs_as_a_whole() {
    let (status, out, _) = run_to_end(tarpit_command().args(["check", concat!(env!("CARGO_MANIFEST_DIR"), "/rules")]));
    assert_eq!(
        (status, out.matches(" -> ").count()),
        (0, 14),
        "each file needs a test below, or in tests/real/ if it needs a real server"
    );
}

#[test]
fn slow_dependency() {
    let tarpit = run("slow-dependency", &Origin::http(), &[]);
    assert!(timed(|| tarpit.connect().get("/")).1 >= ms(2_000));
}

#[test]
fn tail_latency() {
    let tarpit = run("tail-latency", &Origin::http(), &[]);
    let mut callers: Vec<_> = (0..200).map(|_| tarpit.connect()).collect();
    callers.iter_mut().for_each(|caller| _ = caller.ask("/"));
    callers.iter_mut().for_each(|caller| _ = caller.message());
    let within = |seconds| tarpit.metric(&format!("request_duration_seconds_bucket le={seconds}"));
    assert!(within("0.01") < 100.0 && within("0.25") < 195.0 && within("2.5") > 190.0);
}

#[test]
fn one_hang_in_a_hundred() {
    let tarpit = run("one-hang-in-a-hundred", &Origin::http(), &[]);
    let mut caller = tarpit.connect();
    (0..99).for_each(|_| assert_eq!(caller.get("/").body, b"ok"));
    assert!(caller.ask("/").is_silent());
}

#[test]
fn flapping() {
    let tarpit = run("flapping", &Origin::http(), &[("for: 5s", "for: 100ms"), ("repeat: 15s", "repeat: 300ms")]);
    for status in ["503", "200", "503", "200"] {
        eventually(status, || tarpit.connect().get("/").word() == status);
    }
}

#[test]
fn lost_reply() {
    let origin = Origin::http();
    let tarpit = run("lost-reply", &origin, &[]);
    assert_eq!(tarpit.connect().post("/", b"a").message().body, b"a");
    assert_eq!(tarpit.connect().post("/", b"b").rest(), (Vec::new(), Ended::Reset));
    assert_eq!(origin.seen().len(), 2);
}

#[test]
fn truncated_download() {
    let tarpit = run("truncated-download", &Origin::http(), &[]);
    let mut caller = tarpit.connect();
    caller.ask("/size/100000").head();
    assert!(caller.rest() == (pattern(65_536), Ended::Fin));
}

#[test]
fn hung_database() {
    let tarpit = run("hung-database", &Origin::echo(), &[("start: 10s", "start: 300ms")]);
    let mut pooled = tarpit.connect();
    tarpit.wait_for("rule_armed", 1);
    assert!(pooled.send("select 1").is_silent());
    assert_eq!(tarpit.metric("in_flight"), 1.0);
}

#[test]
fn llm_api() {
    let origin = Origin::manual();
    let tarpit = run("llm-api", &origin, &[]);
    let events = "data: word\n\n".repeat(8);
    let bodies = [(); 3].map(|()| {
        let mut caller = tarpit.connect();
        caller.ask("/");
        let mut server = origin.accept();
        server.head();
        server.send(format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {}\r\n\r\n{events}",
            events.len()
        ));
        String::from_utf8(caller.message().body).unwrap()
    });
    assert_eq!(bodies[..2], [events.clone(), events]);
    assert!(
        bodies[2].starts_with(&("data: word\n\n".repeat(5) + "event: error\ndata: {")) && bodies[2].ends_with("}}\n\n")
    );
    assert_eq!(tarpit.connect().get("/").header("retry-after"), Some("2"));
}
