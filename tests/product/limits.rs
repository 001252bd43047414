//! Past each stated limit comes a clear refusal, within a cap on memory and on CPU time.

use std::process::Command;

use crate::support::*;

fn refusal(text: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut capped = Command::new("sh");
    capped.args([
        "-c",
        r#"ulimit -d 1500000 && ulimit -t 60 && exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_tarpit"),
        "check",
    ]);
    let (status, _, error) = run_to_end(capped.arg(file.path()));
    assert!(status == 2 && error.len() < 1_000, "{status}: {error:.1000}");
    error
}

fn many(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_file_past_a_limit_is_refused_by_name() {
    let proxy = |keys: String| format!("proxies: {{ p: {{ listen: 0, upstream: 1, {keys} }} }}");
    let rule = |keys: String| proxy(format!("rules: [{{ hang: request, {keys} }}]"));
    let experiment = |keys: String| format!("services: {{ a: {{ routes: {{ /x: [] }} }} }}\n{keys}");
    let doubling: String = (1..40).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let nested: String = (1..200).map(|n| format!("  - &a{n} {{ not: *a{} }}\n", n - 1)).collect();
    let big = "x".repeat(1 << 20);
    let values = many(100, |n| n.to_string());
    let cases = [
        ("#".repeat((16 << 20) + 1), "16MiB"),
        ("[".repeat(100_000), "limit"),
        (format!("- &a0 x\n{doubling}"), "2000000 values"),
        (format!("proxies:\n  - &a0 {{ path: /a }}\n{nested}"), "limit of 32"),
        (rule(format!("match: {{ host: [&a {big}, {}] }}", many(5_000, |_| "*a".into()))), "aliases expanded"),
        (format!("proxies: {{ {} }}", many(10_001, |n| format!("p{n}: 1"))), "at most 10000 proxies"),
        (proxy(format!("rules: [{}]", many(10_001, |_| "1".into()))), "at most 10000 rules"),
        (proxy(format!("guards: [{}]", many(101, |_| "1".into()))), "at most 100 guards"),
        (proxy(format!("routes: {{ {} }}", many(1_001, |n| format!("r{n}: 1")))), "at most 1000 routes"),
        (rule(format!("match: {{ path: {{ regex: {} }} }}", "a".repeat(4_097))), "4096 bytes"),
        (rule(format!("match: {{ path: /{} }}", "*a".repeat(50_000))), "4096 bytes"),
        (rule("match: { path: { regex: '((a{99}){99}){99}' } }".into()), "size limit"),
        (rule(format!("name: {big}")), "up to 100"),
        (rule(format!("{big}: 1")), "unknown key"),
        (
            experiment(format!(
                "phases: [{{ name: a, for: 1s }}]\nsweep: {{ {} }}",
                many(9, |n| format!("v{n}: [{values}]"))
            )),
            "at most 200",
        ),
        (
            experiment(format!("phases: [{}]", many(101, |n| format!("{{ name: p{n}, for: 1s }}")))),
            "at most 100 phases",
        ),
    ];
    for (text, words) in cases {
        let error = refusal(&text);
        assert!(error.contains(words), "{words}: {error}");
    }
}

#[test]
fn a_request_past_a_limit_is_refused_and_harms_nobody() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let head = |path: &str, fields: &str| format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n");
    let cases = [
        (head("", &format!("A: {}\r\n", "x".repeat(256 << 10))), "431"),
        (head("", &"A: b\r\n".repeat(501)), "431"),
        (head(&"x".repeat(70_000), ""), "414"),
    ];
    for (request, status) in cases {
        assert_eq!(tarpit.connect().send(request).message().word(), status);
    }
    // Refused by its declared length, without waiting for it.
    assert_eq!(tarpit.admin().send(head("api/proxies", "Content-Length: 4194305\r\n")).message().word(), "413");
    assert_eq!(tarpit.call("PUT", "/api/proxies/p/rules/a", &format!("{{\"match\": {}", "[".repeat(1 << 20))).0, 400);
    assert_eq!((tarpit.connect().get("/fine").word(), origin.seen()), ("200", vec!["/fine".to_owned()]));
}

#[test]
fn callers_that_trickle_a_head_cannot_lock_out_the_admin_port() {
    let tarpit = Tarpit::empty();
    let mut trickling: Vec<_> = (0..600).map(|_| tarpit.admin()).collect();
    for piece in ["GET /", "api HTTP/1.1\r\n", "A: "] {
        trickling.iter_mut().for_each(|peer| _ = peer.send(piece));
        assert_eq!(tarpit.call("DELETE", "/api/rules", "").0, 200);
    }
}

#[test]
fn a_reload_cannot_take_leased_guards_past_the_limit() {
    let origin = Origin::http();
    let guards = |count| many(count, |n| format!(r#"{{ "name": "g{count}-{n}", "timeout": "9s" }}"#));
    let file = |count| {
        format!("proxies: {{ p: {{ listen: 0, upstream: '{}', guards: [{}] }} }}", origin.address, guards(count))
    };
    let tarpit = Tarpit::with_file(&file(1), &[]);
    let lease = format!(r#"{{ "for": "1h", "guards": [{}] }}"#, guards(60));
    assert_eq!(tarpit.call("PUT", "/api/proxies/p/leases/x", &lease).0, 200);
    assert!(!tarpit.reload(&file(71)) && tarpit.reload(&file(40)));
    assert_eq!(tarpit.connect().get("/").word(), "200");
}
