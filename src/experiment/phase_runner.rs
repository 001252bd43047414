//! Takes one running variant through its phases.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::process::Command;

use super::condition::Condition;
use super::findings;
use super::remote::Fleet;
use super::sampler::Sampler;
use super::timeline::TICK;
use super::variant::Variant;
use super::verdict::{Cut, Results};
use crate::analysis::{Figures, PhaseFigures, Subject};
use crate::net::{Child, Instant, timer};
use crate::report;
use crate::spec::Config;

/// An outside driver that was told to run as long as the phases needs a moment more to end by itself.
const DRIVER_GRACE: Duration = Duration::from_secs(2);
/// A sample this late means that the whole process stalled, which spoils the figures.
const MAX_STALL: Duration = Duration::from_millis(500);
const SETTLING_CHECK: Duration = Duration::from_millis(10);

pub struct Progress<'a> {
    pub variant: &'a str,
    /// `None` while the last requests are awaited.
    pub phase: Option<&'a str>,
    pub elapsed: Duration,
    pub length: Duration,
    /// The figures of the phase so far. A load's cover only the last seconds.
    pub figures: Figures,
    pub subjects: &'a [(Subject, String)],
}

pub struct PhaseRunner<'a> {
    variant: &'a Variant,
    sampler: Sampler<'a>,
    /// The start of each phase, and the end of the last.
    bounds: Vec<Instant>,
    on_progress: &'a dyn Fn(Progress),
    fleets: Vec<Fleet>,
    longest_stall: Duration,
    is_past_last_phase: bool,
    /// The phases that have begun.
    phases: Vec<PhaseFigures>,
}

impl<'a> PhaseRunner<'a> {
    pub fn new(
        variant: &'a Variant,
        sampler: Sampler<'a>,
        fleets: Vec<Fleet>,
        bounds: Vec<Instant>,
        on_progress: &'a dyn Fn(Progress),
    ) -> Self {
        PhaseRunner {
            variant,
            sampler,
            fleets,
            bounds,
            on_progress,
            phases: Vec::new(),
            longest_stall: Duration::ZERO,
            is_past_last_phase: false,
        }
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
        let trial = findings::trial(&self.variant.scenario);
        for (index, config) in configs.into_iter().enumerate() {
            if index == trial.start {
                self.sampler.begin_trial(self.bounds[index]);
            }
            self.enter(index, config).await?;
            if let Some(mut command) = command.take() {
                *driver = Some(Child::start(Child::in_own_group(&mut command)).await?);
            }
            let (mut next, end) = (self.bounds[index], self.bounds[index + 1]);
            while next < end {
                next = (next + TICK).min(end);
                timer::sleep_until(next).await;
                self.longest_stall = self.longest_stall.max(next.elapsed());
                self.look()?;
                check_driver(driver, Duration::ZERO).await?;
            }
            if index + 1 == trial.end {
                self.sampler.end_trial();
            }
        }
        self.is_past_last_phase = true;
        // The last phase's faults stay until its requests have ended, or those would fare better than they should.
        let longest = self.variant.scenario.loads.iter().map(|load| load.timeout).max().unwrap_or_default();
        let (deadline, mut next_look) = (Instant::now() + longest + TICK, Instant::now() + TICK);
        while Instant::now() < deadline && !self.sampler.sources.ledgers.iter().all(|ledger| ledger.lock().is_settled())
        {
            tokio::time::sleep(SETTLING_CHECK).await;
            if Instant::now() >= next_look {
                next_look += TICK;
                self.look()?;
            }
        }
        check_driver(driver, DRIVER_GRACE).await
    }

    async fn enter(&mut self, index: usize, config: Config) -> Result<(), Cut> {
        let (phase, sources) = (&self.variant.scenario.phases[index], &self.sampler.sources);
        let [start, end] = [index, index + 1].map(|bound| (self.bounds[bound] - self.bounds[0]).as_secs_f64());
        let (name, faults, guards) = (phase.name.clone(), phase.faults.clone(), phase.guards.clone());
        self.phases.push(PhaseFigures { name, start, end, faults, guards, figures: Figures::new() });
        sources.meters.enter(&self.variant.name, &phase.name);
        self.fleets.iter().zip(&phase.orders).for_each(|(fleet, orders)| fleet.enter(index, orders));
        sources.engine.apply(config).await?;
        self.sampler.read_rules_and_guards(index);
        Ok(())
    }

    /// Samples, shows progress, and checks whether to abort.
    fn look(&mut self) -> Result<(), Cut> {
        let (index, scenario) = (self.phases.len() - 1, &self.variant.scenario);
        let is_settling = self.is_past_last_phase;
        self.sampler.tick(index + usize::from(is_settling));
        if let Some(refusal) = self.sampler.sources.remotes.iter().find_map(|news| news.borrow_mut().refusal.take()) {
            return Err(Cut::Aborted(refusal));
        }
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
                Some(format!("{} (measured {})", condition.comparison(), condition.show(value)))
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
    pub async fn conclude(mut self, results: &mut Results) {
        let (now, name, scenario) = (Instant::now(), &self.variant.name, &self.variant.scenario);
        self.sampler.end_trial();
        let mut at_sidecars = Vec::new();
        join_all(self.fleets.into_iter().map(Fleet::release)).await;
        for mut news in self.sampler.sources.remotes.iter().map(|news| news.borrow_mut()) {
            news.problems.iter().for_each(|problem| results.invalid(name, problem));
            results.notes.append(&mut news.notes);
            at_sidecars.append(&mut news.findings);
        }
        let Some(last) = self.phases.len().checked_sub(1) else { return };
        self.sampler.tick(last + usize::from(self.is_past_last_phase));
        self.sampler.sources.ledgers.iter().for_each(|ledger| ledger.lock().close(now));
        if self.longest_stall > MAX_STALL {
            results.invalid(name, &format!("tarpit itself was stalled for {:.1} s", self.longest_stall.as_secs_f64()));
        }
        for (index, phase) in self.phases.iter_mut().enumerate() {
            (phase.end, phase.figures) =
                (phase.end.min((now - self.bounds[0]).as_secs_f64()), self.sampler.figures(Some(index), now));
        }
        let (whole_run, sources) = (self.sampler.figures(None, now), &self.sampler.sources);
        sources
            .ledgers
            .iter()
            .filter_map(|ledger| ledger.lock().shortfall(now))
            .for_each(|shortfall| results.invalid(name, &shortfall));
        for (watch, samples) in scenario.watches.iter().zip(&sources.watches) {
            let has_sample = whole_run.contains_key(&Subject::Watch.key(&watch.name, "last"));
            if let Some(cause) = samples.take().failure.filter(|_| !has_sample) {
                results.invalid(name, &format!("the watch `{}` never got a sample: {cause}", watch.name));
            }
        }
        let (times, series, subjects) =
            (self.sampler.timeline.times, self.sampler.timeline.series, scenario.subjects.clone());
        let mut findings = findings::of_variant(scenario, &self.phases, self.sampler.observed);
        findings.append(&mut at_sidecars);
        results.fired.push(self.sampler.fired);
        results.variants.push(report::Variant {
            name: name.clone(),
            phases: self.phases,
            whole_run,
            subjects,
            times,
            series,
            findings,
        });
    }
}

async fn check_driver(driver: &mut Option<Child>, timeout: Duration) -> Result<(), Cut> {
    let Some(driver) = driver else { return Ok(()) };
    match driver.ended_within(timeout).await {
        None | Some(0) => Ok(()),
        Some(status) => Err(format!("the load driver ended with status {status}").into()),
    }
}
