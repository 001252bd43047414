//! Experiments that steer running sidecars, and faults that end whatever becomes of the experiment.

use rustix::process::Signal;

use crate::experiments::{finish, start};
use crate::support::*;

fn experiment(sidecars: &[&Tarpit], length: &str, rest: &str) -> String {
    let urls: Vec<_> = sidecars.iter().map(|sidecar| format!("'http://{}'", sidecar.address_at("/admin"))).collect();
    let phases = format!(
        "[{{ name: fine, for: 500ms }}, {{ name: bad, for: {length}, rules: {{ p: [{{ name: r, respond: 503 }}] }} }}]"
    );
    format!("remote: {{ p: [{}] }}\nphases: {phases}\n{rest}", urls.join(", "))
}

fn load(sidecars: &[&Tarpit]) -> String {
    let loads = sidecars
        .iter()
        .zip(0..)
        .map(|(sidecar, n)| format!("l{n}: {{ to: 'http://{}', rate: 20/s }}", sidecar.address()));
    format!("load: {{ {} }}\n", loads.collect::<Vec<_>>().join(", "))
}

#[test]
fn sidecars_are_steered_together_added_up_and_left_clean() {
    let origin = Origin::http();
    let (a, b) = (Tarpit::http(&origin, &[]), Tarpit::http(&origin, &[]));
    a.connect().get("/before");
    let rest = "guards: { p: [{ retry: { attempts: 2, backoff: 0s } }] }
expect: [{ proxy: p, requests: 100 }, { phase: bad, rule: r, fired: '> 80' }, { guard: retry, actions: '> 80' }, { phase: bad, success: '< 50%' }]";
    let ran = finish(start(&experiment(&[&a, &b], "2s", &(load(&[&a, &b]) + rest)), &[]));
    assert_eq!(ran.status, 0, "{}", ran.out);
    for sidecar in [a, b] {
        let proxy = sidecar.call("GET", "/api/proxies/p", "").1;
        assert!(proxy["rules"] == serde_json::json!([]) && proxy["guards"] == serde_json::json!([]));
    }
}

#[test]
fn every_sidecar_is_clean_soon_after_the_experiment_is_killed() {
    let origin = Origin::http();
    let sidecars = [(); 3].map(|()| Tarpit::http(&origin, &[]));
    let experiment = start(&experiment(&sidecars.each_ref(), "1h", ""), &[]);
    sidecars.iter().for_each(|sidecar| sidecar.wait_for("rule_armed", 1));
    experiment.signal(Signal::KILL);
    let ((), took) = timed(|| sidecars.iter().for_each(|sidecar| sidecar.wait_for("rule_armed", 0)));
    assert!(took < ms(10_000) && sidecars[0].connect().get("/").body == b"ok");
}

#[test]
fn a_sidecar_that_is_unreachable_or_would_refuse_stops_the_run_before_any_fault() {
    let origin = Origin::http();
    let (good, raw, stopped) = (Tarpit::http(&origin, &[]), Tarpit::tcp(&origin, &[]), Tarpit::http(&origin, &[]));
    stopped.signal(Signal::STOP);
    for (bad, cause) in [(&raw, "raw TCP"), (&stopped, "cannot reach")] {
        let ran = finish(start(&experiment(&[&good, bad], "1h", ""), &[]));
        assert!(
            ran.status == 2 && ran.out.contains(cause) && ran.out.contains(&bad.address_at("/admin").to_string()),
            "{}",
            ran.out
        );
    }
    assert!(!good.log().contains("armed"));
}

#[test]
fn a_restarted_sidecar_is_armed_again_and_a_lost_one_is_reported() {
    let origin = Origin::http();
    // An address of its own, so that no other test can take the port during the restart.
    let sidecar = |admin: &str| Tarpit::with_flags(&origin.address.to_string(), &[], &["--admin", admin]);
    let (first, lost) = (sidecar(if cfg!(target_os = "linux") { "127.0.0.77:0" } else { "0" }), sidecar("0"));
    let [admin, lost_admin] = [&first, &lost].map(|sidecar| sidecar.address_at("/admin").to_string());
    let experiment = start(&experiment(&[&first, &lost], "1h", ""), &[]);
    first.wait_for("rule_armed", 1);
    drop(first);
    lost.signal(Signal::STOP);
    let second = sidecar(&admin);
    second.wait_for("rule_armed", 1);
    experiment.signal(Signal::INT);
    let out = finish(experiment).out;
    assert!(out.contains("restarted, and was armed again") && out.contains(&format!("{lost_admin} was lost")), "{out}");
    assert_eq!(second.metric("rule_armed"), 0.0);
}

#[test]
fn clearing_one_sidecar_aborts_the_experiment_everywhere() {
    let origin = Origin::http();
    let (a, b) = (Tarpit::http(&origin, &[]), Tarpit::http(&origin, &[]));
    let experiment = start(&experiment(&[&a, &b], "1h", ""), &[]);
    a.wait_for("rule_armed", 1);
    a.steer(&["clear"]);
    let ran = finish(experiment);
    assert!(ran.status == 1 && ran.out.contains("someone has cleared"), "{}", ran.out);
    assert_eq!([a, b].map(|sidecar| sidecar.metric("rule_armed")), [0.0; 2]);
}

#[test]
fn a_sidecar_that_misses_the_start_of_a_phase_makes_the_run_invalid() {
    let origin = Origin::http();
    let sidecar = |admin: &str| Tarpit::with_flags(&origin.address.to_string(), &[], &["--admin", admin]);
    let (first, steady) = (sidecar(if cfg!(target_os = "linux") { "127.0.0.78:0" } else { "0" }), sidecar("0"));
    let admin = first.address_at("/admin").to_string();
    let file = experiment(&[&first, &steady], "1h", "").replace("500ms", "3s");
    let experiment = start(&file, &[]);
    experiment.wait_for("experiment_phase phase=fine", 1);
    drop(first);
    steady.wait_for("rule_armed", 1);
    let second = sidecar(&admin);
    second.wait_for("rule_armed", 1);
    experiment.signal(Signal::INT);
    let out = finish(experiment).out;
    assert!(out.contains(&format!("{admin} was unreachable as a phase began")), "{out}");
}
