//! The control API, and the commands that use it.

use serde_json::json;

use crate::support::*;

const RULE: &str = "/api/proxies/p/rules/r";

#[test]
fn a_rule_is_in_force_when_its_put_returns_and_lifted_when_its_delete_does() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    let mut caller = tarpit.connect();
    for _ in 0..30 {
        assert_eq!(tarpit.call("PUT", RULE, r#"{"respond": 503}"#).0, 200);
        assert_eq!(caller.get("/").word(), "503");
        assert_eq!(tarpit.call("DELETE", RULE, "").1["fired"], 1);
        assert_eq!(caller.get("/").word(), "200");
    }
    eventually("the source is logged", || tarpit.log().contains("the API from 127.0.0.1"));
}

#[test]
fn a_get_shows_the_counters_and_can_be_put_again_which_resets_them() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    tarpit.call("PUT", RULE, r#"{"hang": "request", "every": 2, "match": {"path": "/**"}}"#);
    let mut caller = tarpit.connect();
    caller.get("/");
    assert!(caller.ask("/").is_silent());
    let rule = tarpit.call("GET", RULE, "").1;
    assert_eq!(
        json!([rule["hang"], rule["every"], rule["matched"], rule["fired"], rule["active"]]),
        json!(["request", 2, 2, 1, 1])
    );
    assert!(rule["expires_in_seconds"].as_f64().unwrap() <= 300.0);
    assert_eq!(tarpit.call("PUT", RULE, &rule.to_string()).1["matched"], 0);
    assert_eq!(caller.message().body, b"ok");
}

#[test]
fn a_lease_ends_its_rule() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    let (answer, took) = timed(|| {
        assert_eq!(tarpit.steer(&["inject", "p", "hang: request", "--for", "700ms", "--name", "r"]).0, 0);
        tarpit.connect().get("/")
    });
    assert!(answer.body == b"ok" && took >= ms(700));
    assert_eq!((tarpit.call("GET", RULE, "").0, tarpit.metric("rule_armed")), (404, 0.0));
    assert!(tarpit.steer(&["inject", "p", "delay: 1ms"]).1.contains("removed in 5m"));
    assert!(tarpit.steer(&["inject", "p", "delay: 2ms", "--for", "forever"]).1.contains("until it is cleared"));
}

#[test]
fn a_bad_request_names_its_cause_and_changes_nothing() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    tarpit.call("PUT", &format!("{RULE}?lease=forever"), r#"{"respond": 418}"#);
    let (before, taken) = (tarpit.call("GET", "/api/proxies", ""), tarpit.address());
    let proxy = |keys: &str| format!(r#"{{"listen": 0, "upstream": 1, {keys}}}"#);
    for (method, path, body, status, cause) in [
        ("PUT", RULE, r#"{"dealy": "1s"}"#, 400, "did you mean `delay`"),
        ("PUT", RULE, r#"{"delay": 200}"#, 400, "`200ms`"),
        ("PUT", RULE, r#"{"delay": "${env.PATH}"}"#, 400, "`${env.PATH}` is not a duration"),
        ("PUT", RULE, r#"{"name": "other", "delay": "1s"}"#, 400, "the path names `r`"),
        ("PUT", RULE, "delay: 1s", 400, "JSON object"),
        ("PUT", RULE, &"[".repeat(100_000), 400, "JSON object"),
        ("PUT", RULE, &" ".repeat(5 << 20), 413, "limit of 4 MiB"),
        ("PUT", &format!("{RULE}?leas=1s"), r#"{"delay": "1s"}"#, 400, "did you mean `lease`"),
        ("PUT", "/api/proxies/q/rules/r", r#"{"delay": "1s"}"#, 404, "unknown proxy `q`"),
        ("DELETE", "/api/proxies/p/rules/s", "", 404, "unknown rule `s`"),
        ("DELETE", "/api/proxies/p/rules?name=s", "", 400, "unknown parameter `name`"),
        ("PUT", "/api/proxies/q", &proxy(r#""tls": {"cert": "rules.yaml", "key": "k"}"#), 400, "cannot name a file"),
        ("PUT", "/api/proxies/q", &format!(r#"{{"listen": "{taken}", "upstream": 1}}"#), 409, "already in use"),
        (
            "PUT",
            "/api/proxies/p/leases/x",
            r#"{"for": "1s", "rules": [{"name": "r", "delay": "1s"}]}"#,
            409,
            "already has a rule",
        ),
        ("GET", "/api/nothing", "", 404, "openapi.json"),
    ] {
        let (found, answer) = tarpit.call(method, path, body);
        assert!(found == status && answer["error"].as_str().unwrap().contains(cause), "{path}: {found} {answer}");
    }
    assert_eq!(tarpit.call("GET", "/api/proxies", ""), before);
    let (status, _, error) = tarpit.steer(&["inject", "p", "hang: reqest"]);
    assert!(status == 2 && error.contains("did you mean `request`"), "{error}");
}

#[test]
fn a_cleared_rule_stays_lifted_until_its_file_is_edited_and_reloads_spare_injected_ones() {
    let tarpit = Tarpit::http(&Origin::http(), &["name: filed, respond: 500"]);
    assert_eq!(tarpit.steer(&["clear"]).1, "Lifted `filed` on p.\n");
    tarpit.steer(&["inject", "p", "respond: 418, match: { path: /tea }", "--name", "tea"]);
    assert!(tarpit.after_reload(|| tarpit.signal(rustix::process::Signal::HUP)));
    let statuses = || ["/", "/tea"].map(|path| tarpit.connect().get(path).word().to_owned());
    assert_eq!(statuses(), ["200", "418"]);
    tarpit.set_rules(&["name: filed, respond: 500, match: { path: / }"]);
    assert_eq!(statuses(), ["500", "418"]);
    assert_eq!(tarpit.steer(&["clear", "p", "tea"]).0, 0);
    assert_eq!(statuses(), ["500", "200"]);
    assert_eq!((tarpit.steer(&["clear", "p", "tea"]).0, tarpit.steer(&["clear", "q"]).0), (2, 2));
}

#[test]
fn status_shows_what_is_armed_and_stuck() {
    let tarpit = Tarpit::http(
        &Origin::http(),
        &["name: stuck, hang: request, match: { headers: { a: '${env.CARGO_PKG_NAME}' } }"],
    );
    let mut caller = tarpit.connect();
    assert!(caller.send("GET / HTTP/1.1\r\nA: tarpit\r\n\r\n").is_silent());
    let table = tarpit.steer(&["status"]).1.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(table.contains("p stuck hang at request if header a configuration armed 1 1 1"), "{table}");
    let status: serde_json::Value = serde_json::from_str(&tarpit.steer(&["status", "--json"]).1).unwrap();
    let proxy = &status["proxies"][0];
    assert!(proxy["in_flight"] == 1 && proxy["oldest_in_flight_seconds"].as_f64() > Some(0.1));
    assert_eq!(proxy["rules"][0]["match"]["headers"]["a"], "${env.CARGO_PKG_NAME}");
}

#[test]
fn parallel_workers_each_get_a_proxy_that_reloads_leave_alone() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    let work = |worker: u16| {
        let (path, status) = (format!("/api/proxies/w{worker}"), 400 + worker);
        let (created, proxy) =
            tarpit.call("PUT", &path, &json!({ "listen": 0, "upstream": origin.address }).to_string());
        assert_eq!(
            (created, tarpit.call("PUT", &format!("{path}/rules/r"), &json!({ "respond": status }).to_string()).0),
            (201, 200)
        );
        (path, status, proxy["listen"].as_str().unwrap().parse().unwrap())
    };
    let made: Vec<_> = std::thread::scope(|scope| {
        (0..24)
            .map(|n| scope.spawn(move || work(n)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .collect()
    });
    tarpit.set_rules(&["delay: 1ms"]);
    for (path, status, address) in made {
        assert_eq!(Peer::connect(address).get("/").word(), status.to_string());
        assert_eq!((tarpit.call("DELETE", &path, "").0, tarpit.call("GET", &path, "").0), (204, 404));
    }
}

#[test]
fn web_pages_and_strangers_are_kept_out() {
    let status = |tarpit: &Tarpit, path: &str, headers: &str| {
        tarpit.admin().send(format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n")).message().word().to_owned()
    };
    let open = Tarpit::with_flags("1", &[], &["--metrics", "0"]);
    for (headers, expected) in [
        ("Host: [::1]:1", "200"),
        ("Host: localhost:1\r\nOrigin: http://localhost:1", "200"),
        ("Host: localhost:1\r\nOrigin: http://localhost:2", "403"),
        ("Host: localhost:1\r\nOrigin: null", "403"),
        ("Host: rebound.example\r\nOrigin: http://rebound.example", "403"),
    ] {
        assert_eq!(
            [status(&open, "/api/proxies", headers), status(&open, "/proxies", headers)],
            [expected; 2],
            "{headers}"
        );
    }
    assert_eq!(Peer::connect(open.address_at("/metrics")).get("/api/proxies").word(), "404");

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("token"), "\u{feff}s3cret\r\n").unwrap();
    let guarded = Tarpit::start(tarpit_command().args(["run", "--admin-token-file", "token"]), folder);
    for path in ["/api/proxies", "/version", "/metrics"] {
        let tries = ["Host: a", "Authorization: Bearer s3cre", "Host: a\r\nAuthorization: Bearer s3cret"];
        assert_eq!(tries.map(|headers| status(&guarded, path, headers)), ["401", "401", "200"]);
    }
    assert_eq!(status(&guarded, "/readyz", "Host: a"), "200");
    assert!(guarded.steer(&["status"]).2.contains("TARPIT_ADMIN_TOKEN"));
    assert_eq!(guarded.steer(&["status", "--admin-token-file", guarded.path("token").to_str().unwrap()]).0, 0);
    assert!(!guarded.log().contains("s3cret"));

    let (code, _, error) = run_to_end(tarpit_command().args(["run", "--admin", "0.0.0.0:0"]));
    assert!(code == 2 && error.contains("--admin-insecure"), "{error}");
}

#[test]
fn the_schema_has_exactly_the_keys_that_files_take() {
    let schema: serde_json::Value = serde_json::from_str(&run_to_end(tarpit_command().arg("schema")).1).unwrap();
    let tarpit = Tarpit::before("1", &[]);
    let odd = "zzzzzzzzzzzzzzzzzzzz";
    for (definition, path, body) in [
        ("Rule", RULE, json!({ odd: 1 })),
        ("Matcher", RULE, json!({ "delay": "1s", "match": { odd: 1 } })),
        ("Proxy", "/api/proxies/q", json!({ odd: 1 })),
        ("Guard", "/api/proxies/p/leases/l", json!({ "for": "1s", "guards": [{ odd: 1 }] })),
    ] {
        let error = tarpit.call("PUT", path, &body.to_string()).1["error"].as_str().unwrap().to_owned();
        let mut taken: Vec<_> = error.split_once("use one of ").unwrap().1.split(", ").collect();
        let mut described: Vec<_> = schema["$defs"][definition]["properties"].as_object().unwrap().keys().collect();
        taken.sort();
        described.sort();
        assert_eq!(taken, described);
    }
    assert!(tarpit.call("GET", "/api/openapi.json", "").1["components"]["schemas"]["Rule"].is_object());
}

#[test]
fn rules_that_come_with_a_proxy_are_leased_from_their_start_and_can_be_put_again() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    let proxy = r#"{"listen": 0, "upstream": 1, "rules": [{"respond": 503}, {"respond": 500, "start": "10m"}]}"#;
    for _ in 0..2 {
        let rules = tarpit.call("PUT", "/api/proxies/q", proxy).1["rules"].take();
        let minutes = [0, 1].map(|at| rules[at]["expires_in_seconds"].as_f64().map(|left| (left / 60.0).round()));
        assert_eq!(minutes, [Some(5.0), Some(15.0)]);
        tarpit.call("DELETE", "/api/proxies/q/rules", "");
    }
}

#[test]
fn a_leased_set_does_not_show_the_values_that_it_matches() {
    let tarpit = Tarpit::http(&Origin::http(), &[]);
    let lease = r#"{"for": "1m", "rules": [{"name": "r", "respond": 503, "match": {"headers": {"a": "secret"}}}]}"#;
    tarpit.call("PUT", "/api/proxies/p/leases/x", lease);
    let shown = tarpit.call("GET", RULE, "").1;
    assert!(shown["name"] == "r" && !shown.to_string().contains("secret"), "{shown}");
}
