//! Runs the variants one after another. Whatever ends a run, its faults are lifted, its programs are ended, and what
//! was measured is reported.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::load::Ledger;
use super::meters::Meters;
use super::phase_runner::{PhaseRunner, Progress};
use super::plan::Plan;
use super::remote::Fleet;
use super::sampler::{Sampler, Sources};
use super::scenario::Scenario;
use super::service::Running;
use super::target::Addresses;
use super::variant::Variant;
use super::verdict::{Cut, Results};
use super::{load, service, verdict};
use crate::admin::Token;
use crate::control::{ControlError, Engine};
use crate::net::{Child, Instant, Port, descriptors, timer};
use crate::relay::Workers;
use crate::report::Report;
use crate::spec::{Config, ProxyConfig};

/// A pause before the first phase, so that the load's thread can start.
const LEAD_TIME: Duration = Duration::from_millis(20);
/// How long a program gets to exit after a signal.
const TIMEOUT: Duration = Duration::from_secs(3);

type Variables = Vec<(String, String)>;

pub struct Runner<'a> {
    pub engine: &'a Engine,
    /// An outside load driver and its arguments, or nothing.
    pub driver: &'a [OsString],
    /// The admin token for sidecars, if the file gives none.
    pub token: Option<Token>,
    /// Called when a variant's proxies listen. Returns variables for the programs that are started.
    pub on_listening: &'a dyn Fn() -> Result<Variables, String>,
    pub on_progress: &'a dyn Fn(Progress),
}

/// What a variant has started. The threads end when this is dropped, and their connections with them.
#[derive(Default)]
struct Started {
    load: Option<Workers>,
    services: Option<Workers>,
    processes: Vec<(String, Child)>,
    driver: Option<Child>,
}

impl Runner<'_> {
    /// `interrupted` resolves when the user asks to stop.
    pub async fn run(
        &self,
        mut plan: Plan,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Report, Box<dyn std::error::Error>> {
        let lateness = self.engine.metrics.timer_lateness();
        timer::start(move |late| lateness.observe(late.as_secs_f64()))?;
        let (meters, mut results) = (Meters::new(&self.engine.metrics)?, Results::new(self.engine.seed(plan.seed)));
        let mut interrupted = std::pin::pin!(interrupted);
        for variant in &mut plan.variants {
            let (mut started, refusals) = (Started::default(), descriptors::refusals());
            let ran = self.run_variant(variant, &meters, &mut started, &mut results, interrupted.as_mut()).await;
            if descriptors::refusals() > refusals {
                results.invalid(
                    &variant.name,
                    "tarpit ran out of descriptors, which is a fault that no rule asked for: raise `ulimit -n`",
                );
            }
            if ran.is_ok() {
                self.engine.misses().iter().for_each(|miss| results.invalid(&variant.name, miss));
            }
            for (name, child) in &mut started.processes {
                if let Some(status @ 1..) = child.ended_within(Duration::ZERO).await {
                    results
                        .invalid(&variant.name, &format!("the process `{name}` ended by itself, with status {status}"));
                }
            }
            self.clean_up(started).await?;
            meters.clear();
            if let Err(cut) = ran {
                results.cut = Some((variant.name.clone(), cut));
                break;
            }
        }
        Ok(verdict::judge(&plan, results))
    }

    async fn run_variant(
        &self,
        variant: &mut Variant,
        meters: &Meters,
        started: &mut Started,
        results: &mut Results,
        mut interrupted: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<(), Cut> {
        let (ports, at_rest, configs) = configure(&mut variant.scenario, results.seed)?;
        let scenario = &variant.scenario;
        self.engine.apply(at_rest).await?;
        let variables = (self.on_listening)()?;
        let addresses: Addresses =
            self.engine.proxies().iter().filter_map(|proxy| Some((proxy.name.clone(), proxy.address()?))).collect();
        let services = self.start_services(scenario, ports, &addresses, results.seed, started).await?;
        for process in &scenario.processes {
            started.processes.push((
                process.name.clone(),
                unless(interrupted.as_mut(), process.start(self.engine, &variables)).await?,
            ));
        }
        let fleets = scenario.remotes.iter().enumerate().map(async |(index, remote)| {
            let orders: Vec<_> = scenario.phases.iter().map(|phase| &phase.orders[index]).collect();
            Fleet::start(remote, &orders, self.token.clone()).await
        });
        let fleets = unless(interrupted.as_mut(), try_join_all(fleets)).await?;

        let thread =
            Workers::start("load", 1, Some(self.engine.metrics.timer_lateness())).map_err(|error| error.to_string())?;
        let mut bounds = vec![Instant::now() + LEAD_TIME];
        scenario.phases.iter().for_each(|phase| bounds.push(bounds[bounds.len() - 1] + phase.length));
        let ledgers: Vec<_> = scenario
            .loads
            .iter()
            .map(|load| Arc::new(Mutex::new(Ledger::new(load, &bounds, |at| !scenario.phases[at].faults.is_empty()))))
            .collect();
        for (load, ledger) in scenario.loads.iter().cloned().zip(ledgers.iter().cloned()) {
            let (meter, addresses, seed) = (meters.load(&load.name), addresses.clone(), results.seed);
            thread.on_next(move || load::generate(load, ledger, meter, &addresses, seed));
        }
        started.load = Some(thread);

        let remotes = fleets.iter().map(Fleet::news).collect();
        let watches = scenario.watches.iter().map(|_| Default::default()).collect();
        let sampler = Sampler::new(
            Sources { engine: self.engine, meters, scenario, ledgers, services, watches, remotes },
            bounds[0],
        );
        let driver = self.driver.split_first().map(|(program, arguments)| {
            let mut command = Child::command(program);
            command.args(arguments).envs(variables).env("TARPIT_VARIANT", &variant.name);
            command
        });
        let mut phase_runner = PhaseRunner::new(variant, sampler, fleets, bounds, self.on_progress);
        let ran = unless(interrupted, phase_runner.run(configs, driver, &mut started.driver)).await;
        phase_runner.conclude(results).await;
        ran
    }

    async fn start_services(
        &self,
        scenario: &Scenario,
        ports: Vec<Port>,
        addresses: &Addresses,
        seed: u64,
        started: &mut Started,
    ) -> Result<Vec<Arc<Running>>, String> {
        let running: Vec<_> = scenario.services.iter().map(Running::new).collect();
        let (services, shared, addresses) = (scenario.services.clone(), running.clone(), addresses.clone());
        let thread = Workers::start("services", 1, Some(self.engine.metrics.timer_lateness()))
            .map_err(|error| error.to_string())?;
        let serving = thread.run(move || service::serve(services, shared, ports, &addresses, seed)).await;
        started.services = Some(thread);
        serving.transpose().map(|_| running).map_err(|error| error.to_string())
    }

    /// The load goes first, so that lifting the faults does not set off what it left hanging. The stand-ins go last,
    /// so that no outside caller finds them gone.
    async fn clean_up(&self, Started { load, services, processes, driver }: Started) -> Result<(), ControlError> {
        drop(load);
        self.engine.wait_for_connections(Duration::from_millis(50)).await;
        self.engine.clear(None, None, "the end of the variant").await?;
        let children =
            processes.into_iter().map(|(_, child)| (child, Signal::TERM)).chain(driver.zip(Some(Signal::INT)));
        join_all(children.map(async |(mut child, signal)| child.stop(signal, TIMEOUT).await)).await;
        drop(services);
        self.engine.wait_for_connections(Duration::from_millis(200)).await;
        self.engine.apply(Config::default()).await?;
        self.engine.close_spools(Duration::ZERO).await;
        Ok(())
    }
}

async fn unless<T, E: Into<Cut>>(
    interrupted: Pin<&mut impl Future<Output = ()>>,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Cut> {
    tokio::select! {
        biased;
        () = interrupted => Err(Cut::Interrupted),
        done = work => done.map_err(Into::into),
    }
}

/// Binds a port for each stand-in, and takes the proxies out of the scenario: at rest, and for each phase.
fn configure(scenario: &mut Scenario, seed: u64) -> Result<(Vec<Port>, Config, Vec<Config>), String> {
    let ports: Result<Vec<_>, _> =
        scenario.services.iter().map(|_| Port::listen((Ipv4Addr::LOCALHOST, 0).into())).collect();
    let ports = ports.map_err(|error| format!("a stand-in cannot listen: {error}"))?;
    let config = |proxies: &mut Vec<ProxyConfig>| {
        // The stand-ins' proxies come last, in their order.
        proxies
            .iter_mut()
            .rev()
            .zip(ports.iter().rev())
            .for_each(|(proxy, port)| proxy.upstream.endpoint.port = port.address().port());
        Config { seed: Some(seed), proxies: std::mem::take(proxies), template: None, hash: "experiment".into() }
    };
    let (at_rest, phases) =
        (config(&mut scenario.at_rest), scenario.phases.iter_mut().map(|phase| config(&mut phase.proxies)).collect());
    Ok((ports, at_rest, phases))
}
