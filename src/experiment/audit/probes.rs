//! What the healthy call looks like, and so which fault trips each timer. Pure.

use std::collections::HashMap;
use std::time::Duration;

use http::Method;

use super::stage::Run;
use crate::net::{self, Phase};
use crate::proxy::{Event, Traced};
use crate::report::{Answer, Card, Question};
use crate::units::Time;

/// More than both kernels and the proxy's read-ahead take in, so that the caller's write has to wait.
const BLOCKING_UPLOAD: u64 = 12 << 20;
/// Between dripped bytes: short, since some callers look at their deadline only as bytes come.
const GAP: Duration = Duration::from_millis(100);
/// A TLS record of at most this size is a goodbye, not a request.
const TLS_ALERT: u64 = 31;

pub struct Shape {
    /// Exchanges on HTTP, and connections on TCP.
    pub calls: usize,
    pub tcp: Option<Turn>,
    /// The method and path of each HTTP call.
    targets: Vec<(Option<Method>, Option<String>)>,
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
    pub rule: String,
    /// How long the fault can keep a caller waiting.
    pub lasts: Duration,
    /// The real answer is too short for the fault, so one of this many spaces takes its place.
    pub filler: Option<usize>,
    /// The proxy cannot see the caller give up, but the kernel shows its socket leaving this phase.
    pub watch: Option<Phase>,
}

impl Shape {
    pub fn of(healthy: &Run, ends_tls: bool) -> Shape {
        let mut shape = Shape {
            calls: 0,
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
                Event::Ended { traced, is_grpc, .. } if traced.method.is_some() => {
                    if shape.calls == 0 {
                        (shape.is_grpc, shape.answer) = (*is_grpc, traced.body);
                    }
                    shape.calls += 1;
                    shape.targets.push((traced.method.clone(), traced.path.clone()));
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

    /// Whether it is no repeat of `first`, but a call that the command makes when healthy too.
    pub fn is_other_call(&self, call: &Traced, first: &Traced) -> bool {
        (&call.method, &call.path) != (&first.method, &first.path)
            && self.targets.iter().any(|(method, path)| (method, path) == (&call.method, &call.path))
    }

    /// `card` has the answers so far. An error says why the question does not apply.
    pub fn plan(&self, question: Question, card: &Card, wait: Duration) -> Result<Plan, &'static str> {
        let plan = |rule: &str| Plan { question, rule: rule.to_owned(), lasts: wait, filler: None, watch: None };
        let within_answer = |fault: &str| {
            let bytes = self.tcp.map_or(0, |turn| turn.received_before) + (self.answer / 2).min(1 << 10);
            plan(&format!("{fault}: {{ at: response, bytes: {bytes} }}"))
        };
        let needs = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        if matches!(question, Question::Idle | Question::Deadline | Question::Truncated) {
            needs(!self.is_opaque, "the answer is encrypted; give an https:// or tls:// upstream and --tls")?;
            needs(self.answer > 0, "the answer has no body")?;
        }
        Ok(match (question, self.tcp) {
            (Question::Connect, _) if !net::CAN_BLACKHOLE => return Err("only Linux can make connects time out"),
            (Question::Connect, _) => Plan { watch: Some(Phase::Connecting), ..plan("outage: blackhole") },
            (Question::Handshake, _) => {
                needs(self.has_handshake, "the call has no handshake").map(|()| plan("hang: accept"))?
            }
            (Question::Write, _) => {
                needs(self.upload >= BLOCKING_UPLOAD, "the request is under 12 MiB, so buffers may take all of it")?;
                Plan { watch: Some(Phase::Open), ..plan("hang: request") }
            }
            (Question::FirstByte, Some(Turn { sent: 0, .. })) => return Err("no request was answered"),
            // The end of the request is withheld, since TLS makes the size of what is received vary.
            (Question::FirstByte, Some(Turn { sent_before, sent, received_before: 1.., .. })) => {
                plan(&format!("hang: {{ at: request, bytes: {} }}", sent_before + sent - (sent / 2).clamp(1, 16)))
            }
            (Question::FirstByte, _) => plan("hang: response"),
            (Question::Idle, _) => within_answer("hang"),
            (Question::Deadline, _) => self.drip(plan(""), card),
            (Question::Reset, _) => plan("reset: request"),
            (Question::Unavailable | Question::LostReply, Some(_)) => return Err("it needs an HTTP upstream"),
            (Question::Unavailable, _) if self.is_grpc => plan("respond: { grpc_status: UNAVAILABLE }"),
            (Question::Unavailable, _) => plan("respond: 503"),
            (Question::LostReply, _) => {
                let is_idempotent =
                    self.targets.first().and_then(|(method, _)| method.as_ref()).is_none_or(Method::is_idempotent);
                needs(!is_idempotent, "the call is not a POST or a PATCH, so repeating it does no harm")?;
                plan("close: response")
            }
            (Question::Truncated, _) => within_answer("close"),
        })
    }

    /// The gaps stay well below the idle timer, and together outlast the wait where they can.
    fn drip(&self, plan: Plan, card: &Card) -> Plan {
        let idle = if let Some(Answer::Timer(idle)) = card.answer_to(Question::Idle) { *idle } else { Duration::MAX };
        let gaps = u32::try_from(self.answer - 1).unwrap_or(u32::MAX);
        let can_fill = self.tcp.is_none() && !self.is_grpc;
        let stretched = if can_fill { GAP } else { GAP.max(plan.lasts * 3 / 2 / gaps.max(1)) };
        let gap = Duration::from_millis((stretched.min(idle / 3).as_millis() as u64).max(1));
        let is_too_short = gap.saturating_mul(gaps) < plan.lasts * 5 / 4;
        let from = self.tcp.map(|turn| format!(", bytes: {}", turn.received_before)).unwrap_or_default();
        Plan {
            rule: format!("drip: {{ size: 1B, gap: {}{from} }}", Time(gap)),
            filler: (can_fill && is_too_short)
                .then(|| ((2.0 * plan.lasts.div_duration_f64(gap)) as usize + 2).min(16 << 20)),
            lasts: if can_fill { plan.lasts } else { plan.lasts.min(gap.saturating_mul(gaps)) },
            ..plan
        }
    }
}

impl Turn {
    fn next(self, sent: u64) -> Turn {
        let (sent_before, received_before) = (self.sent_before + self.sent, self.received_before + self.received);
        Turn { sent_before, sent, received_before, received: 0 }
    }
}
