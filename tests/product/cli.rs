//! Flags, messages and exit statuses.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;

use crate::support::*;

fn check(text: &[u8]) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rules.yaml"), text).unwrap();
    run_to_end(tarpit_command().args(["check", "rules.yaml"]).current_dir(&folder))
}

#[test]
fn a_mistake_gets_its_file_line_text_and_mend() {
    let (status, out, error) =
        check(b"proxies:\n  p:\n    listen: 1\n    upstream: 2\n    rules:\n      - dealy: 1s\n");
    assert_eq!((status, out.as_str()), (2, ""));
    assert_eq!(
        error,
        "error: rules.yaml:6:9: unknown key `dealy`: did you mean `delay`?\n  6 |       - dealy: 1s\n    |         ^\n"
    );
}

#[test]
fn senseless_proxies_are_refused() {
    for (proxies, mend) in [
        ("", "no proxy is defined"),
        ("a: { listen: 1 }", "add `upstream: localhost:8080`"),
        ("a: { listen: 81, upstream: 'localhost:81' }", "points at itself"),
        ("a: { listen: '0.0.0.0:81', upstream: 'tcp://127.0.0.1:81' }", "points at itself"),
        ("a: { listen: 81, upstream: 82 }, b: { listen: 82, upstream: 81 }", "points at itself"),
        ("a: { listen: 81, upstream: 9 }, b: { listen: '0.0.0.0:81', upstream: 9 }", "listens on port 81 too"),
        ("a: { listen: 1, upstream: 'htp://a' }", "did you mean `http`"),
        ("a: { listen: 1, upstream: 'tcp://db' }", "needs a port"),
        ("a: { listen: 1, upstream: 'http://a/v1' }", "takes no path"),
        ("a: { listen: 1, upstream: 2, upstream_tls: { ca: a } }", "https://"),
        ("a: { listen: 1, upstream: 2, tls: { cert: rules.yaml, key: k } }", "holds no certificate"),
        ("a: { listen: 1, upstream: 2, tls: { cert: missing.pem, key: k } }", "cannot read missing.pem"),
        ("a: { listen: 1, upstream: 2, rules: { delay: 1s } }", "`- ` before each item"),
        ("a: { listen: 1, upstream: 2, rules: [{ name: x, delay: 1s }, { name: x, delay: 2s }] }", "named `x`"),
    ] {
        let (status, _, error) = check(format!("proxies: {{ {proxies} }}").as_bytes());
        assert!(status == 2 && error.contains(mend), "{proxies}: {error}");
    }
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let clean = "proxies:\n  p:\n    listen: 1\n    upstream: http://a:2\n    rules:\n      - { delay: 1.5s, match: { method: GET } }\n";
    let typed = "\u{feff}Proxies:\r\n  p:\r\n    Listen: ' 1'\r\n    upstream: HTTP://A:2/ \r\n    routes:\r\n    rules:\r\n    - match: {method: get}\r\n      delay: 1500 MS";
    let json =
        r#"{"proxies":{"p":{"listen":1,"upstream":"a:2","rules":[{"delay":"1.5s","match":{"method":["GET"]}}]}}}"#;
    let utf16: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = check(clean.as_bytes());
    assert!(expected.0 == 0 && expected.1.contains("delay 1.5s at request if method GET"));
    for variant in [typed.as_bytes(), json.as_bytes(), &utf16] {
        assert_eq!(check(variant), expected);
    }
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for flags in [["--listen", &port, "--admin", "off"], ["--listen", "0", "--admin", &port]] {
        let (status, _, error) = run_to_end(tarpit_command().args(["run", "--upstream", "1"]).args(flags));
        assert!(status == 2 && error.contains(&format!("port {port} is already in use")), "{error}");
    }
}

#[test]
fn a_command_decides_the_status_unless_a_rule_never_fired() {
    let run = |flags: &[&str], script: &str| {
        let proxy = ["run", "--listen", "0", "--upstream", "1", "--rule", "name: unused, delay: 1s"];
        run_to_end(tarpit_command().args(proxy).args(flags).args(["--", "sh", "-c", script]))
    };
    let (status, out, log) = run(&[], "echo at $TARPIT_PROXY_DEFAULT; exit 7");
    assert!(status == 7 && out.contains("at 127.0.0.1:") && out.contains("unused"), "{out}");
    assert!(
        log.contains("listening on 127.0.0.1:") && log.contains("armed: delay 1s at request") && log.contains("--seed"),
        "{log}"
    );
    let (status, out, _) = run(&["--require-fired"], "true");
    assert!(status == 1 && out.contains("`unused` of the proxy `default` never fired"), "{out}");
    assert_eq!(run(&["--require-fired"], "kill -9 $$").0, 137);
}

#[test]
fn a_signal_reaches_the_command_and_the_summary_counts_its_traffic() {
    let script = "trap 'exit 0' TERM; touch started; for n in $(seq 400); do sleep 0.05; done; exit 9";
    let mut tarpit =
        Tarpit::with_flags("1", &["name: r, respond: 503"], &["--require-fired", "--", "sh", "-c", script]);
    tarpit.connect().get("/");
    eventually("the command runs", || tarpit.path("started").exists());
    tarpit.signal(Signal::TERM);
    assert_eq!(tarpit.wait(), 0);
    let out = fs::read_to_string(tarpit.path("out")).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(out.contains("p 1 0 1 0 0 0") && out.contains("p r respond 503 at request 1 1"), "{out}");
}

#[test]
fn the_exchange_log_names_the_rules_and_keeps_secrets() {
    let rules = ["name: a, delay: 1ms, match: { headers: { authorization: s3cret } }", "name: b, respond: 503"];
    let tarpit = Tarpit::with_flags("1", &rules, &["--log-exchanges", "--log-format", "json", "--metrics", "0"]);
    tarpit.connect().send("GET /x?token=s3cret HTTP/1.1\r\nAuthorization: s3cret\r\n\r\n").message();
    eventually("the line", || tarpit.log().contains("\"exchange\"") && tarpit.log().ends_with('\n'));
    let line: serde_json::Value = serde_json::from_str(tarpit.log().lines().last().unwrap()).unwrap();
    assert_eq!(
        ["path", "rules", "outcome", "code"].map(|key| line[key].as_str().unwrap()),
        ["/x", "a,b", "injected", "503"]
    );
    let metrics = String::from_utf8(Peer::connect(tarpit.address_at("/metrics")).get("/metrics").body).unwrap();
    assert!(metrics.contains("tarpit_config_info{hash=") && !(metrics + &tarpit.log()).contains("s3cret"));
}

#[test]
fn files_as_people_type_them_are_read_or_refused_by_cause() {
    let check = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        run_to_end(tarpit_command().arg("check").arg(file.path()))
    };
    let experiment = "x-slow: &slow { delay: '${t}s' }\nservices: { s: { routes: { /a: [] }, rules: [*slow] } }
load: { l: { to: s/a, rate: 1/s } }\nphases: [{ name: p, for: 1s }]\n";
    for (rest, cause) in [
        ("sweep: { t: [1.5, 2] }", ""),
        ("sweep: { t: [1,5,20] }", ""),
        ("sweep: { t: [1,5, 2] }", "decimal comma"),
        ("sweep: { t: [2, 1,5] }", "decimal comma"),
        ("sweep: { t: [1] }\nexpect:\n- success: “> 9%”", "curly quotes"),
    ] {
        let (status, _, error) = check(&format!("{experiment}{rest}"));
        assert!((status == 0) == cause.is_empty() && error.contains(cause), "{rest}: {error}");
    }
    assert_eq!(check("x-common: &common { upstream: 1 }\nproxies: { p: { <<: *common, listen: 0 } }").0, 0);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let [home, here] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let flags = ["run", "--listen", "0", "--upstream", "1", "--guard", "spool: ~/q", "--", "true"];
    assert_eq!(run_to_end(tarpit_command().args(flags).env("HOME", home.path()).current_dir(&here)).0, 0);
    assert!(home.path().join("q").is_dir() && !here.path().join("~").exists());
}

#[test]
fn a_match_that_would_hit_everything_or_nothing_says_what_to_write() {
    for (matcher, advice) in [
        ("", "nothing under this key"),
        ("{ headers: }", "nothing under this key"),
        ("{ path: '/users/:id' }", "`/users/*`"),
        ("{ path: '/a, /b' }", "`[/a, /b]`"),
        ("{ method: GET. }", "`[GET, HEAD]`"),
        ("{ method: PSOT }", "`POST`"),
        ("{ host: 'https://a.test' }", "only the name"),
        ("{ grpc: '' }", "`shop.Cart/Add`"),
    ] {
        for item in ["rules:\n    - respond: 503", "guards:\n    - timeout: 1s"] {
            let (status, _, error) = check(
                format!("proxies:\n  p:\n    listen: 0\n    upstream: 1\n    {item}\n      match: {matcher}\n")
                    .as_bytes(),
            );
            assert!(status == 2 && error.contains(advice), "{matcher}: {error}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_an_error() {
    for arguments in [&["schema"][..], &["man"], &["run", "--listen", "0", "--upstream", "1", "--", "true"]] {
        let (status, _, error) =
            run_to_end(tarpit_command().args(arguments).stdout(fs::File::create("/dev/full").unwrap()));
        assert!(status == 2 && error.contains("cannot write the output"), "{error}");
    }
}

#[test]
fn a_deleted_key_gets_a_new_certificate() {
    let state = tempfile::tempdir().unwrap();
    let certificate = || {
        drop(Tarpit::with_file(
            "proxies: { p: { listen: 0, upstream: 1, tls: auto } }",
            &["--state-dir", state.path().to_str().unwrap()],
        ));
        fs::read(state.path().join("ca.pem")).unwrap()
    };
    let first = certificate();
    assert!(certificate() == first);
    fs::remove_file(state.path().join("ca-key.pem")).unwrap();
    assert!(certificate() != first);
}

#[test]
fn a_command_stays_under_nohup_and_gets_a_signal_to_the_group_once() {
    use std::os::unix::process::CommandExt;

    let script = "trap 'echo interrupted' INT; kill -HUP 0; kill -INT 0; for _ in 1 2 3; do sleep 0.1; done; echo done";
    let mut command = std::process::Command::new("nohup");
    command.args([env!("CARGO_BIN_EXE_tarpit"), "run", "--admin", "0", "--", "sh", "-c", script]).process_group(0);
    assert!(run_to_end(&mut command).1.starts_with("interrupted\ndone\n"));
}
