//! Takes one running variant through its phases.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::process::Command;

use super::expect::Condition;
use super::plan::Variant;
use super::sampler::{Sampler, TICK};
use super::verdict::{Cut, Findings};
use crate::config::Config;
use crate::net::{Child, Instant, timer};
use crate::report::{self, Figures, Subject};

/// An outside driver that was told to run as long as the phases needs a moment more to end by itself.
const DRIVER_GRACE: Duration = Duration::from_secs(2);
const SETTLING_CHECK: Duration = Duration::from_millis(10);

pub struct Progress<'a> {
    pub variant: &'a str,
    /// `None` while the last requests are awaited.
    pub phase: Option<&'a str>,
    pub elapsed: Duration,
    pub length: Duration,
    /// Of the last seconds.
    pub figures: Figures,
    pub subjects: &'a [(Subject, String)],
}

pub struct Conductor<'a> {
    variant: &'a Variant,
    sampler: Sampler<'a>,
    /// The start of each phase, and the end of the last.
    bounds: Vec<Instant>,
    on_progress: &'a dyn Fn(Progress),
    /// Those that have begun.
    phases: Vec<report::Phase>,
}

impl<'a> Conductor<'a> {
    pub fn new(
        variant: &'a Variant,
        sampler: Sampler<'a>,
        bounds: Vec<Instant>,
        on_progress: &'a dyn Fn(Progress),
    ) -> Self {
        Conductor { variant, sampler, bounds, on_progress, phases: Vec::new() }
    }

    /// The outside driver is left in `driver`, for the caller to end.
    pub async fn run(
        &mut self,
        configs: Vec<Config>,
        command: Option<Command>,
        driver: &mut Option<Child>,
    ) -> Result<(), Cut> {
        let watches = self.variant.scenario.watches.iter().zip(self.sampler.sources.watches.clone());
        let watching = join_all(watches.map(|(watch, samples)| watch.follow(samples)));
        tokio::select! {
            ran = self.run_phases(configs, command, driver) => ran,
            _ = watching, if !self.variant.scenario.watches.is_empty() => Ok(()),
        }
    }

    async fn run_phases(
        &mut self,
        configs: Vec<Config>,
        mut command: Option<Command>,
        driver: &mut Option<Child>,
    ) -> Result<(), Cut> {
        for (index, config) in configs.into_iter().enumerate() {
            self.enter(index, config).await?;
            if let Some(mut command) = command.take() {
                *driver = Some(Child::start_group(&mut command)?);
            }
            let (mut next, end) = (self.bounds[index], self.bounds[index + 1]);
            while next < end {
                next = (next + TICK).min(end);
                timer::sleep_until(next).await;
                self.look(false)?;
                check_driver(driver, Duration::ZERO).await?;
            }
        }
        // The last phase's faults stay until its requests have ended, or those would fare better than they should.
        let longest = self.variant.scenario.loads.iter().map(|load| load.timeout).max().unwrap_or_default();
        let (deadline, mut next_look) = (Instant::now() + longest + TICK, Instant::now() + TICK);
        while Instant::now() < deadline && !self.sampler.sources.ledgers.iter().all(|ledger| ledger.lock().is_settled())
        {
            tokio::time::sleep(SETTLING_CHECK).await;
            if Instant::now() >= next_look {
                next_look += TICK;
                self.look(true)?;
            }
        }
        check_driver(driver, DRIVER_GRACE).await
    }

    async fn enter(&mut self, index: usize, config: Config) -> Result<(), String> {
        let (name, sources) = (&self.variant.scenario.phases[index].name, &self.sampler.sources);
        let [start, end] = [index, index + 1].map(|bound| (self.bounds[bound] - self.bounds[0]).as_secs_f64());
        let faults = config
            .proxies
            .iter()
            .flat_map(|proxy| proxy.rules.iter().map(|rule| format!("{rule}, on {}", proxy.name)))
            .collect();
        let guards = config
            .proxies
            .iter()
            .flat_map(|proxy| proxy.guards.iter().map(|guard| format!("{guard}, on {}", proxy.name)))
            .collect();
        self.phases.push(report::Phase { name: name.clone(), start, end, faults, guards, figures: Figures::new() });
        sources.meters.enter(&self.variant.name, name);
        sources.engine.apply(config).await?;
        self.sampler.read_rules_and_guards(index);
        Ok(())
    }

    /// Samples, shows progress, and checks whether to abort.
    fn look(&mut self, is_settling: bool) -> Result<(), Cut> {
        let (index, scenario) = (self.phases.len() - 1, &self.variant.scenario);
        self.sampler.tick(index);
        let [in_phase, overall] = [Some(index), None].map(|phase| self.sampler.figures_lately(phase));
        let abort =
            self.variant.abort_if.chunk_by(|a, b| (a.entry, &a.key.name, &a.phase) == (b.entry, &b.key.name, &b.phase));
        for conditions in abort.filter(|_| !is_settling) {
            let met = |condition: &Condition| {
                let figures = match condition.phase {
                    Some((phase, _)) => Some(&in_phase).filter(|_| phase == index)?,
                    None => &overall,
                };
                let value = figures.get(&condition.key).copied().filter(|value| condition.holds(*value))?;
                Some(format!("{} (measured {})", condition.comparison(), condition.unit.show(Some(value))))
            };
            if let Some(reasons) = conditions.iter().map(met).collect::<Option<Vec<_>>>() {
                return Err(Cut::Aborted(reasons.join(" and ")));
            }
        }
        (self.on_progress)(Progress {
            variant: &self.variant.name,
            phase: (!is_settling).then_some(&scenario.phases[index].name),
            elapsed: self.bounds[0].elapsed(),
            length: scenario.duration(),
            figures: in_phase,
            subjects: &scenario.subjects,
        });
        Ok(())
    }

    /// Hands over what was measured, however the run ended.
    pub fn conclude(mut self, findings: &mut Findings) {
        let Some(last) = self.phases.len().checked_sub(1) else { return };
        self.sampler.tick(last);
        let (now, name, scenario) = (Instant::now(), &self.variant.name, &self.variant.scenario);
        for (index, phase) in self.phases.iter_mut().enumerate() {
            (phase.end, phase.figures) =
                (phase.end.min((now - self.bounds[0]).as_secs_f64()), self.sampler.figures(Some(index), now));
        }
        let (whole_run, sources) = (self.sampler.figures(None, now), &self.sampler.sources);
        sources
            .ledgers
            .iter()
            .filter_map(|ledger| ledger.lock().shortfall(now))
            .for_each(|shortfall| findings.invalid(name, &shortfall));
        for (watch, samples) in scenario.watches.iter().zip(&sources.watches) {
            let has_sample = whole_run.contains_key(&Subject::Watch.key(&watch.name, "last"));
            if let Some(cause) = samples.take().failure.filter(|_| !has_sample) {
                findings.invalid(name, &format!("the watch `{}` never got a sample: {cause}", watch.name));
            }
        }
        let (times, series, subjects) =
            (self.sampler.timeline.times, self.sampler.timeline.series, scenario.subjects.clone());
        findings.variants.push(report::Variant {
            name: name.clone(),
            phases: self.phases,
            whole_run,
            subjects,
            times,
            series,
        });
    }
}

async fn check_driver(driver: &mut Option<Child>, patience: Duration) -> Result<(), Cut> {
    let Some(driver) = driver else { return Ok(()) };
    match driver.ended_within(patience).await {
        None | Some(0) => Ok(()),
        Some(status) => Err(format!("the load driver ended with status {status}").into()),
    }
}
