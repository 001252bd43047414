//! What the healthy call looks like, and so which fault trips each timer. Pure.

use std::collections::HashMap;
use std::time::Duration;

use http::{Method, StatusCode};

use super::run::Run;
use crate::metrics::Record;
use crate::net::SocketState;
use crate::relay::Event;
use crate::report::{Answer, Card, Question};
use crate::spec::{Ending, Fault, LocalReply, Offset, Outage, Pace, Point, Scope, Stage, Step};
use crate::units::Time;
use crate::{grpc, net};

/// More than both kernels and the proxy's read-ahead take in, so that the caller's write has to wait.
const BLOCKING_UPLOAD: u64 = 12 << 20;
/// The gap between dripped bytes. It is short, since some callers check their deadline only when bytes arrive.
const GAP: Duration = Duration::from_millis(100);
/// A TLS record of at most this size is a closing alert, not a request.
const TLS_ALERT: u64 = 31;

pub struct Shape {
    /// Exchanges on HTTP, and connections on TCP.
    pub calls: usize,
    pub tcp: Option<Turn>,
    /// Whether the call cannot be sent anywhere but to the real dependency.
    pub has_fixed_upstream: bool,
    /// The method and path of each HTTP call.
    targets: Vec<(Method, String)>,
    is_grpc: bool,
    has_handshake: bool,
    /// TLS that the proxy only relays, and so cannot see into.
    is_opaque: bool,
    upload: u64,
    /// The size of the answer's body, or of the TCP turn's answer.
    answer: u64,
}

/// Where in its connection the last answered request lies.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    sent_before: u64,
    sent: u64,
    received_before: u64,
    received: u64,
}

pub struct Plan {
    pub question: Question,
    pub fault: Fault,
    /// How long the fault can keep a caller waiting.
    pub lasts: Duration,
    /// If the real response is too short for the fault, one of this many spaces replaces it.
    pub filler: Option<usize>,
    /// The socket state to watch in the kernel, where the proxy itself cannot see the caller give up.
    pub watch: Option<SocketState>,
}

impl Shape {
    pub fn of(healthy: &Run, ends_tls: bool) -> Shape {
        let mut shape = Shape {
            calls: 0,
            has_fixed_upstream: false,
            tcp: None,
            targets: Vec::new(),
            is_grpc: false,
            has_handshake: ends_tls,
            is_opaque: false,
            upload: healthy.uploaded,
            answer: 0,
        };
        let mut connections = HashMap::<_, Vec<Turn>>::new();
        for trace in &healthy.traces {
            let turns = connections.entry(trace.peer).or_insert_with(|| vec![Turn::default()]);
            let at = turns.len() - 1;
            match &trace.event {
                Event::Ended(record) if record.request().is_some() => {
                    if shape.calls == 0 {
                        let answer = record.details.as_ref().map_or(0, |details| details.response_bytes);
                        (shape.is_grpc, shape.answer) = (record.is_grpc, answer);
                    }
                    shape.calls += 1;
                    shape.targets.extend(record.request().cloned());
                }
                Event::Sent { bytes, begins_tls } => {
                    shape.is_opaque |= begins_tls;
                    match turns[at].received {
                        0 => turns[at].sent += bytes,
                        _ => turns.push(turns[at].next(*bytes)),
                    }
                }
                Event::Received { bytes } => turns[at].received += bytes,
                _ => {}
            }
        }
        if shape.calls == 0 {
            let least = if shape.is_opaque { TLS_ALERT } else { 0 };
            let answered = connections.values().flatten().filter(|turn| turn.sent.min(turn.received) > least);
            let turn = answered.max_by_key(|turn| turn.sent_before).copied().unwrap_or_default();
            shape.has_handshake |= turn.received_before > 0 || turn.sent == 0;
            (shape.calls, shape.tcp, shape.answer) = (connections.len(), Some(turn), turn.received);
        }
        shape
    }

    /// Whether `call` is another of the command's healthy calls, and not a retry of `first`.
    pub fn is_other_call(&self, call: &Record, first: &Record) -> bool {
        call.request() != first.request() && call.request().is_some_and(|request| self.targets.contains(request))
    }

    /// `card` has the answers so far. An error says why the question does not apply.
    pub fn plan(&self, question: Question, card: &Card, wait: Duration) -> Result<Plan, &'static str> {
        let plan = |fault| Plan { question, fault, lasts: wait, filler: None, watch: None };
        let within_answer = || {
            let bytes = self.tcp.map_or(0, |turn| turn.received_before) + (self.answer / 2).min(1 << 10);
            Point::after(Stage::Response, bytes)
        };
        let [accept, request, response] = [Stage::Accept, Stage::Request, Stage::Response].map(Point::before);
        let needs = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        if matches!(question, Question::Idle | Question::Deadline | Question::Truncated) {
            needs(!self.is_opaque, "the answer is encrypted; give --tls, and any upstream as https:// or tls://")?;
            needs(self.answer > 0, "the answer has no body")?;
        }
        Ok(match (question, self.tcp) {
            (Question::Connect, _) if !net::CAN_BLACKHOLE => return Err("only Linux can make connects time out"),
            (Question::Connect, _) => Plan {
                watch: Some(SocketState::Connecting),
                ..plan(Fault::new("outage", accept, Step::Outage(Outage::Blackhole)))
            },
            (Question::Handshake, _) => {
                needs(self.has_handshake, "the call has no handshake").map(|()| plan(hang(accept)))?
            }
            (Question::Write, _) => {
                needs(self.upload >= BLOCKING_UPLOAD, "the request is under 12 MiB, so buffers may take all of it")?;
                Plan { watch: Some(SocketState::Open), ..plan(hang(request)) }
            }
            (Question::FirstByte, Some(Turn { sent: 0, .. })) => return Err("no request was answered"),
            // The end of the request is withheld, since TLS makes the size of what is received vary.
            (Question::FirstByte, Some(Turn { sent_before, sent, received_before: 1.., .. })) => {
                plan(hang(Point::after(Stage::Request, sent_before + sent - (sent / 2).clamp(1, 16))))
            }
            (Question::FirstByte, _) => plan(hang(response)),
            (Question::Idle, _) => plan(hang(within_answer())),
            (Question::Deadline, _) => self.drip(card, wait),
            (Question::Reset, _) => {
                plan(Fault::ending("reset", request, Ending::Reset { scope: Scope::Stream, code: None }))
            }
            (Question::Unavailable | Question::LostReply, Some(_)) => return Err("it needs an HTTP upstream"),
            (Question::Unavailable, _) if self.is_grpc => {
                plan(respond(LocalReply { grpc_status: Some(grpc::UNAVAILABLE), ..LocalReply::default() }))
            }
            (Question::Unavailable, _) => {
                plan(respond(LocalReply { status: Some(StatusCode::SERVICE_UNAVAILABLE), ..LocalReply::default() }))
            }
            (Question::LostReply, _) => {
                let is_idempotent = self.targets.first().is_none_or(|(method, _)| method.is_idempotent());
                needs(!is_idempotent, "the call is not a POST or a PATCH, so repeating it does no harm")?;
                plan(close(response))
            }
            (Question::Truncated, _) => plan(close(within_answer())),
        })
    }

    /// The gaps stay well below the idle timer, and together outlast the wait where they can.
    fn drip(&self, card: &Card, wait: Duration) -> Plan {
        let idle = if let Some(Answer::Timer(idle)) = card.answer_to(Question::Idle) { *idle } else { Duration::MAX };
        let gaps = u32::try_from(self.answer - 1).unwrap_or(u32::MAX);
        let can_fill = self.tcp.is_none() && !self.is_grpc && !self.has_fixed_upstream;
        let stretched = if can_fill { GAP } else { GAP.max(wait * 3 / 2 / gaps.max(1)) };
        let gap = Duration::from_millis((stretched.min(idle / 3).as_millis() as u64).max(1));
        let is_too_short = gap.saturating_mul(gaps) < wait * 5 / 4;
        let from = Point::after(Stage::Response, self.tcp.map_or(0, |turn| turn.received_before));
        Plan {
            question: Question::Deadline,
            fault: Fault::new("drip", from, Step::Pace(Pace::Pieces { size: 1, gap })),
            filler: (can_fill && is_too_short).then(|| ((2.0 * wait.div_duration_f64(gap)) as usize + 2).min(16 << 20)),
            lasts: if can_fill { wait } else { wait.min(gap.saturating_mul(gaps)) },
            watch: None,
        }
    }
}

impl Plan {
    /// The fault as `--rule` takes it, for the report card.
    pub fn rule(&self) -> String {
        let Fault { kind, point, step } = &self.fault;
        let (stage, bytes) = (
            Point::before(point.stage),
            if let Some(Offset::Bytes(bytes)) = point.offset { Some(bytes) } else { None },
        );
        match (step, bytes) {
            (Step::Outage(outage), _) => format!("{kind}: {outage}"),
            (Step::Pace(Pace::Pieces { gap, .. }), Some(0)) => format!("{kind}: {{ size: 1B, gap: {} }}", Time(*gap)),
            (Step::Pace(Pace::Pieces { gap, .. }), Some(bytes)) => {
                format!("{kind}: {{ size: 1B, gap: {}, bytes: {bytes} }}", Time(*gap))
            }
            (Step::End { ending: Ending::Respond(reply), .. }, _) if reply.status.is_some() => {
                format!("{kind}:{reply}")
            }
            (Step::End { ending: Ending::Respond(reply), .. }, _) => format!("{kind}: {{ grpc_status:{reply} }}"),
            (_, Some(bytes)) => format!("{kind}: {{ at: {stage}, bytes: {bytes} }}"),
            (_, None) => format!("{kind}: {stage}"),
        }
    }
}

fn hang(point: Point) -> Fault {
    Fault::new("hang", point, Step::Hang(Scope::Stream))
}

fn close(point: Point) -> Fault {
    Fault::ending("close", point, Ending::Close(Scope::Connection))
}

pub fn respond(reply: LocalReply) -> Fault {
    Fault::ending("respond", Point::before(Stage::Request), Ending::Respond(reply.into()))
}

impl Turn {
    fn next(self, sent: u64) -> Turn {
        let (sent_before, received_before) = (self.sent_before + self.sent, self.received_before + self.received);
        Turn { sent_before, sent, received_before, received: 0 }
    }
}

#[test]
fn the_rule_on_the_card_is_the_fault_that_was_armed() {
    use crate::spec::yaml::parse_inline;
    use crate::spec::{MatchContext, Protocol, Rule};
    let turn = Turn { sent_before: 9, sent: 40, received_before: 7, received: 500 };
    for (tcp, is_grpc) in [(None, false), (None, true), (Some(turn), false)] {
        let targets = vec![(Method::POST, "/".into())];
        let shape = Shape {
            calls: 1,
            has_fixed_upstream: false,
            tcp,
            targets,
            is_grpc,
            has_handshake: true,
            is_opaque: false,
            upload: 1 << 30,
            answer: 500,
        };
        let protocol = if tcp.is_some() { Protocol::Tcp } else { Protocol::Http };
        let context = MatchContext::new(protocol);
        let questions = Question::TIMERS.into_iter().chain(super::QUESTIONS_AFTER_TIMERS);
        for plan in questions.filter_map(|question| shape.plan(question, &Card::default(), GAP * 50).ok()) {
            let node = parse_inline("", &plan.rule()).unwrap();
            assert!(*Rule::read(&node, context).unwrap().0.fault == plan.fault, "{}", plan.rule());
        }
    }
}
