//! The report card of an audit.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::table;
use super::terminal::paragraph;
use crate::analysis::Unit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question {
    Connect,
    Handshake,
    Write,
    FirstByte,
    Idle,
    Deadline,
    Reset,
    Unavailable,
    LostReply,
    Truncated,
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Timer(Duration),
    /// No timer fired within this time.
    NoTimer(Duration),
    /// The probe was there only to count attempts.
    Counted,
    Flag(bool),
    /// Holds the reason for skipping.
    Skipped(String),
}

pub struct Probe {
    pub question: Question,
    /// The rule that reproduces the probe, as `--rule` takes it.
    pub rule: Option<String>,
    pub answer: Answer,
    pub attempts: usize,
    /// Time ran out, so more attempts might have followed.
    pub is_cut_off: bool,
    /// From the end of each attempt to the start of the next.
    pub backoff: Vec<Duration>,
}

#[derive(Default)]
pub struct Card {
    pub probes: Vec<Probe>,
    pub notes: Vec<String>,
}

impl Question {
    pub const TIMERS: [Question; 6] = [
        Question::Connect,
        Question::Handshake,
        Question::Write,
        Question::FirstByte,
        Question::Idle,
        Question::Deadline,
    ];

    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// The question's name, and the real failure that its fault imitates.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Question::Connect => ("connect", "A host that drops packets"),
            Question::Handshake => ("handshake", "A server that accepts and says nothing"),
            Question::Write => ("write", "A server that stops reading"),
            Question::FirstByte => ("first_byte", "A server that never answers"),
            Question::Idle => ("idle", "An answer that stalls halfway"),
            Question::Deadline => ("deadline", "An answer that trickles"),
            Question::Reset => ("reset", "A broken connection"),
            Question::Unavailable => ("unavailable", "An overloaded server"),
            Question::LostReply => ("lost_reply", "A lost reply"),
            Question::Truncated => ("truncated", "Half an answer"),
        }
    }
}

impl Card {
    pub fn answer_to(&self, question: Question) -> Option<&Answer> {
        self.probes.iter().find(|probe| probe.question == question).map(|probe| &probe.answer)
    }

    pub fn terminal(&self) -> String {
        let mut rows = vec![["probe", "result", "attempts", "what that means", "--rule"].map(str::to_owned).to_vec()];
        let mut notes: Vec<_> = self.notes.iter().map(|note| paragraph(note)).collect();
        for probe in &self.probes {
            let (name, cause) = probe.question.words();
            let at_least = if probe.is_cut_off { "at least " } else { "" };
            let (result, effect) = match (&probe.answer, probe.question) {
                (Answer::Skipped(why), _) => {
                    notes.push(paragraph(&format!("{name} was skipped: {why}.")));
                    continue;
                }
                (Answer::Timer(time), _) => {
                    (show(*time), format!("holds a thread for {at_least}{}", show(probe.total(*time))))
                }
                (Answer::NoTimer(time), _) => {
                    (format!("none within {}", plain(*time)), format!("holds a thread for over {}", plain(*time)))
                }
                (Answer::Counted, _) if probe.attempts > 1 => {
                    ("retried".into(), format!("gets {at_least}{} times the calls", probe.attempts))
                }
                (Answer::Counted, _) if probe.is_cut_off => ("unknown".into(), "may yet get another call".into()),
                (Answer::Counted, _) => ("not retried".into(), "gets no further call".into()),
                (Answer::Flag(true), Question::LostReply) => ("repeated".into(), "has the work done again".into()),
                (Answer::Flag(false), Question::LostReply) => {
                    ("not repeated".into(), "leaves the work done once".into())
                }
                (Answer::Flag(true), _) => ("accepted".into(), "is taken for success".into()),
                (Answer::Flag(false), _) => ("refused".into(), "is seen to be a failure".into()),
            };
            let rule = probe.rule.clone().unwrap_or_default();
            rows.push(vec![
                name.into(),
                result,
                format!("{at_least}{}", probe.attempts),
                format!("{cause} {effect}"),
                rule,
            ]);
        }
        let pauses: Vec<_> =
            self.most_attempts().iter().flat_map(|probe| &probe.backoff).map(|pause| show(*pause)).collect();
        let backoff =
            (!pauses.is_empty()).then(|| paragraph(&format!("Backoff between attempts: {}.", pauses.join(", "))));
        format!("{}\n{}{}", table(&rows, 5), backoff.unwrap_or_default(), notes.concat())
    }

    pub fn json(&self) -> String {
        let mut card = Map::new();
        for question in Question::TIMERS {
            let time =
                if let Some(Answer::Timer(time)) = self.answer_to(question) { Some(millis(*time)) } else { None };
            card.insert(format!("{}_ms", question.name()), json!(time));
        }
        let flag = |question| if let Some(Answer::Flag(flag)) = self.answer_to(question) { Some(*flag) } else { None };
        let skipped = self.probes.iter().filter(|probe| matches!(probe.answer, Answer::Skipped(_)));
        let rest = [
            ("attempts", json!(self.most_attempts().map_or(1, |probe| probe.attempts.max(1)))),
            (
                "backoff_ms",
                self.most_attempts().iter().flat_map(|probe| &probe.backoff).map(|pause| millis(*pause)).collect(),
            ),
            ("repeats_post", json!(flag(Question::LostReply))),
            ("accepts_truncated", json!(flag(Question::Truncated))),
            ("skipped", skipped.map(|probe| probe.question.name()).collect()),
            ("notes", json!(self.notes)),
            ("probes", self.probes.iter().map(Probe::json).collect()),
        ];
        card.extend(rest.map(|(key, value)| (key.to_owned(), value)));
        format!("{:#}\n", Value::Object(card))
    }

    /// On a tie this takes the last probe, since a quick failure shows the backoff most exactly.
    fn most_attempts(&self) -> Option<&Probe> {
        self.probes.iter().max_by_key(|probe| probe.attempts)
    }
}

impl Probe {
    /// The total time of all attempts and backoffs, if each attempt takes `time`.
    fn total(&self, time: Duration) -> Duration {
        time * self.attempts.max(1) as u32 + self.backoff.iter().sum::<Duration>()
    }

    fn json(&self) -> Value {
        let mut probe = json!({ "name": self.question.name(), "rule": self.rule, "attempts": self.attempts, "cut_off": self.is_cut_off });
        match &self.answer {
            Answer::Timer(time) => probe["ms"] = millis(*time).into(),
            Answer::NoTimer(time) => probe["none_within_ms"] = millis(*time).into(),
            Answer::Skipped(why) => probe["skipped"] = why.as_str().into(),
            Answer::Counted | Answer::Flag(_) => {}
        }
        probe
    }
}

fn millis(time: Duration) -> u64 {
    (time.as_secs_f64() * 1e3).round() as u64
}

fn show(time: Duration) -> String {
    Unit::Milliseconds.show(Some(millis(time) as f64))
}

fn plain(time: Duration) -> String {
    if time.subsec_nanos() == 0 { format!("{} s", time.as_secs()) } else { show(time) }
}
