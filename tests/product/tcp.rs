//! Raw TCP: the wire, turns and faults.

use std::thread;

use crate::support::*;

#[test]
fn a_half_closed_client_still_gets_its_reply() {
    let origin = Origin::manual();
    for rules in [&[][..], &["delay: { by: 50ms, at: accept }", "delay: 100ms", "delay: { by: 100ms, at: response }"]] {
        let tarpit = Tarpit::tcp(&origin, rules);
        let mut caller = tarpit.connect();
        caller.send("question").half_close();
        let mut server = origin.accept();
        assert_eq!(server.rest(), (b"question".to_vec(), Ended::Fin));
        server.send("answer").half_close();
        assert_eq!(caller.rest(), (b"answer".to_vec(), Ended::Fin));
        tarpit.wait_until_empty();
    }
}

#[test]
fn a_greeting_and_resets_pass_both_ways() {
    let origin = Origin::manual();
    let tarpit = Tarpit::tcp(&origin, &[]);
    for caller_resets in [true, false] {
        let (mut caller, mut server) = (tarpit.connect(), origin.accept());
        server.send("hello");
        caller.expect("hello");
        let (leaver, mut stayer) = if caller_resets { (caller, server) } else { (server, caller) };
        leaver.reset();
        assert_eq!(stayer.rest().1, Ended::Reset);
    }
    tarpit.wait_until_empty();
}

#[test]
fn a_large_transfer_arrives_whole_and_a_delay_shifts_it_once() {
    let (origin, sent) = (Origin::echo(), pattern(40_000_000));
    for (rules, least) in [(&[][..], 0), (&["delay: 500ms"], 500)] {
        let tarpit = Tarpit::tcp(&origin, rules);
        let mut caller = tarpit.connect();
        let (mut sender, sent) = (Peer::new(caller.stream()), &sent);
        let (received, took) = thread::scope(|scope| {
            timed(|| {
                scope.spawn(move || _ = sender.send(sent).half_close());
                caller.rest().0
            })
        });
        assert!(received == *sent && took >= ms(least) && took < ms(10_000), "{took:?}");
    }
}

#[test]
fn only_an_unanswered_turn_is_in_flight() {
    let origin = Origin::manual();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    assert_eq!((tarpit.metric("connections_open"), tarpit.metric("in_flight")), (1.0, 0.0));
    caller.send("a");
    server.expect("a");
    caller.send("b");
    server.expect("b");
    assert_eq!(tarpit.metric("in_flight"), 1.0);
    server.send("c");
    caller.expect("c");
    assert_eq!((tarpit.metric("in_flight"), tarpit.metric("requests_total outcome=forwarded")), (0.0, 1.0));
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    caller.send("d");
    server.expect("d");
    thread::sleep(ms(100));
    drop(caller);
    tarpit.wait_for("requests_total outcome=abandoned", 1);
    assert!(tarpit.metric("caller_gave_up_seconds_sum") >= 0.1);
}

#[test]
fn a_rule_draws_once_for_a_connection_unless_per_turn() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &["reset: request, every: 2"]);
    tarpit.connect().echo("a").echo("b").echo("c");
    assert_eq!(tarpit.connect().send("a").rest(), (Vec::new(), Ended::Reset));
    tarpit.set_rules(&["close: response, every: 3, per: turn"]);
    assert_eq!(tarpit.connect().echo("a").echo("b").send("c").rest(), (Vec::new(), Ended::Fin));
    tarpit.set_rules(&["delay: 100ms, per: turn, first: 2"]);
    assert!(timed(|| _ = tarpit.connect().echo("a").echo("b").echo("c")).1 >= ms(200));
    assert_eq!(tarpit.metric("faults_total fault=delay"), 2.0);
}

#[test]
fn a_new_rule_reaches_open_connections_and_counts_bytes_from_then() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let mut caller = tarpit.connect();
    caller.echo("before");
    tarpit.set_rules(&["hang: request"]);
    assert!(caller.send("held").is_silent());
    assert_eq!(tarpit.metric("in_flight"), 1.0);
    tarpit.set_rules(&["reset: { at: response, bytes: 6 }"]);
    assert_eq!(caller.expect("held").send("0123").rest(), (b"01".to_vec(), Ended::Reset));
}

#[test]
fn a_window_opens_and_closes_on_an_open_connection() {
    let origin = Origin::echo();
    let tarpit = Tarpit::tcp(&origin, &["hang: response, start: 300ms, for: 500ms, repeat: 1s"]);
    let mut caller = tarpit.connect();
    eventually("two windows", || {
        caller.echo("ping");
        tarpit.metric("faults_total") >= 2.0
    });
}

#[test]
fn a_fin_during_a_hang_means_that_the_caller_left() {
    let origin = Origin::echo();
    for point in ["accept", "request", "response", "{ at: response, bytes: 2 }"] {
        let tarpit = Tarpit::tcp(&origin, &[&format!("hang: {point}")]);
        let mut caller = tarpit.connect();
        caller.send(pattern(500_000));
        tarpit.wait_for("faults_active", 1);
        tarpit.wait_for("in_flight", 1);
        caller.half_close();
        tarpit.wait_until_empty();
    }
}

#[test]
fn stream_faults_and_starve_work_on_tcp() {
    let origin = Origin::echo();
    for rule in
        ["throttle: 20B/s", "drip: { size: 2B, gap: 100ms, at: request }", "starve: { workers: 1, hold: 200ms }"]
    {
        let tarpit = Tarpit::tcp(&origin, &[rule]);
        let mut first = tarpit.connect();
        assert!(timed(|| _ = first.echo("012345")).1 >= ms(200), "{rule}");
        // An idle connection holds no worker.
        tarpit.connect().echo("a");
    }
    assert_eq!(Tarpit::tcp(&origin, &["corrupt: body"]).connect().send([0]).take(1), [0xff]);
}

#[test]
fn a_large_upload_to_a_slow_upstream_that_has_half_closed_arrives_whole() {
    let (origin, sent) = (Origin::manual(), pattern(12_000_000));
    let tarpit = Tarpit::tcp(&origin, &[]);
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    server.half_close();
    assert_eq!(caller.rest().1, Ended::Fin);
    thread::scope(|scope| {
        scope.spawn(|| _ = caller.send(&sent).half_close());
        for piece in sent.chunks(100_000) {
            thread::sleep(ms(2));
            assert!(server.take(piece.len()) == piece);
        }
    });
    assert_eq!(server.rest(), (Vec::new(), Ended::Fin));
}

#[test]
fn writing_to_an_upstream_that_has_closed_fails() {
    let origin = Origin::manual();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let mut caller = tarpit.connect().stream();
    drop(origin.accept());
    eventually("a write fails", || std::io::Write::write(&mut caller, b"x").is_err());
    tarpit.wait_until_empty();
}

#[test]
fn a_delay_for_each_turn_is_never_early_when_turns_overlap() {
    let tarpit = Tarpit::tcp(&Origin::echo(), &["delay: 100ms, per: turn"]);
    let mut receiver = tarpit.connect();
    let (mut sender, started) = (Peer::new(receiver.stream()), std::time::Instant::now());
    thread::spawn(move || {
        for _ in 0..20 {
            sender.send(started.elapsed().as_micros().to_be_bytes());
            thread::sleep(ms(35));
        }
    });
    for _ in 0..20 {
        let sent_at = u128::from_be_bytes(receiver.take(16).try_into().unwrap());
        assert!(started.elapsed().as_micros() - sent_at >= 100_000);
    }
}

#[test]
fn every_corrupted_turn_counts_as_injected_and_held_bytes_as_buffered() {
    let tarpit = Tarpit::tcp(&Origin::echo(), &["corrupt: { share: 100% }"]);
    let mut caller = tarpit.connect();
    (0..3).for_each(|_| assert_eq!(caller.send([0]).take(1), [0xff]));
    assert_eq!(tarpit.metric("requests_total outcome=injected"), 3.0);
    tarpit.set_rules(&["hang: response"]);
    caller.send(pattern(1_000));
    tarpit.wait_for("buffered_bytes", 1_000);
}

#[test]
fn idle_connections_draw_when_a_rule_is_armed_or_its_time_comes() {
    let origin = Origin::echo();
    for rule in ["hang: request, first: 3", "hang: request, first: 3, start: 100ms"] {
        let tarpit = Tarpit::tcp(&origin, &[]);
        let mut old = [(); 3].map(|()| tarpit.connect());
        old.iter_mut().for_each(|caller| _ = caller.echo("a"));
        tarpit.steer(&["inject", "p", rule, "--name", "r"]);
        eventually("all have drawn", || tarpit.call("GET", "/api/proxies/p/rules/r", "").1["matched"] == 3);
        tarpit.connect().echo("new");
        assert!(old.iter_mut().all(|caller| caller.send("b").is_silent()));
    }
}

#[test]
fn a_pause_within_a_message_loses_no_fault_and_an_old_deadline_resets_nothing() {
    let origin = Origin::manual();
    let rule = "{ delay: { by: 50ms, at: response }, per: turn, first: 1 }";
    let keys = format!("listen: 0, upstream: 'tcp://{}', guards: [{{ timeout: 1s }}]", origin.address);
    let tarpit = Tarpit::with_file(&format!("proxies: {{ p: {{ {keys}, rules: [{rule}] }} }}"), &[]);
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    caller.send("a");
    std::thread::sleep(ms(150));
    caller.send("b");
    server.expect("ab").send("c");
    caller.expect("c").send("needs no reply");
    assert_eq!(tarpit.metric("faults_total"), 1.0);

    tarpit.steer(&["inject", "p", "delay: { by: 20ms, at: response }"]);
    std::thread::sleep(ms(1_200));
    server.send("news");
    caller.expect("news");
}

#[test]
fn a_rule_that_is_armed_during_a_bulk_transfer_takes_effect_and_loses_no_byte() {
    let origin = Origin::manual();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let (mut caller, mut server, data) = (tarpit.connect(), origin.accept(), pattern(48 << 20));
    let sent = data.clone();
    let sender = std::thread::spawn(move || _ = server.send(sent));
    let mut received = caller.take(8 << 20);
    tarpit.set_rules(&["hang: { at: response, bytes: 1MiB }"]);
    let reader = std::thread::spawn(move || caller.rest().0);
    tarpit.wait_for("faults_active", 1);
    assert!(!reader.is_finished() && !sender.is_finished());
    tarpit.set_rules(&[]);
    received.extend(reader.join().unwrap());
    assert!(received == data);
}

#[test]
fn a_bulk_transfer_goes_on_past_urgent_data() {
    let origin = Origin::manual();
    let tarpit = Tarpit::tcp(&origin, &[]);
    let (mut caller, mut server) = (tarpit.connect(), origin.accept());
    server.send(pattern(30_000));
    caller.take(30_000);
    socket2::SockRef::from(&server.stream()).send_out_of_band(b"!").unwrap();
    server.send("more");
    caller.expect("more");
}
