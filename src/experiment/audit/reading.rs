//! From what a caller did under a fault to its timer and its attempts. Pure.

use std::collections::HashMap;
use std::time::Duration;

use super::probes::{Plan, Shape};
use super::run::Run;
use crate::metrics::{Outcome, Record};
use crate::net::Instant;
use crate::relay::{Event, Trace};
use crate::report::{Answer, Card, Probe, Question};

/// A command that succeeds this soon after the answer's head was not waiting for its body.
const AT_ONCE: Duration = Duration::from_millis(150);

struct Attempt {
    began: Instant,
    ended: Option<Instant>,
    /// How long the caller waited before it gave up, if it did.
    timer: Option<Duration>,
    /// How long the caller had waited when the upstream ended the wait, if it did.
    cut_short: Option<Duration>,
}

/// `card` has the answers so far.
pub fn read(run: &Run, plan: Plan, shape: &Shape, card: &Card) -> Probe {
    let question = plan.question;
    let first_byte =
        if let Some(Answer::Timer(time)) = card.answer_to(Question::FirstByte) { Some(*time) } else { None };
    let attempts = match plan.watch {
        Some(_) => run.sockets.iter().map(|(began, left)| Attempt::until(*began, *left)).collect(),
        None if shape.tcp.is_some() || question == Question::Handshake => connections(run, question),
        None => exchanges(run, shape, question, first_byte),
    };
    let count = if shape.tcp.is_some() { attempts.len().div_ceil(shape.calls) } else { attempts.len() };
    // A reply that never comes is lost too, and a caller may repeat only after that.
    let after_a_wait = card.probes.iter().find(|probe| probe.question == Question::FirstByte && probe.attempts > 1);
    if let Some(Probe { rule, attempts, is_cut_off, backoff, .. }) =
        after_a_wait.filter(|_| question == Question::LostReply && count < 2)
    {
        let (rule, backoff) = (rule.clone(), backoff.clone());
        return Probe {
            question,
            rule,
            answer: Answer::Flag(true),
            attempts: *attempts,
            is_cut_off: *is_cut_off,
            backoff,
        };
    }
    let timer = attempts.iter().find_map(|attempt| attempt.timer).filter(|timer| *timer < plan.lasts);
    // A drip that has run its course ends like a timer, but in success.
    let timer = timer.filter(|timer| run.status != Some(0) || *timer < plan.lasts.mul_f64(0.95));
    // A caller with a tight timer may succeed soon after that timer, and has then waited.
    let at_once = first_byte.map_or(AT_ONCE, |time| AT_ONCE.min(time / 2));
    let answer = match (question, timer) {
        (Question::Connect | Question::Write, _) if attempts.is_empty() => Answer::Skipped(
            "the kernel did not list the caller's socket, so it may be in another network namespace".into(),
        ),
        _ if !run.has_fired => {
            Answer::Skipped("the call did not reach the fault, so it differs from run to run".into())
        }
        (Question::Reset | Question::Unavailable, _) => Answer::Counted,
        (Question::LostReply, _) if count > 1 => Answer::Flag(true),
        (Question::Truncated, _) if run.status.is_some() => Answer::Flag(run.status == Some(0)),
        (Question::LostReply, _) if !run.is_cut_off => Answer::Flag(false),
        (Question::LostReply | Question::Truncated, _) => Answer::Skipped("the call was not over within --wait".into()),
        (Question::Idle | Question::Deadline, Some(timer)) if timer < at_once && run.status == Some(0) => {
            Answer::Skipped("the caller does not wait for the answer's body".into())
        }
        (_, Some(timer)) => Answer::Timer(timer),
        (_, None) => match attempts.iter().map(|attempt| watched(attempt, run, plan.lasts)).max() {
            Some(time) if time >= AT_ONCE.min(plan.lasts) => Answer::NoTimer(time),
            _ => Answer::Skipped("the fault did not keep the caller waiting".into()),
        },
    };
    let backoff = attempts.windows(2).filter(|_| count > 1).filter_map(|pair| Some(pair[1].began - pair[0].ended?));
    let is_cut_off = run.is_cut_off && matches!(answer, Answer::Timer(_) | Answer::Counted | Answer::Flag(_));
    Probe {
        question,
        is_cut_off,
        rule: Some(plan.rule()),
        answer,
        attempts: count.max(usize::from(run.has_fired)),
        backoff: backoff.collect(),
    }
}

/// How long an attempt was watched. Start-up time varies, so nearly all of `lasts` counts as all of it.
fn watched(attempt: &Attempt, run: &Run, lasts: Duration) -> Duration {
    let time = attempt.cut_short.unwrap_or(attempt.ended.unwrap_or(run.ended) - attempt.began);
    if time > lasts.mul_f64(0.95) { lasts } else { time }
}

impl Attempt {
    fn until(began: Instant, left: Option<Instant>) -> Attempt {
        Attempt { began, ended: left, timer: left.map(|left| left - began), cut_short: None }
    }
}

/// The attempts on HTTP. A request that is still open at the end shows only as its connection.
fn exchanges(run: &Run, shape: &Shape, question: Question, first_byte: Option<Duration>) -> Vec<Attempt> {
    let (mut attempts, mut unused, mut first) = (Vec::new(), HashMap::new(), None);
    for Trace { peer, at, event, .. } in &run.traces {
        match event {
            Event::Connected => drop(unused.insert(peer, *at)),
            Event::Ended(record) if shape.is_other_call(record, first.get_or_insert(record)) => {
                unused.remove(peer);
            }
            Event::Ended(Record { began, outcome, stopped_at, .. }) => {
                // A timer starts before its connection is made, unless that was made ahead of time.
                let began = unused.remove(peer).filter(|connected| *began - *connected < AT_ONCE * 2).unwrap_or(*began);
                // If the wait matches the first-byte timer, a deadline ended it, so count from the start and not from
                // the stall.
                let is_deadline = |stopped: &Instant| {
                    first_byte.is_some_and(|time| {
                        (*at - began).abs_diff(time) < (*at - *stopped).abs_diff(time).min(time / 20)
                    })
                };
                let since =
                    stopped_at.filter(|stopped| question == Question::Idle && !is_deadline(stopped)).unwrap_or(began);
                let timer = (*outcome == Outcome::Abandoned).then(|| *at - since);
                attempts.push(Attempt { began, ended: Some(*at), timer, cut_short: None });
            }
            Event::Left => drop(unused.remove(peer)),
            _ => {}
        }
    }
    attempts.extend(unused.into_values().take(run.still_held).map(|began| Attempt::until(began, None)));
    attempts.sort_by_key(|attempt| attempt.began);
    attempts
}

fn connections(run: &Run, question: Question) -> Vec<Attempt> {
    let mut events = HashMap::<_, Vec<&Trace>>::new();
    run.traces.iter().for_each(|trace| events.entry(trace.peer).or_default().push(trace));
    let opened = events.values().filter(|events| matches!(events[0].event, Event::Connected));
    let mut attempts: Vec<_> = opened.map(|events| connection(events, question)).collect();
    attempts.sort_by_key(|attempt| attempt.began);
    attempts
}

/// The wait is the connection's longest silence. Under a drip there is none, so it runs from the request.
fn connection(events: &[&Trace], question: Question) -> Attempt {
    let is_abort = |trace: &&&Trace| trace.event.outcome() == Some(Outcome::Injected);
    let left = events.iter().find(|trace| matches!(trace.event, Event::Left)).map(|trace| trace.at);
    let ended = left.or(events.iter().find(is_abort).map(|trace| trace.at));
    // A hang withholds the upstream's end too, so that does not break the caller's silence.
    let is_withheld = |trace: &Trace| question == Question::Idle && matches!(trace.event, Event::Received { bytes: 0 });
    let is_move = |trace: &&&Trace| {
        trace.event.outcome().is_none() && !is_withheld(trace) && ended.is_none_or(|at| trace.at <= at)
    };
    let moves: Vec<_> = events.iter().filter(is_move).collect();
    let is_from_upstream = |trace: &Trace| matches!(trace.event, Event::Received { .. });
    let mut attempt = Attempt { began: events[0].at, ended, timer: None, cut_short: None };
    if question == Question::Deadline {
        let answered = moves.iter().rposition(|trace| matches!(trace.event, Event::Received { bytes: 1.. }));
        let asked = moves[..answered.unwrap_or(0)].iter().rfind(|trace| !is_from_upstream(trace));
        attempt.timer = left.zip(asked).map(|(left, asked)| left - asked.at);
    } else if let Some(silence) = moves.windows(2).max_by_key(|pair| pair[1].at - pair[0].at).filter(|_| left.is_some())
    {
        let time = silence[1].at - silence[0].at;
        // The upstream's own timer says nothing about the caller's.
        if question == Question::FirstByte && is_from_upstream(silence[1]) {
            attempt.cut_short = Some(time)
        } else {
            attempt.timer = Some(time)
        }
    }
    attempt
}
