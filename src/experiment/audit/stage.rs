//! Runs the command against the proxy, under one fault or none, and records what it does.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use tokio::sync::mpsc::Receiver;

use super::probes::Plan;
use super::{Audit, Failure};
use crate::config::{Config, Files};
use crate::metrics::Outcome;
use crate::net::{self, Child, Instant, Phase};
use crate::proxy::{OpenConnections, Terms, Trace};
use crate::rule::Rule;
use crate::syntax::{Node, parse_inline};
use crate::units::Time;

const PROXY: &str = "default";
const FILLER: &str = "filler";
const SOURCE: &str = "the audit";
/// Between looks, at first. Later they are a hundredth of the time so far apart.
const LOOK: Duration = Duration::from_millis(4);
/// Without an event for this long, a run has ended.
const QUIET: Duration = Duration::from_millis(200);
/// In its place where a service may be in a backoff that the command did not wait for.
const LONG_QUIET: Duration = Duration::from_secs(3);
const MAX_TRACES: usize = 1_000_000;

pub struct Stage<'a> {
    audit: &'a Audit<'a>,
    traces: Receiver<Trace>,
    variables: Vec<(String, String)>,
    /// How long the command takes to make its call.
    start_up: Duration,
}

pub struct Run {
    pub began: Instant,
    pub ended: Instant,
    /// `None` if the command had to be ended.
    pub status: Option<u8>,
    pub traces: Vec<Trace>,
    /// When each of the caller's sockets was first in the watched phase, and when it no longer was.
    pub sockets: Vec<(Instant, Option<Instant>)>,
    /// Time ran out, so more attempts might have followed.
    pub is_cut_off: bool,
    /// For how long nothing must happen before the next run can begin.
    quiet: Duration,
    pub has_fired: bool,
    /// How many exchanges the fault was still acting on at the end.
    pub still_held: usize,
    pub uploaded: u64,
}

impl<'a> Stage<'a> {
    pub async fn open(audit: &'a Audit<'a>, traces: Receiver<Trace>) -> Result<Stage<'a>, Failure> {
        let mut stage = Stage { audit, traces, variables: Vec::new(), start_up: Duration::ZERO };
        stage.forward_to(audit.upstream).await?;
        stage.variables = (audit.on_listening)()?;
        Ok(stage)
    }

    /// Fails unless the command succeeds by way of the proxy.
    pub async fn run_healthy(&mut self) -> Result<Run, Failure> {
        let run = self.record(None, Stdio::inherit).await?;
        let (address, upstream) = (self.audit.engine.proxy(PROXY)?.setup().address, self.audit.upstream);
        let outcomes = || run.traces.iter().filter_map(|trace| trace.event.outcome());
        let is_served = outcomes().any(|outcome| outcome == Outcome::Forwarded);
        let why = match (run.traces.first(), run.status) {
            (_, None) => format!("did not end within {} with no fault armed: raise --wait", Time(self.audit.wait)),
            (None, Some(status)) => {
                format!("never reached the proxy, and exited {status}: point its call at {address}")
            }
            _ if !is_served && outcomes().any(|outcome| outcome == Outcome::UpstreamError) => {
                format!("got no answer with no fault armed, because the upstream {upstream} failed")
            }
            (_, Some(status @ 1..)) if outcomes().next().is_none() => format!(
                "connected, but made no call that tarpit understood, and exited {status}: if it speaks TLS add --tls, \
                 and if it does not speak HTTP write `--upstream tcp://HOST:PORT`"
            ),
            (_, Some(status @ 1..)) => format!("exited {status} with no fault armed, so faults can prove nothing"),
            _ if outcomes().next().is_none() => "connected to the proxy, but made no call".into(),
            (Some(first), _) => {
                self.start_up = first.at - run.began;
                return Ok(run);
            }
        };
        Err(format!("the command {why}").into())
    }

    pub async fn run(&mut self, plan: &Plan) -> Result<Run, Failure> {
        let engine = self.audit.engine;
        // A pooled connection would go round a fault at the connect, and shift any that counts bytes.
        engine.set_listening(PROXY, false, SOURCE).await?;
        let node = parse_inline(SOURCE, &plan.rule)?;
        let (rule, _) = engine.proxy(PROXY)?.setup().with_context(|context| Rule::read(&node, context))?;
        engine.put_lease(PROXY, Terms::for_rule(rule, None), SOURCE).await?;
        engine.set_listening(PROXY, true, SOURCE).await?;
        if let Some(size) = plan.filler {
            let rules = [json!({ "respond": { "status": 200, "body": " ".repeat(size) } })];
            self.put_proxy(FILLER, Node::from_json(&json!({ "listen": 0, "upstream": 1, "rules": rules }))).await?;
            self.forward_to(&engine.proxy(FILLER)?.setup().address.to_string()).await?;
        }
        let run = self.record(Some(plan), Stdio::null).await?;
        engine.clear(Some(PROXY), None, SOURCE).await?;
        self.forward_to(self.audit.upstream).await?;
        let deadline = Instant::now() + LONG_QUIET * 3;
        while Instant::now() < deadline && tokio::time::timeout(run.quiet, self.traces.recv()).await.is_ok() {}
        Ok(run)
    }

    async fn record(&mut self, plan: Option<&Plan>, errors: fn() -> Stdio) -> Result<Run, Failure> {
        let proxy = self.audit.engine.proxy(PROXY)?;
        let (setup, uploaded_before) = (proxy.setup(), proxy.meter.request_bytes.get());
        let mut command = Child::command(&self.audit.command[0]);
        command.args(&self.audit.command[1..]).envs(self.variables.clone()).stdout(Stdio::null()).stderr(errors());
        let (began, mut child) = (Instant::now(), Child::start_group(&mut command).await?);
        let (mut traces, mut sockets, mut status, mut last_busy) = (Vec::new(), BTreeMap::new(), None, began);
        let (watch, deadline) = (plan.and_then(|plan| plan.watch), began + self.start_up + self.audit.wait);
        let (mut quiet, mut is_waiting, mut ended) = (QUIET, false, None);
        while Instant::now() < deadline && (status.is_none() || last_busy.elapsed() < quiet) {
            let (pause, had_ended) = (LOOK.max(began.elapsed() / 100), status.is_some());
            match status {
                None => status = child.ended_within(pause.min(deadline - Instant::now())).await,
                Some(_) => tokio::time::sleep(pause.min(QUIET)).await,
            }
            is_waiting = match watch {
                Some(phase) => look(&mut sockets, setup.address, phase),
                None => setup.rules.all().iter().any(|armed| armed.switch.active() > 0),
            };
            if is_waiting || !self.traces.is_empty() {
                last_busy = Instant::now();
            }
            // A command that fails with its call does so right after the last attempt.
            if let (Some(1..), Some(_)) = (status, plan) {
                let ended = *ended.get_or_insert_with(Instant::now);
                let is_apart = if had_ended { last_busy > ended + QUIET / 2 } else { ended - last_busy > QUIET };
                quiet = if is_apart { LONG_QUIET } else { quiet };
            }
            let room = MAX_TRACES - traces.len();
            traces.extend(std::iter::from_fn(|| self.traces.try_recv().ok()).take(room));
        }
        let is_cut_off = status.is_none() || is_waiting || (quiet == LONG_QUIET && last_busy.elapsed() < quiet);
        let mut sockets: Vec<_> = sockets.into_values().collect();
        sockets.sort();
        traces.retain(|trace| trace.proxy == setup.address.port());
        Ok(Run {
            began,
            ended: Instant::now(),
            status,
            traces,
            sockets,
            is_cut_off,
            quiet: if is_cut_off && !(is_waiting && quiet == QUIET) { LONG_QUIET } else { QUIET },
            has_fired: setup.rules.all().iter().any(|armed| armed.switch.fired() > 0),
            still_held: setup.rules.all().iter().map(|armed| armed.switch.active() as usize).sum(),
            uploaded: proxy.meter.request_bytes.get() - uploaded_before,
        })
    }

    async fn forward_to(&self, upstream: &str) -> Result<(), Failure> {
        let keys = [
            ("listen", Node::literal("--listen", self.audit.listen)),
            ("upstream", Node::literal("--upstream", upstream)),
            ("tls", Node::literal("--tls", if self.audit.tls { "auto" } else { "off" })),
        ];
        self.put_proxy(PROXY, Node::map_of("--listen", keys)).await
    }

    async fn put_proxy(&self, name: &str, keys: Node) -> Result<(), Failure> {
        for config in Config::read_proxies(&[(Node::literal(SOURCE, name), keys)], &mut Files::forbidden())? {
            self.audit.engine.put_proxy(config, Vec::new(), OpenConnections::Finish, SOURCE).await?;
        }
        Ok(())
    }
}

/// Notes which sockets toward `listener` are in `phase`, and returns whether any is. Where the kernel lists none, the
/// probe is skipped.
fn look(sockets: &mut BTreeMap<u32, (Instant, Option<Instant>)>, listener: SocketAddr, phase: Phase) -> bool {
    let (present, now) = (net::sockets_toward(listener, phase).unwrap_or_default(), Instant::now());
    sockets.values_mut().for_each(|(_, left)| *left = left.or(Some(now)));
    // The kernel's list may skip a socket once, so one that is seen again has never left.
    present.iter().for_each(|socket| sockets.entry(*socket).or_insert((now, None)).1 = None);
    !present.is_empty()
}
