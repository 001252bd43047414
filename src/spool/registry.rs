//! Opens and closes a process's stores, and reports those whose messages are stranded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::delivery::Transport;
use super::handle::{Problem, Spool};
use super::metrics::SpoolMetrics;
use super::store::{Destinations, Store};
use super::worker;
use crate::guard::ActiveGuard;
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::spec::upstream::UpstreamConfig;
use crate::spec::{Guard, ProxyConfig, ReplyTo};

pub struct Spools {
    /// Each spool gets a new store inside its `dir`, which closing removes.
    are_scratch: bool,
    metrics: SpoolMetrics,
    /// The open stores, by `dir`. A store outlives its guard until its tries end, and a new guard can take it over.
    open: Mutex<BTreeMap<PathBuf, Weak<Store>>>,
    scratch: Mutex<Vec<Scratch>>,
    /// The stores whose guard was removed with work left, by folder.
    orphans: Mutex<BTreeMap<PathBuf, Problem>>,
}

/// An experiment's store, with the folder that was made for it if `dir` did not exist.
struct Scratch(Arc<Store>, TempDir, Option<PathBuf>);

impl Spools {
    pub fn new(metrics: &Metrics, are_scratch: bool) -> prometheus::Result<Spools> {
        let (open, scratch, orphans) = Default::default();
        Ok(Spools { are_scratch, metrics: SpoolMetrics::new(metrics)?, open, scratch, orphans })
    }

    /// Opens the stores of `proxies`. They stay open until the result is dropped, and while a [`Spool`] has them.
    pub async fn open(&self, proxies: &[ProxyConfig]) -> Result<impl Sized + use<>, String> {
        let mut stores = Vec::new();
        for config in proxies.iter().flat_map(|proxy| &proxy.guards).filter_map(Guard::spool) {
            let store = match self.store_in(&config.dir) {
                Some(store) => store,
                None => self.open_store(&config.dir).await?,
            };
            self.open.lock().insert(config.dir.clone(), Arc::downgrade(&store));
            stores.push(store);
        }
        Ok(stores)
    }

    /// The spools among `guards`, whose stores must be open.
    pub fn of_proxy(&self, proxy: &str, guards: &[Arc<ActiveGuard>], upstream: &UpstreamConfig) -> Arc<[Spool]> {
        let spool = |guard: &Arc<ActiveGuard>| {
            let config = guard.spec.spool()?;
            let reply_to = config.reply_to.as_ref().map(ReplyTo::identity).unwrap_or_default();
            Some(Spool {
                proxy: proxy.to_owned(),
                name: guard.spec.name.to_string(),
                guard: Some(guard.clone()),
                present: Some(Destinations { upstream: upstream.identity(), reply_to }),
                store: self.store_in(&config.dir)?,
            })
        };
        guards.iter().filter_map(spool).collect()
    }

    /// Returns a function that starts delivery for `spool` on the calling thread. Delivery runs until `stop`.
    pub fn delivery<T: Transport + 'static>(
        &self,
        spool: &Spool,
        metrics: &Metrics,
        stop: CancellationToken,
    ) -> impl FnOnce(T) + Send + use<T> {
        let meter = metrics.guard_in(&self.metrics.deliveries, &spool.proxy, &spool.name, worker::RESULTS);
        let spool = spool.clone();
        move |transport| worker::start(&spool, transport, meter, stop)
    }

    pub fn publish(&self, in_use: &[Spool]) {
        self.metrics.publish(in_use);
    }

    pub fn problems(&self, in_use: &[Spool]) -> Vec<Problem> {
        in_use.iter().flat_map(Spool::problems).chain(self.orphans.lock().values().cloned()).collect()
    }

    /// Warns of the messages that a change has left without a way to their destination.
    pub fn note_change(&self, before: Vec<Spool>, after: &[Spool]) {
        let mut orphans = self.orphans.lock();
        let is_in_use = |folder: &Path| after.iter().any(|spool| spool.store.folder == folder);
        orphans.retain(|folder, _| !is_in_use(folder));
        // The end of an experiment leaves nothing behind.
        let removed = before.iter().filter(|old| !is_in_use(&old.store.folder) && !self.are_scratch);
        for (old, problem) in removed.filter_map(|old| Some((old, old.orphaned()?))) {
            tracing::warn!(proxy = problem.proxy, "{}", problem.text);
            orphans.insert(old.store.folder.clone(), problem);
        }
        after.iter().filter_map(Spool::stranded).for_each(|held| tracing::warn!(proxy = held.proxy, "{}", held.text));
    }

    /// Gives the tries under way up to `timeout` to end, and closes every store.
    pub async fn close(&self, timeout: Duration) {
        let (open, deadline) = (std::mem::take(&mut *self.open.lock()), Instant::now() + timeout);
        for store in open.values().filter_map(Weak::upgrade) {
            while store.claimed() > 0 && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            store.close().await;
            if let (left @ 1.., false) = (store.levels(None).unfinished(), self.are_scratch) {
                tracing::warn!("messages stay in the spool in {} until the next start: {left}", store.folder.display());
            }
        }
        self.orphans.lock().clear();
        for Scratch(_store, folder, made) in std::mem::take(&mut *self.scratch.lock()) {
            drop(folder);
            let _ = made.map(std::fs::remove_dir);
        }
    }

    fn store_in(&self, dir: &Path) -> Option<Arc<Store>> {
        self.open.lock().get(dir)?.upgrade()
    }

    async fn open_store(&self, dir: &Path) -> Result<Arc<Store>, String> {
        let made = Some(dir.to_owned()).filter(|dir| !dir.exists());
        let scratch = || std::fs::create_dir_all(dir).and_then(|()| TempDir::with_prefix_in("experiment-", dir));
        let scratch = self.are_scratch.then(scratch).transpose();
        let scratch = scratch.map_err(|error| format!("cannot make a spool in {}: {error}", dir.display()))?;
        let folder = scratch.as_ref().map_or(dir, TempDir::path).to_owned();
        let opened = tokio::task::spawn_blocking(move || Store::open(&folder, true)).await;
        let store = Arc::new(opened.map_err(|error| error.to_string())??);
        self.scratch.lock().extend(scratch.map(|scratch| Scratch(store.clone(), scratch, made)));
        Ok(store)
    }
}
