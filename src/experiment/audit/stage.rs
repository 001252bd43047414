//! Runs the command against the proxy, under one fault or none, and records what it does.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use super::Dependency;
use http::StatusCode;
use tokio::sync::mpsc::Receiver;

use super::probes::{Plan, respond};
use super::run::Run;
use super::{Audit, AuditError};
use crate::control::{OpenConnections, Terms};
use crate::metrics::Outcome;
use crate::net;
use crate::net::{Child, Instant, SocketState};
use crate::relay::Trace;
use crate::spec::{Files, InterceptFlags};
use crate::spec::{LocalReply, ProxyConfig, Rule, UpstreamConfig};
use crate::units::Time;

const PROXY: &str = "default";
const FILLER: &str = "filler";
const SOURCE: &str = "the audit";
/// The first polling interval. It grows to a hundredth of the elapsed time.
const LOOK: Duration = Duration::from_millis(4);
/// Without an event for this long, a run has ended.
const QUIET: Duration = Duration::from_millis(200);
/// Replaces [`QUIET`] when a service may be in a backoff that the command did not wait for.
const LONG_QUIET: Duration = Duration::from_secs(3);
const MAX_TRACES: usize = 1_000_000;

pub struct Stage<'a> {
    audit: &'a Audit<'a>,
    traces: Receiver<Trace>,
    variables: Vec<(String, String)>,
    /// How long the command takes to make its call.
    start_up: Duration,
}

impl<'a> Stage<'a> {
    pub async fn open(audit: &'a Audit<'a>, traces: Receiver<Trace>) -> Result<Stage<'a>, AuditError> {
        let mut stage = Stage { audit, traces, variables: Vec::new(), start_up: Duration::ZERO };
        stage.forward_to(None).await?;
        stage.variables = (audit.on_listening)()?;
        Ok(stage)
    }

    /// Fails unless the command succeeds by way of the proxy.
    pub async fn run_healthy(&mut self) -> Result<Run, AuditError> {
        let run = self.record(None, Stdio::inherit).await?;
        let (Dependency::Behind { upstream, .. } | Dependency::Intercepted(upstream)) = self.audit.dependency;
        let advice = match self.audit.engine.proxy(PROXY)?.address() {
            Some(address) => format!("point its call at {address}"),
            None => format!("no connection of its matched `{upstream}`, or the dependency is not running"),
        };
        let outcomes = || run.traces.iter().filter_map(|trace| trace.event.outcome());
        let is_served = outcomes().any(|outcome| outcome == Outcome::Forwarded);
        let why = match (run.traces.first(), run.status) {
            (_, None) => format!("did not end within {} with no fault armed: raise --wait", Time(self.audit.wait)),
            (None, Some(status)) => {
                format!("never reached the proxy, and exited {status}: {advice}")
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

    pub async fn run(&mut self, plan: &Plan) -> Result<Run, AuditError> {
        let engine = self.audit.engine;
        // A pooled connection would go round a fault at the connect, and shift any that counts bytes.
        engine.set_listening(PROXY, false, SOURCE).await?;
        let rule = Rule::always(plan.question.name(), plan.fault.clone());
        engine.put_lease(PROXY, Terms::for_rule(rule, None), SOURCE).await?;
        engine.set_listening(PROXY, true, SOURCE).await?;
        if let Some(size) = plan.filler {
            // The rule answers every request, so nothing is ever sent to this upstream.
            let filler = ProxyConfig::new(FILLER, (Ipv4Addr::LOCALHOST, 0).into(), UpstreamConfig::from_url("1")?);
            let reply =
                LocalReply { status: Some(StatusCode::OK), body: " ".repeat(size).into(), ..LocalReply::default() };
            let terms = Terms::for_rule(Rule::always(FILLER, respond(reply)), None);
            engine.put_proxy(filler, vec![terms], OpenConnections::Finish, SOURCE).await?;
            self.forward_to(engine.proxy(FILLER)?.address()).await?;
        }
        let run = self.record(Some(plan), Stdio::null).await?;
        engine.clear(Some(PROXY), None, SOURCE).await?;
        self.forward_to(None).await?;
        let deadline = Instant::now() + LONG_QUIET * 3;
        while Instant::now() < deadline && tokio::time::timeout(run.quiet, self.traces.recv()).await.is_ok() {}
        Ok(run)
    }

    async fn record(&mut self, plan: Option<&Plan>, errors: fn() -> Stdio) -> Result<Run, AuditError> {
        let proxy = self.audit.engine.proxy(PROXY)?;
        let (snapshot, uploaded_before) = (proxy.snapshot(), proxy.meter.request_bytes.get());
        let mut command = Child::command(&self.audit.command[0]);
        command.args(&self.audit.command[1..]).envs(self.variables.clone()).stdout(Stdio::null()).stderr(errors());
        let (began, mut child) =
            (Instant::now(), self.audit.engine.start_program(Child::in_own_group(&mut command)).await?);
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
                Some(phase) => look(&mut sockets, &self.audit.engine.listeners_of(&proxy), phase),
                None => snapshot.rules.all().iter().any(|armed| armed.state.active() > 0),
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
        // A client may try a name's IPv4 and IPv6 addresses side by side, and that is one attempt.
        if let Some(SocketState::Connecting) = watch {
            sockets.dedup_by(|(began, _), (_, left)| left.is_none_or(|left| *began < left));
        }
        traces.retain(|trace| proxy.address().is_none_or(|address| trace.port == address.port()));
        Ok(Run {
            began,
            ended: Instant::now(),
            status,
            traces,
            sockets,
            is_cut_off,
            quiet: if is_cut_off && !(is_waiting && quiet == QUIET) { LONG_QUIET } else { QUIET },
            has_fired: snapshot.rules.all().iter().any(|armed| armed.state.fired() > 0),
            still_held: snapshot.rules.all().iter().map(|armed| armed.state.active() as usize).sum(),
            uploaded: proxy.meter.request_bytes.get() - uploaded_before,
        })
    }

    /// Sends the calls to `filler`, or else to the real dependency.
    async fn forward_to(&self, filler: Option<SocketAddr>) -> Result<(), AuditError> {
        let proxy = match self.audit.dependency {
            Dependency::Behind { listen, upstream } => {
                let listen = net::listen_address(listen).map_err(|cause| format!("--listen: {cause}"))?;
                let upstream = UpstreamConfig::from_url(&filler.map_or(upstream.into(), |filler| filler.to_string()));
                let proxy = ProxyConfig::new(PROXY, listen, upstream.map_err(|cause| format!("--upstream: {cause}"))?);
                ProxyConfig { tls: self.audit.tls.then(|| proxy.automatic_tls()), ..proxy }
            }
            Dependency::Intercepted(pattern) => {
                let flags = InterceptFlags {
                    patterns: vec![pattern.into()],
                    opens_tls: self.audit.tls,
                    ..InterceptFlags::default()
                };
                ProxyConfig { name: PROXY.into(), ..flags.read(&mut Files::default())? }
            }
        };
        Ok(self.audit.engine.put_proxy(proxy, Vec::new(), OpenConnections::Finish, SOURCE).await?)
    }
}

/// Notes which sockets toward `listeners` are in `phase`, and returns whether any is. Where the kernel lists none, the
/// probe is skipped.
fn look(sockets: &mut BTreeMap<u32, (Instant, Option<Instant>)>, listeners: &[SocketAddr], phase: SocketState) -> bool {
    let present: Vec<_> =
        listeners.iter().flat_map(|listener| net::sockets_toward(*listener, phase)).flatten().collect();
    let now = Instant::now();
    sockets.values_mut().for_each(|(_, left)| *left = left.or(Some(now)));
    // The kernel's list may skip a socket once, so one that is seen again has never left.
    present.iter().for_each(|socket| sockets.entry(*socket).or_insert((now, None)).1 = None);
    !present.is_empty()
}
