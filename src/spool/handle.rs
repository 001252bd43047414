//! One proxy's spool.

use std::sync::Arc;

use super::store::{Destinations, Levels, Millis, Store, now};
use crate::guard::ActiveGuard;
use crate::spec::SpoolConfig;

#[derive(Clone)]
pub struct Spool {
    pub proxy: String,
    pub name: String,
    /// `guard` and `present` are `None` for a store that no proxy uses.
    pub(super) guard: Option<Arc<ActiveGuard>>,
    pub(super) present: Option<Destinations>,
    pub(super) store: Arc<Store>,
}

/// Something that stays wrong until someone acts.
#[derive(Clone)]
pub struct Problem {
    pub kind: &'static str,
    pub proxy: String,
    pub text: String,
    /// How many messages or bytes it is about.
    pub figure: (&'static str, i64),
}

impl Spool {
    pub fn levels(&self) -> Levels {
        self.store.levels(self.present.as_ref())
    }

    pub fn is_for(&self, guard: &Arc<ActiveGuard>) -> bool {
        self.guard.as_ref().is_some_and(|own| Arc::ptr_eq(own, guard))
    }

    /// Whether `other` has the same guard, so that the delivery workers can keep running.
    pub fn is_same(&self, other: &Spool) -> bool {
        other.guard.as_ref().is_some_and(|guard| self.is_for(guard))
    }

    pub(super) fn settings(&self) -> Option<(&Arc<ActiveGuard>, &Arc<SpoolConfig>)> {
        self.guard.as_ref().and_then(|guard| Some((guard, guard.spec.spool()?)))
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = Problem> {
        let (Levels { dead, bytes, .. }, proxy) = (self.levels(), &self.proxy);
        let failing = self.store.failure().map(|cause| {
            self.problem("spool_failing", ("bytes", bytes), format!("The spool of `{proxy}` refuses messages: {cause}"))
        });
        let text =
            format!("Messages of `{proxy}` ran out of tries or time ({dead}): see `tarpit spool list --state dead`.");
        let dead = (dead > 0).then(|| self.problem("dead_messages", ("messages", dead), text));
        [failing, self.stranded(), dead].into_iter().flatten()
    }

    pub(super) fn stranded(&self) -> Option<Problem> {
        let (count, proxy) = (self.levels().stranded, &self.proxy);
        let text = format!(
            "Messages of `{proxy}` that were stored for another upstream or `reply_to` are held ({count}). Restore \
             that, or send them to the new one with `tarpit spool retry --state stranded --redirect`."
        );
        (count > 0).then(|| self.problem("stranded", ("messages", count), text))
    }

    /// The problem to report if this spool's guard was removed while messages were waiting.
    pub(super) fn orphaned(&self) -> Option<Problem> {
        let (count, proxy) = (self.store.levels(None).unfinished(), &self.proxy);
        let text = format!(
            "The spool guard of `{proxy}` was removed while messages were waiting ({count}). They are kept in {}, \
             and are delivered once the guard is back.",
            self.store.folder.display()
        );
        (count > 0).then(|| self.problem("stranded", ("messages", count), text))
    }

    fn problem(&self, kind: &'static str, figure: (&'static str, i64), text: String) -> Problem {
        Problem { kind, proxy: self.proxy.clone(), text, figure }
    }
}

/// The cut-off for expiry: messages that finished at or before this time have expired.
pub fn expired_by_now(config: &SpoolConfig) -> Millis {
    now() - config.keep.as_millis() as Millis
}
