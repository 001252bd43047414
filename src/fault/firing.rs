//! A rule that has drawn one exchange. It counts as fired only once its point is reached.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::line::SharedLine;
use super::stream::{Abort, Blame, Item};
use crate::metrics::RuleMeter;
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::pool::{Place, Pool};
use crate::spec::{Ending, Fault, Step};

/// What all firings of one rule share, across threads.
pub struct RuleState {
    pub name: Arc<str>,
    pub meter: Arc<RuleMeter>,
    max_active: u64,
    active: AtomicU64,
    fired: AtomicU64,
    lifted: CancellationToken,
    /// The workers of a `starve`.
    pub(super) pool: Option<Arc<Pool>>,
    /// The line of a shared `throttle`.
    pub(super) line: Mutex<SharedLine>,
}

impl RuleState {
    pub fn new(name: Arc<str>, meter: Arc<RuleMeter>, max_active: Option<u64>, step: &Step) -> RuleState {
        let max_active = max_active.unwrap_or(u64::MAX);
        RuleState {
            name,
            meter,
            max_active,
            active: AtomicU64::new(0),
            fired: AtomicU64::new(0),
            lifted: CancellationToken::new(),
            pool: if let Step::Starve { pool, .. } = step { Some(Pool::new(*pool)) } else { None },
            line: Mutex::default(),
        }
    }

    /// The state for this rule when it is armed again after a lift. It keeps the `fired` count.
    pub fn successor(&self, step: &Step) -> RuleState {
        let fresh = RuleState::new(self.name.clone(), self.meter.clone(), Some(self.max_active), step);
        RuleState { fired: self.fired().into(), ..fresh }
    }

    /// Ends every wait of this rule, without waiting for any of them.
    pub fn lift(&self) {
        self.lifted.cancel();
    }

    pub fn is_lifted(&self) -> bool {
        self.lifted.is_cancelled()
    }

    pub fn active(&self) -> u64 {
        self.active.load(Relaxed)
    }

    pub fn fired(&self) -> u64 {
        self.fired.load(Relaxed)
    }

    /// Counts the fault as fired and active, unless `max_active` forbids it.
    pub fn engage(&self) -> bool {
        let engaged = self.active.fetch_update(Relaxed, Relaxed, |n| (n < self.max_active).then_some(n + 1)).is_ok();
        if engaged {
            self.fired.fetch_add(1, Relaxed);
            self.meter.fired.inc();
            self.meter.active.inc();
        }
        engaged
    }

    pub fn disengage(&self) {
        self.active.fetch_sub(1, Relaxed);
        self.meter.active.dec();
    }
}

/// Growth from nothing to full strength.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ramp {
    pub full_at: Instant,
    pub length: Duration,
}

impl Ramp {
    pub fn strength(&self, now: Instant) -> f64 {
        (1.0 - self.full_at.saturating_duration_since(now).div_duration_f64(self.length)).max(0.0)
    }
}

pub struct Firing {
    pub fault: Arc<Fault>,
    /// The rule's place in its list.
    pub order: usize,
    pub(super) rng: Xoshiro256PlusPlus,
    pub(super) ramp: Option<Ramp>,
    pub(super) has_corrupted: bool,
    pub(super) state: Arc<RuleState>,
    /// A slot under a limit that several rules share. The exchange's last firing to hold it frees it.
    pub place: Option<Rc<Place>>,
    /// When the rule's time is up, which lifts it too.
    until: Option<Instant>,
    progress: Progress,
    awaited: Option<Instant>,
    alarm: Alarm,
    lift: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Drawn,
    Active,
    Over,
}

impl Firing {
    pub fn new(
        fault: Arc<Fault>,
        state: Arc<RuleState>,
        order: usize,
        rng: Xoshiro256PlusPlus,
        ramp: Option<Ramp>,
        until: Option<Instant>,
    ) -> Firing {
        Firing {
            fault,
            order,
            rng,
            ramp,
            state,
            until,
            place: None,
            progress: Progress::Drawn,
            has_corrupted: false,
            awaited: None,
            alarm: Alarm::default(),
            lift: None,
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.state.name
    }

    /// How many firings of this rule are in effect.
    pub(super) fn active(&self) -> u64 {
        self.state.active()
    }

    /// The point is reached. Returns whether the fault takes effect.
    pub fn begin(&mut self) -> bool {
        self.notice_lift();
        self.progress =
            if self.progress == Progress::Drawn && self.state.engage() { Progress::Active } else { Progress::Over };
        self.progress == Progress::Active
    }

    pub(super) fn notice_lift(&mut self) {
        if !self.is_over() && (self.state.is_lifted() || self.until.is_some_and(|until| until <= Instant::now())) {
            self.end();
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.progress == Progress::Over
    }

    pub(super) fn end(&mut self) {
        if std::mem::replace(&mut self.progress, Progress::Over) == Progress::Active {
            self.state.disengage();
        }
        self.alarm.cancel();
        self.lift = None;
    }

    /// Whether the wait for `deadline` has ended, by time or by lifting. If not, [`Firing::park`] will wake for it.
    pub(super) fn is_due(&mut self, deadline: Instant) -> bool {
        self.awaited = Some(deadline).filter(|deadline| !self.is_over() && Instant::now() < *deadline);
        self.awaited.is_none()
    }

    /// Wakes the task at the awaited deadline, or when the rule is lifted.
    pub(super) fn park(&mut self, cx: &mut Context<'_>) {
        if self.progress != Progress::Active {
            return;
        }
        if let Some(deadline) = self.awaited.into_iter().chain(self.until).min() {
            self.alarm.set(cx, deadline);
        }
        let lift = self.lift.get_or_insert_with(|| Box::pin(self.state.lifted.clone().cancelled_owned()));
        if lift.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    pub(super) fn abort(&self, ending: Ending) -> Item {
        Item::Aborted(Abort { ending, blame: Blame::Rule(self.state.name.clone()) })
    }
}

impl Drop for Firing {
    fn drop(&mut self) {
        self.end();
    }
}
