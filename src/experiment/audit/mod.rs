//! Which timers and retries a caller really has: its command runs once healthy, and then once under each fault.

mod probes;
mod reading;
mod run;
mod stage;

use std::ffi::OsString;
use std::time::Duration;

use probes::{Plan, Shape};
use stage::Stage;
use tokio::sync::mpsc::Receiver;

use crate::control::Engine;
use crate::relay::Trace;
use crate::report::{Answer, Card, Probe, Question};

const QUESTIONS_AFTER_TIMERS: [Question; 4] =
    [Question::Reset, Question::Unavailable, Question::LostReply, Question::Truncated];

type AuditError = Box<dyn std::error::Error>;

/// How the command's call reaches the proxy.
#[derive(Clone, Copy)]
pub enum Dependency<'a> {
    Behind {
        listen: &'a str,
        upstream: &'a str,
    },
    /// A pattern.
    Intercepted(&'a str),
}

pub struct Audit<'a> {
    pub engine: &'a Engine,
    pub dependency: Dependency<'a>,
    /// Whether the proxy terminates TLS, with an automatic certificate.
    pub tls: bool,
    /// The longest that one fault lasts.
    pub wait: Duration,
    pub command: &'a [OsString],
    /// Called once the proxy listens. Returns variables for the command.
    pub on_listening: &'a dyn Fn() -> Result<Vec<(String, String)>, String>,
    pub on_probe: &'a dyn Fn(Question, &str),
}

impl Audit<'_> {
    /// `traces` is the other end of the engine's tap.
    pub async fn run(&self, traces: Receiver<Trace>) -> Result<Card, AuditError> {
        let mut stage = Stage::open(self, traces).await?;
        let mut shape = Shape::of(&stage.run_healthy().await?, self.tls);
        shape.has_fixed_upstream = matches!(self.dependency, Dependency::Intercepted(_));
        let mut card = Card::default();
        if shape.calls > 1 && shape.tcp.is_none() {
            card.notes.push(format!(
                "The command made {} calls when healthy. The figures are about the first, but a later one may count \
                 as an attempt where tarpit cannot tell them apart.",
                shape.calls
            ));
        }
        let mut fails_with_its_call = true;
        for question in Question::TIMERS.into_iter().chain(QUESTIONS_AFTER_TIMERS) {
            let plan = match shape.plan(question, &card, self.wait) {
                Ok(_) if question == Question::Truncated && !fails_with_its_call => {
                    Err("the command exits 0 even when its call fails, so its status says nothing")
                }
                plan => plan,
            };
            let probe = match plan {
                Ok(plan) => self.probe(&mut stage, &shape, plan, &mut card, &mut fails_with_its_call).await?,
                Err(why) => Probe {
                    question,
                    rule: None,
                    answer: Answer::Skipped(why.into()),
                    attempts: 0,
                    is_cut_off: false,
                    backoff: Vec::new(),
                },
            };
            card.probes.push(probe);
        }
        if card.probes.iter().any(|probe| probe.is_cut_off) {
            card.notes.push(
                "Some probes ran out of --wait while the caller was still at it, so it may make more attempts.".into(),
            );
        }
        Ok(card)
    }

    async fn probe(
        &self,
        stage: &mut Stage<'_>,
        shape: &Shape,
        plan: Plan,
        card: &mut Card,
        fails_with_its_call: &mut bool,
    ) -> Result<Probe, AuditError> {
        (self.on_probe)(plan.question, &plan.rule());
        let run = stage.run(&plan).await?;
        if plan.question == Question::Reset {
            *fails_with_its_call = run.status != Some(0);
        }
        let probe = reading::read(&run, plan, shape, card);
        if let (Answer::NoTimer(_), Some(1..)) = (&probe.answer, run.status) {
            let name = probe.question.name();
            card.notes.push(format!("In {name}, the command failed, but the call that it had caused went on waiting."));
        }
        Ok(probe)
    }
}
