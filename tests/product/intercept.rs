//! `--intercept` around a command. `tarpit status` is the client, since it is at hand and makes one HTTP call.

use crate::support::*;

const TARPIT: &str = env!("CARGO_BIN_EXE_tarpit");

fn around(flags: &[&str], command: &[&str]) -> (i32, String, String) {
    run_to_end(tarpit_command().arg("run").args(flags).arg("--").args(command))
}

#[test]
fn a_matching_call_meets_the_rule_and_another_is_left_alone() {
    let (broken, healthy) = (Origin::http(), Origin::http());
    let script = format!(
        "for address in {} {}; do {TARPIT} status --admin $address; done; exit 7",
        broken.address, healthy.address
    );
    let pattern = format!(":{}", broken.address.port());
    let (status, out, error) = around(&["--intercept", &pattern, "--rule", "respond: 503"], &["sh", "-c", &script]);
    assert_eq!((status, broken.seen().len(), healthy.seen().len()), (7, 0, 1), "{error}");
    let words: Vec<_> = out.split_whitespace().collect();
    assert!(words.windows(4).any(|row| row == ["tarpit", &format!("localhost{pattern}"), "http", "1"]), "{out}");
    assert!(!out.contains(&healthy.address.port().to_string()), "{out}");
}

#[test]
fn a_command_without_connections_and_a_pattern_without_a_match_are_reported() {
    let (status, out, _) = around(&["--intercept", "all"], &["true"]);
    assert!(status == 0 && out.contains("Warning: no connection was made"), "{out}");
    let origin = Origin::http();
    let call = format!("{TARPIT} status --admin {} || :", origin.address);
    let flags = ["--intercept", "localhost", "--intercept", ":1", "--rule", "delay: 1ms", "--require-fired"];
    let (status, out, _) = around(&flags, &["sh", "-c", &call]);
    assert_eq!((status, out.matches("FAILED").count()), (1, 1), "{out}");
    assert!(out.contains("FAILED: `--intercept :1` matched no connection"), "{out}");
}

#[test]
fn what_cannot_work_is_refused_with_what_to_do() {
    for (flags, command, advice) in [
        (&["--intercept", "all"][..], &[][..], "needs a command after `--`, or a `--gateway`"),
        (&["--intercept", "all"], &["docker", "compose", "up"], "run tarpit inside the container"),
        (
            &["--intercept", "all"],
            &[TARPIT, "run", "--intercept", "all", "--", "true"],
            "give the patterns and rules to that one",
        ),
        (&["--intercept", "http://db:80"], &["true"], "`HOST:PORT`"),
        (&["--tls"], &["true"], "--tls needs --intercept"),
        (
            &["--listen", "0", "--upstream", "1", "--rule", "hang: request, match: { caller: a }"],
            &["true"],
            "match on `client`",
        ),
    ] {
        let (status, _, error) = around(flags, command);
        assert!(status == 2 && error.contains(advice), "{flags:?} {command:?}: {error}");
    }
}
