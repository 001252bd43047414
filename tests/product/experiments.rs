//! `tarpit experiment`: what it counts, how it judges, and how it ends.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const SERVICE: &str = "services: { a: { routes: { /x: [{ work: 1ms }] } } }\n";
const LOAD: &str = "load: { l: { to: a/x, users: 2, think: 5ms } }\n";

pub fn start(text: &str, flags: &[&str]) -> Tarpit {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("e.yaml"), text).unwrap();
    let reports = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"];
    Tarpit::start(tarpit_command().args(["experiment", "e.yaml"]).args(reports).args(flags), folder)
}

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub json: Value,
    pub tarpit: Tarpit,
}

pub fn finish(mut tarpit: Tarpit) -> Ran {
    let status = tarpit.wait();
    let json = fs::read(tarpit.path("r.json")).map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
    Ran { status, out: fs::read_to_string(tarpit.path("out")).unwrap(), json, tarpit }
}

fn run(text: &str) -> Ran {
    finish(start(text, &[]))
}

#[track_caller]
fn passes(text: &str) -> Ran {
    let ran = run(text);
    assert!(ran.status == 0 && ran.json["passed"] == true, "{}", ran.out);
    ran
}

#[test]
fn a_cascade_spreads_and_a_timer_contains_it() {
    let ran = passes(
        "
services:
  shop: { workers: 10, routes: { /buy: [{ call: stock/get }], /look: [] } }
  stock: { routes: { /get: [] } }
load:
  buy: { to: shop/buy, rate: 20/s, timeout: 1s }
  look: { to: shop/look, rate: 20/s, timeout: 1s }
phases: [{ name: filling, for: 1s, rules: &hung { stock: [{ name: stuck, hang: request }] } }, { name: full, for: 1s, rules: *hung }]
variants: { lax: {}, tight: { guards: { stock: [{ timeout: 50ms }] } } }
expect:
  - { variant: lax, phase: full, load: look, success: 0%, timed_out: 20, p50: '>= 1s' }
  - { variant: lax, proxy: stock, in_flight_peak: 10 }
  - { variant: tight, load: look, success: 100% }
  - { variant: tight, rule: stuck, fired: 40 }
  - { guard: timeout, actions: 40 }
  - { proxy: stock, wrongly_aborted: '< 5' }
",
    );
    let rows = ran.json["results"].as_array().unwrap();
    assert_eq!(rows.len(), 8);
    for row in rows {
        assert!(row["sent"] == 20 && row["ok"].as_u64().unwrap() + row["failed"].as_u64().unwrap() == 20, "{row}");
        assert!(["throughput", "goodput", "p50_ms", "p99_ms"].iter().all(|key| row[key].is_number()), "{row}");
    }
    assert!(ran.out.contains("100% with tight") && !ran.out.contains('\x1b') && !ran.tarpit.log().contains('\x1b'));
}

#[test]
fn each_step_holds_or_frees_its_worker() {
    passes(
        "
services:
  waits: { workers: 1, routes: { /x: [{ parallel: [far/slow, far/slow] }] } }
  frees: { workers: 1, routes: { /x: [{ async: far/pieces }] } }
  sends: { routes: { /x: [{ send: sink/x }] } }
  near: { workers: 1, routes: { /x: [{ local: hidden/x }] } }
  hurried: { routes: { /x: [{ call: { to: far/slow, timeout: 20ms } }] } }
  circle: { routes: { /x: [{ async: circle/x }] } }
  far: { routes: { /slow: [{ work: 300ms }], /pieces: [{ work: 500ms }, { reply: { size: 1MB, chunks: 3 } }] } }
  sink: { routes: { /x: [{ work: 1h }] } }
  hidden: { routes: { /x: [{ work: 50ms }] } }
load:
  waits: { to: waits/x, users: 3, think: 1h }
  frees: { to: frees/x, users: 20, think: 1h }
  sends: { to: sends/x, users: 4, think: 1h }
  near: { to: near/x, users: 2, think: 1h }
  hurried: { to: hurried/x, users: 1, think: 1h }
  circle: { to: circle/x, users: 1, think: 1h, ok: 502 }
phases: [{ name: once, for: 1s }]
expect:
  - { load: [waits, frees, sends, near, circle], success: 100% }
  - { load: waits, max: '>= 900ms' }
  - { load: frees, max: '< 5s' }
  - { service: frees, messages: 80 }
  - { service: sink, busy_peak: 4 }
  - { load: near, max: '>= 100ms' }
  - { proxy: hidden, requests: 0 }
  - { load: hurried, timed_out: 1 }
  - { proxy: circle, requests: 65 }
",
    );
}

#[test]
fn a_stand_in_works_on_after_its_caller_has_left() {
    passes(
        "
services: { a: { workers: 1, queue: 2, routes: { /x: [{ work: 400ms }, { call: b/x }] } }, b: { routes: { /x: [] } } }
load: { l: { to: a/x, users: 4, think: 1h, timeout: 350ms } }
phases: [{ name: p, for: 3s }]
expect: [{ ok: 0 }, { service: a, rejected: 1, queue_peak: 2 }, { service: b, messages: 3 }]
",
    );
}

#[test]
fn a_load_sends_what_it_is_told_and_reports_none_of_it() {
    let origin = Origin::manual();
    let load = format!("to: 'http://{}/${{uuid}}?key=s3cret', users: 2, think: 1h, ok: 404", origin.address);
    let request = "headers: { Authorization: s3cret, x-id: '${uuid}' }, body: 's3cret ${uuid}'";
    let tarpit = start(
        &format!(
            "name: </script><b>\n{SERVICE}load: {{ l: {{ {load}, {request} }} }}\nphases: [{{ name: p, for: 200ms }}]"
        ),
        &[],
    );
    let ids = [(); 2].map(|()| {
        let mut server = origin.accept();
        let request = server.message();
        let id = request.header("x-id").unwrap().to_owned();
        assert!(
            request.head.starts_with(&format!("POST /{id}?key=s3cret "))
                && request.body == format!("s3cret {id}").as_bytes()
        );
        server.send("HTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n");
        id
    });
    let ran = finish(tarpit);
    assert!(ids[0] != ids[1] && ids[0].len() == 36 && ran.json["results"][0]["ok"] == 2);
    for report in ["out", "log", "r.json", "r.xml", "r.html"] {
        assert!(!fs::read_to_string(ran.tarpit.path(report)).unwrap().contains("s3cret"), "{report}");
    }
    assert!(!fs::read_to_string(ran.tarpit.path("r.html")).unwrap().contains("<b>"));
}

#[test]
fn a_sweep_counts_the_calls_that_a_timer_wrongly_aborts() {
    let ran = passes(
        "
sweep: { t: [20ms, 10s] }
services: { a: { routes: { /x: [{ work: 100ms }] }, guards: [{ timeout: '${t}' }] } }
load: { l: { to: a/x, users: 2 } }
phases: [{ name: p, for: 400ms }]
expect: [{ variant: t=20ms, success: 0%, p50: '>= ${t}' }, { variant: t=10s, success: 100% }]
",
    );
    assert_eq!(
        (&ran.json["sweep"]["wrongly_aborted"], &ran.json["results"][1]["variant"]),
        (&[1.0, 0.0].into(), &"t=10s".into())
    );
}

#[test]
fn a_failure_is_status_1_and_a_run_that_proves_nothing_is_status_2() {
    let phase = "phases: [{ name: p, for: 300ms }]\n";
    for (rest, status, says) in [
        (format!("{LOAD}expect: [{{ success: '< 1%' }}]"), 1, "FAILED: 1 of 1"),
        (format!("{LOAD}rules: {{ a: [{{ name: r, delay: 1s, match: {{ path: /y }} }}] }}"), 2, "`r` never fired"),
        ("load: { l: { to: a/x, rate: 1/h } }\nexpect: [{ p99: '< 1s' }]".into(), 2, "NO DATA"),
        ("load: { l: { to: a/x, rate: 1/h } }\nexpect: [{ service: a, rejected: 0 }]".into(), 2, "NO DATA"),
        (
            format!(
                "{LOAD}rules: {{ a: [{{ name: r, delay: 1ms, match: {{ method: GET }} }}] }}\nvariants: {{ v: {{}}, w: {{ load: {{ l: {{ method: PUT }} }} }} }}"
            ),
            2,
            "In w, the rule `r` never fired",
        ),
        (format!("{LOAD}processes: {{ p: {{ command: ['false'] }} }}"), 2, "ended by itself"),
        ("load: { l: { to: a/x, rate: 1/h } }\nexpect: [{ failed: 0 }]".into(), 2, "NO DATA"),
        ("load: { l: { to: a/x, rate: 1000000/s, timeout: 100ms } }".into(), 2, "could not keep up"),
        (String::new(), 2, "there was no traffic"),
        (
            "processes: { p: { command: ['false'], ready: 'tcp://127.0.0.1:${port.p}' } }".into(),
            2,
            "ended with status 1 before",
        ),
    ] {
        let ran = run(&format!("{SERVICE}{phase}{rest}"));
        assert!(ran.status == status && ran.json["passed"] == false && ran.out.contains(says), "{rest}: {}", ran.out);
        let junit = fs::read_to_string(ran.tarpit.path("r.xml")).unwrap();
        assert!(junit.contains(if status == 1 { "<failure" } else { "<error" }), "{junit}");
    }
    let ran = finish(start(&format!("{SERVICE}phases: [{{ name: p, for: 1h }}]"), &["--", "sh", "-c", "exit 3"]));
    assert!(ran.status == 2 && ran.out.contains("the load driver ended with status 3"));
}

#[test]
fn a_mistake_is_reported_with_its_line_before_anything_starts() {
    let phase = "phases: [{ name: p, for: 1h }]\n";
    for (third_line, mend) in [
        ("load: { l: { to: b/x, users: 1 } }", "unknown service or proxy `b`"),
        ("load: { l: { to: a/z, users: 1 } }", "unknown route `/z`"),
        ("load: { l: { to: a/x, rate: 100 } }", "write `100/s`"),
        ("load: { l: { to: a/x, rate: 1/s, users: 1 } }", "either `rate"),
        ("variants: { v: { guards: { b: [] } } }", "unknown service or proxy `b`"),
        ("variants: { v: { services: { a: { routes: { /x: [{ wrk: 1s }] } } } } }", "did you mean `work`"),
        ("rules: { a: [{ delay: '${t}' }] }", "unknown variable `t`"),
        ("expect: [{ proxy: a, phase: q, requests: 1 }]", "unknown phase `q`"),
        ("expect: [{ proxy: a, variant: v, requests: 1 }]", "unknown variant `v`"),
        ("expect: [{ load: l, sent: 1 }]", "unknown load `l`"),
        ("abort_if: [{ proxy: a, p99: '> 1s' }]", "not measured for a proxy"),
        ("expect: [{ proxy: a, success: 99% }]", "needs a comparison"),
    ] {
        let ran = run(&format!("{SERVICE}{phase}{third_line}"));
        let error = ran.tarpit.log();
        assert!(ran.status == 2 && error.starts_with("error: e.yaml:3:") && error.contains(mend), "{error}");
    }
    assert!(
        run(&format!("services: {{ a: {{ routes: {{ /x: [{{ local: a/x }}] }} }} }}\n{phase}"))
            .tarpit
            .log()
            .contains("in a circle")
    );
}

#[test]
fn an_abort_or_ctrl_c_ends_the_processes_and_still_reports() {
    let process = "processes: { p: { command: [sh, -c, '(trap \"touch ended; exit\" TERM; for n in $(seq 600); do sleep 0.1; done) & wait'] } }\n";
    let phases = "phases: [{ name: fine, for: 500ms }, { name: bad, for: 1h, rules: { a: [{ respond: 503 }] } }]\n";
    for (abort_if, status, says) in
        [("abort_if: [{ load: l, success: '< 50%' }]", 1, "ABORTED"), ("", 2, "INTERRUPTED")]
    {
        let expect = "expect: [{ phase: fine, success: 100% }]\n";
        let tarpit = start(&format!("{SERVICE}{LOAD}{process}{phases}{expect}{abort_if}"), &[]);
        if abort_if.is_empty() {
            tarpit.wait_for("experiment_phase phase=bad", 1);
            eventually("the load fails", || tarpit.metric("load_requests_total result=failed") > 0.0);
            assert_eq!(tarpit.metric("service_workers service=a"), 1_000.0);
            tarpit.signal(Signal::INT);
        }
        let ran = finish(tarpit);
        assert!(
            ran.status == status && ran.out.contains(says) && ran.json["results"][1]["failed"].as_u64() > Some(0),
            "{}",
            ran.out
        );
        assert!(ran.out.contains("1 of 1 expectations were not judged"), "{}", ran.out);
        eventually("the grandchild is ended", || ran.tarpit.path("ended").exists());
    }
}

#[test]
fn an_abort_sees_a_hang_before_any_request_has_ended() {
    let load = "load: { l: { to: a/x, rate: 20/s, timeout: 1h } }\n";
    let phases = "phases: [{ name: p, for: 1h, rules: { a: [{ hang: request }] } }]\n";
    let ran = run(&format!("{SERVICE}{load}{phases}abort_if: [{{ success: '< 50%' }}]"));
    assert!(ran.status == 1 && ran.json["results"][0]["success"] == 0.0, "{}", ran.out);
}

#[test]
fn an_outside_callers_hung_calls_count_against_the_proxy() {
    let rest = "phases: [{ name: p, for: 3s, rules: { a: [{ hang: request, every: 2 }] } }]\nexpect: [{ proxy: a, success: '= 50%', stuck: 1 }]";
    let tarpit = start(&format!("{SERVICE}{rest}"), &[]);
    tarpit.wait_for("rule_armed", 1);
    let mut caller = Peer::connect(tarpit.address_at("/proxies/a"));
    caller.get("/x");
    caller.ask("/x");
    assert_eq!(finish(tarpit).status, 0);
}

#[test]
fn the_verdict_tells_of_latency_where_nothing_failed() {
    let phases = "phases: [{ name: fine, for: 400ms }, { name: slow, for: 400ms, rules: { a: [{ delay: 500ms }] } }]";
    let ran = run(&format!("{SERVICE}load: {{ l: {{ to: a/x, rate: 50/s }} }}\n{phases}"));
    assert!(ran.status == 0 && ran.out.contains("During slow, the mean latency of `l` was "), "{}", ran.out);
}

#[test]
fn a_total_outage_fails_its_phase_although_lifting_it_lets_every_request_succeed() {
    let ran = run(&format!(
        "{SERVICE}load: {{ l: {{ to: a/x, rate: 50/s }} }}
phases: [{{ name: steady, for: 500ms }}, {{ name: outage, for: 2s, rules: {{ a: [{{ hang: request }}] }} }}, {{ name: after, for: 500ms }}]
expect: [{{ phase: outage, success: '>= 50%' }}, {{ success: '>= 90%' }}, {{ proxy: a, success: '>= 90%' }}, {{ phase: outage, timed_out: 0 }}]"
    ));
    assert!(ran.status == 1 && ran.out.contains("4 of 4 expectations did not hold"), "{}", ran.out);
    let junit = fs::read_to_string(ran.tarpit.path("r.xml")).unwrap();
    assert!(
        regex::Regex::new(r"load l success &gt;= 50%: measured [\d.]+%</failure>").unwrap().is_match(&junit),
        "{junit}"
    );
}

#[test]
fn a_rule_has_to_fire_each_time_that_it_is_armed() {
    let phase = |name, path| {
        format!(
            "{{ name: {name}, for: 300ms, rules: {{ a: [{{ name: r, delay: 1ms, match: {{ path: {path} }} }}] }} }}"
        )
    };
    let ran = run(&format!("{SERVICE}{LOAD}phases: [{}, {}]", phase("one", "/x"), phase("two", "/y")));
    assert!(ran.status == 2 && ran.out.contains("never fired on a during two"), "{}", ran.out);
}
