//! The stores of a process: opening them for guards, closing them, and saying which hold messages that nobody sends.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempDir;

use super::Engine;
use crate::config::ProxyConfig;
use crate::net::Instant;
use crate::spool::{Destinations, Levels, Store};

#[derive(Default)]
pub(super) struct Stores {
    /// By `dir`. One outlives its guard for as long as a try does, and a new guard then takes it over.
    open: Mutex<BTreeMap<PathBuf, Weak<Store>>>,
    scratch: Mutex<Vec<Scratch>>,
    /// By `dir`: those whose guard was removed with work left.
    orphans: Mutex<BTreeMap<PathBuf, Stranded>>,
}

/// An experiment's store, with the folder that was made for it if `dir` did not exist.
struct Scratch(Arc<Store>, TempDir, Option<PathBuf>);

/// A store, and what it serves.
pub struct SpoolInUse {
    pub proxy: String,
    pub guard: String,
    /// `None` for a store that no proxy has.
    pub present: Option<Destinations>,
    pub store: Arc<Store>,
}

/// Messages that will not move until someone acts.
#[derive(Clone)]
pub struct Stranded {
    pub proxy: String,
    pub count: i64,
    pub text: String,
}

impl SpoolInUse {
    pub fn levels(&self) -> Levels {
        self.store.levels(self.present.as_ref())
    }

    fn stranded(&self) -> Option<Stranded> {
        let (count, proxy) = (self.levels().stranded, self.proxy.clone());
        let text = format!(
            "Messages of `{proxy}` that were stored for another upstream or `reply_to` are held ({count}). Restore \
             that, or send them to the new one with `tarpit spool retry --state stranded --redirect`."
        );
        (count > 0).then_some(Stranded { proxy, count, text })
    }
}

impl Engine {
    pub fn spools(&self) -> Vec<SpoolInUse> {
        let mut spools = Vec::new();
        for (proxy, setup) in self.proxies().iter().map(|proxy| (proxy, proxy.setup())) {
            spools.extend(setup.guards.iter().filter_map(|posted| {
                let spool = posted.guard.spool()?;
                Some(SpoolInUse {
                    proxy: proxy.name.clone(),
                    guard: posted.guard.name.to_string(),
                    present: Some(Destinations {
                        upstream: setup.upstream().identity(),
                        reply_to: spool.reply_to.as_ref().map(|to| to.identity()).unwrap_or_default(),
                    }),
                    store: spool.store.get()?.clone(),
                })
            }));
        }
        spools
    }

    pub fn stranded(&self) -> Vec<Stranded> {
        let orphans: Vec<_> = self.stores.orphans.lock().values().cloned().collect();
        self.spools().iter().filter_map(SpoolInUse::stranded).chain(orphans).collect()
    }

    /// Stops delivering, gives the tries under way up to `patience` to end, and closes every store.
    pub async fn close_spools(&self, patience: Duration) {
        self.state.lock().await.by_name.values_mut().for_each(|running| running.couriers.clear());
        let (open, deadline) = (std::mem::take(&mut *self.stores.open.lock()), Instant::now() + patience);
        for store in open.values().filter_map(Weak::upgrade) {
            while store.claimed() > 0 && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            store.close().await;
            if let (left @ 1.., false) = (store.levels(None).unfinished(), self.options.scratch_spools) {
                tracing::warn!("messages stay in the spool in {} until the next start: {left}", store.folder.display());
            }
        }
        self.stores.orphans.lock().clear();
        for Scratch(_store, folder, made) in std::mem::take(&mut *self.stores.scratch.lock()) {
            drop(folder);
            let _ = made.map(std::fs::remove_dir);
        }
    }

    /// Gives each spool guard its store.
    pub(super) async fn open_spools(&self, wanted: &[ProxyConfig]) -> Result<(), String> {
        for spool in wanted.iter().flat_map(|proxy| &proxy.guards).filter_map(|guard| guard.spool()) {
            let known = self.stores.open.lock().get(&spool.dir).and_then(Weak::upgrade);
            let store = match known {
                Some(store) => store,
                None => self.open_store(&spool.dir).await?,
            };
            self.stores.open.lock().insert(spool.dir.clone(), Arc::downgrade(&store));
            spool.store.get_or_init(|| store);
        }
        Ok(())
    }

    async fn open_store(&self, dir: &Path) -> Result<Arc<Store>, String> {
        let made = Some(dir.to_owned()).filter(|dir| !dir.exists());
        let scratch = || std::fs::create_dir_all(dir).and_then(|()| TempDir::with_prefix_in("experiment-", dir));
        let scratch = self.options.scratch_spools.then(scratch).transpose();
        let scratch = scratch.map_err(|error| format!("cannot make a spool in {}: {error}", dir.display()))?;
        let folder = scratch.as_ref().map_or(dir, TempDir::path).to_owned();
        let opened = tokio::task::spawn_blocking(move || Store::open(&folder, true)).await;
        let store = Arc::new(opened.map_err(|error| error.to_string())??);
        self.stores.scratch.lock().extend(scratch.map(|scratch| Scratch(store.clone(), scratch, made)));
        Ok(store)
    }

    /// After a change. `before` were in use until then.
    pub(super) fn report_stranded(&self, before: Vec<SpoolInUse>) {
        let (now, mut orphans) = (self.spools(), self.stores.orphans.lock());
        orphans.retain(|folder, _| now.iter().all(|spool| spool.store.folder != *folder));
        let removed = before.into_iter().filter(|old| now.iter().all(|spool| !Arc::ptr_eq(&spool.store, &old.store)));
        for SpoolInUse { proxy, store, .. } in removed {
            let count = store.levels(None).unfinished();
            let text = format!(
                "The spool guard of `{proxy}` was removed while messages were waiting ({count}). They are kept in {}, \
                 and are delivered once the guard is back.",
                store.folder.display()
            );
            if count > 0 {
                tracing::warn!(proxy, "{text}");
                orphans.insert(store.folder.clone(), Stranded { proxy, count, text });
            }
        }
        now.iter()
            .filter_map(SpoolInUse::stranded)
            .for_each(|held| tracing::warn!(proxy = held.proxy, "{}", held.text));
    }
}
