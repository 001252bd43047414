//! Whatever comes through the API ends, and leaves the files' own rules as they were.

use serde_json::json;

use crate::support::*;

#[test]
fn a_put_on_a_files_proxy_ends_with_its_lease_and_with_clear() {
    let (origin, other) = (Origin::http(), Origin::http());
    let tarpit = Tarpit::http(&origin, &["name: own, respond: 418, match: { path: /own }"]);
    let body = json!({ "listen": 0, "upstream": other.address, "guards": [{ "timeout": "50ms" }] }).to_string();
    let statuses = || ["/own", "/sleep/200"].map(|path| tarpit.connect().get(path).word().to_owned());
    assert_eq!(tarpit.call("PUT", "/api/proxies/p?lease=1h", &body).0, 200);
    assert_eq!(tarpit.connect().get("/sleep/9000").word(), "504");
    assert_eq!(tarpit.call("PUT", "/api/proxies/p?lease=100ms", &body).0, 200);
    eventually("the file's proxy is back", || statuses() == ["418", "200"]);

    let as_tcp = json!({ "listen": 0, "upstream": format!("tcp://{}", other.address) }).to_string();
    assert_eq!(tarpit.call("PUT", "/api/proxies/p?lease=100ms", &as_tcp).0, 200);
    eventually("it is back from another protocol too", || statuses() == ["418", "200"]);

    assert_eq!(tarpit.call("PUT", "/api/proxies/p?lease=forever", &body).0, 200);
    assert_eq!(tarpit.steer(&["clear"]).0, 0);
    assert_eq!(statuses(), ["200", "200"]);
    assert_eq!(origin.seen()[origin.seen().len() - 2..], ["/own", "/sleep/200"]);
}

#[test]
fn a_files_rule_is_back_with_its_count_when_an_injected_one_of_its_name_ends() {
    let tarpit = Tarpit::http(&Origin::http(), &["name: r, respond: 418, first: 3"]);
    let status = || tarpit.connect().get("/").word().to_owned();
    assert_eq!(status(), "418");
    tarpit.steer(&["inject", "p", "respond: 503", "--name", "r"]);
    assert_eq!(status(), "503");
    tarpit.steer(&["clear", "p", "r"]);
    assert_eq!(status(), "418");
    tarpit.steer(&["inject", "p", "respond: 503", "--name", "r", "--for", "50ms"]);
    eventually("the lease ends", || tarpit.call("GET", "/api/proxies/p/rules/r", "").1["source"] == "configuration");
    assert_eq!([status(), status()], ["418", "200"]);
}

#[test]
fn each_holder_has_its_own_peak_and_its_own_guards_count() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &["hang: request"]);
    let renew = |holder: &str, path: &str| {
        let body = json!({ "for": "1m", "guards": [{ "timeout": "10ms", "match": { "path": path } }] });
        let readings = tarpit.call("PUT", &format!("/api/proxies/p/leases/{holder}"), &body.to_string()).1;
        json!([readings["in_flight_peak"], readings["actions"]["timeout"]])
    };
    let both = || [renew("a", "/a"), renew("b", "/b")];
    both();
    let mut callers = [(); 3].map(|()| tarpit.connect());
    callers.iter_mut().for_each(|caller| _ = caller.ask("/"));
    tarpit.wait_for("in_flight", 3);
    assert_eq!(tarpit.connect().get("/a").word(), "504");
    drop(callers);
    tarpit.wait_for("in_flight", 0);
    assert_eq!(both(), [json!([4, 1]), json!([4, 0])]);
}

#[test]
fn a_rule_that_ended_without_firing_still_fails_require_fired() {
    let run = |script: &str| {
        let mut command = tarpit_command();
        command.args(["run", "--listen", "0", "--upstream", "1", "--require-fired", "--", "sh", "-c", script]);
        run_to_end(command.arg(env!("CARGO_BIN_EXE_tarpit")))
    };
    let (status, out, _) = run("\"$0\" inject default 'hang: request' --name r && \"$0\" clear");
    assert!(status == 1 && out.contains("the rule `r` of the proxy `default` never fired"), "{out}");
    let (status, out, _) = run("true");
    assert!(status == 1 && out.contains("none was armed"), "{out}");
}

#[test]
fn a_boolean_in_a_query_is_read_one_way() {
    let tarpit = Tarpit::before("1", &[]);
    let put =
        |value: &str| tarpit.call("PUT", &format!("/api/proxies/p/leases/a?dry_run={value}"), r#"{"for": "1s"}"#).0;
    assert_eq!(["true", "True", "1", "yes"].map(put), [204; 4]);
    assert_eq!(["false", "False", "0", "no"].map(put), [200; 4]);
    assert_eq!(["", "maybe", "true&dry_run=false"].map(put), [400; 3]);
}

#[test]
fn a_credential_in_a_rule_is_never_shown_and_survives_a_round_trip() {
    let tarpit =
        Tarpit::http(&Origin::http(), &["name: r, respond: 418, match: { headers: { Authorization: s3cret } }"]);
    let shown = tarpit.call("GET", "/api/proxies/p/rules/r", "").1.to_string();
    assert_eq!(tarpit.call("PUT", "/api/proxies/p/rules/r", &shown).0, 200);
    assert_eq!(tarpit.connect().send("GET / HTTP/1.1\r\nauthorization: s3cret\r\n\r\n").message().word(), "418");
    assert!(!tarpit.reload("proxies: { p: { rules: [{ match: { headers: { authorization: s3cret } }, dely: 1s }] } }"));
    for text in [shown, tarpit.steer(&["status", "--json"]).1, tarpit.steer(&["status"]).1, tarpit.log()] {
        assert!(!text.contains("s3cret"), "{text}");
    }
}
