//! Callers that leave, and callers that only seem to.

use std::thread;

use crate::support::*;

#[test]
fn a_whole_request_is_delivered_and_answered_after_a_half_close() {
    let origin = Origin::http();
    let tarpit = Tarpit::http(&origin, &[]);
    for body in [&b"{}"[..], &pattern(2_000_000)].repeat(10) {
        assert!(tarpit.connect().post("/sleep/5", body).half_close().message().body == body);
    }
    (0..20).for_each(|_| _ = tarpit.connect().post("/forgotten", b"{}"));
    eventually("all are delivered", || origin.seen().len() == 40);
    tarpit.wait_until_empty();
}

#[test]
fn a_late_fin_counts_as_giving_up_and_is_passed_on_but_the_answer_still_is_too() {
    let origin = Origin::manual();
    let tarpit = Tarpit::http(&origin, &[]);
    let mut caller = tarpit.connect();
    caller.ask("/");
    let mut server = origin.accept();
    server.message();
    thread::sleep(ms(100));
    caller.half_close();
    assert_eq!(server.rest(), (Vec::new(), Ended::Fin));
    tarpit.wait_for("requests_total outcome=abandoned", 1);
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    assert_eq!(caller.message().body, b"ok");
    assert_eq!(tarpit.metric("requests_total"), 1.0);
}

#[test]
#[cfg(target_os = "linux")]
fn uploads_that_leave_a_hang_are_all_seen_to_leave_and_never_forwarded() {
    let origin = Origin::http();
    let tarpit = Tarpit::with_flags(&origin.address.to_string(), &["hang: request"], &["--max-buffer", "4MiB"]);
    let callers: Vec<_> =
        [800_000, 2_500_000].repeat(10).into_iter().map(|size| (tarpit.connect(), pattern(size))).collect();
    for (mut caller, body) in callers {
        caller.stream().set_write_timeout(Some(ms(50))).unwrap();
        caller.post("/pay", &body);
    }
    tarpit.wait_for("requests_total outcome=abandoned", 20);
    tarpit.wait_until_empty();
    tarpit.set_rules(&[]);
    assert!(origin.seen().is_empty());
}

#[test]
#[cfg(target_os = "linux")]
fn callers_that_left_during_a_blackhole_are_closed_once_it_is_lifted() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let [mut aborted, mut closed, mut staying] = [(); 3].map(|()| tarpit.connect());
    [&mut aborted, &mut closed, &mut staying].into_iter().for_each(|caller| _ = caller.echo("a"));
    tarpit.set_rules(&["outage: blackhole"]);
    aborted.reset();
    drop(closed);
    tarpit.set_rules(&[]);
    tarpit.wait_for("connections_open", 1);
    staying.echo("b");
}

#[test]
fn a_message_without_a_reply_leaves_a_tcp_connection_idle_and_healthy() {
    let origin = Origin::manual();
    let file =
        format!("proxies: {{ p: {{ listen: 0, upstream: 'tcp://{}', guards: [{{ timeout: 1s }}] }} }}", origin.address);
    let tarpit = Tarpit::with_file(&file, &[]);
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    for _ in 0..2 {
        caller.send("query");
        server.expect("query").send("rows");
        caller.expect("rows").send("close statement");
        server.expect("close statement");
        thread::sleep(ms(1_100));
        tarpit.wait_for("in_flight", 0);
    }
    drop(caller);
    assert_eq!(server.rest().1, Ended::Fin);
    drop(server);
    tarpit.wait_until_empty();
    assert_eq!((tarpit.metric("requests_total outcome=forwarded"), tarpit.metric("requests_total")), (2.0, 2.0));
    assert!(tarpit.metric("blocked_seconds_total") < 1.0 && tarpit.metric("request_duration_seconds_sum") < 1.0);

    assert!(tarpit.reload(&file.replace("guards", "always_replies: true, guards")));
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    caller.send("query");
    server.expect("query").send("rows");
    assert_eq!(caller.expect("rows").send("slow query").rest().1, Ended::Reset);
}

#[test]
#[cfg(target_os = "linux")]
fn nothing_that_a_command_started_outlives_tarpit() {
    use rustix::process::Signal;

    for signal in [Some(Signal::TERM), Some(Signal::KILL), None] {
        let script = format!(
            "setsid sh -c 'echo $$ > next; mv next pid; exec sleep 60' & {}",
            match signal {
                Some(_) => "wait",
                None => "until [ -e pid ]; do sleep 0.01; done",
            }
        );
        let flags = ["run", "--listen", "0", "--upstream", "1", "--", "sh", "-c", &script];
        let mut tarpit = Tarpit::start(tarpit_command().args(flags), tempfile::tempdir().unwrap());
        eventually("the worker runs", || tarpit.path("pid").exists());
        let worker = format!("/proc/{}", std::fs::read_to_string(tarpit.path("pid")).unwrap().trim());
        signal.inspect(|signal| tarpit.signal(*signal));
        tarpit.wait_until_gone();
        eventually("the worker has ended", || !std::path::Path::new(&worker).exists());
    }
}

#[test]
fn a_prompt_half_close_keeps_an_answer_that_has_begun() {
    let origin = Origin::manual();
    let tarpit = Tarpit::with_file(
        &format!("proxies: {{ p: {{ listen: 0, upstream: '{}', guards: [{{ timeout: 9s }}] }} }}", origin.address),
        &[],
    );
    let mut caller = tarpit.connect();
    caller.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n");
    let mut server = origin.accept();
    server.head();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nab");
    caller.head();
    caller.send("hi").half_close();
    server.expect("hi").send("cd");
    assert_eq!(caller.rest().0, b"abcd");
    tarpit.wait_for("requests_total outcome=forwarded", 1);
}
