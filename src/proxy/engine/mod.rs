//! All proxies of a process, and changes to them. A change applies whole or not at all.

mod certificates;
mod control;
mod doors;
mod lease;
mod refusal;
mod running;
mod spools;
mod status;

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use certificates::Certificates;
pub use control::OpenConnections;
pub use lease::{Leaseholder, Terms};
pub use refusal::Refusal;
use running::Running;
pub use spools::SpoolInUse;
pub use status::{ProxyStatus, Readings, RuleStatus};
use tokio::sync::{Mutex, watch};

use super::caller::Notice;
use super::worker::Workers;
use super::{Proxy, Tap};
use crate::config::{Config, ProxyConfig};
use crate::metrics::{InForce, Metrics};
use crate::net::Instant;
use crate::rule::Armed;
use crate::spool::Levels;

/// The source of whatever files and flags define. Any other source is a client of the API.
const CONFIGURATION: &str = "configuration";

#[derive(Default)]
pub struct Options {
    pub threads: usize,
    /// Wins over the files' seed.
    pub seed: Option<u64>,
    pub log_exchanges: bool,
    /// Told of all that callers do.
    pub tap: Option<Tap>,
    /// Evidence starts afresh whenever a rule is armed, so that it is about the latest trial.
    pub forgets_old_trouble: bool,
    /// Whether each rule fired is remembered after it has been lifted.
    pub remembers_rules: bool,
    /// Each spool gets a new store inside its `dir`, which closing removes.
    pub scratch_spools: bool,
    /// Where `tls: auto` keeps its authority.
    pub state_folder: Option<PathBuf>,
}

pub struct Engine {
    pub metrics: Arc<Metrics>,
    /// Tells this process from the one that ran on its address before a restart.
    instance: u32,
    options: Options,
    workers: Arc<Workers>,
    certificates: Certificates,
    stores: spools::Stores,
    /// Locked for the whole of a change.
    state: Mutex<State>,
    /// A copy for readers, who must not wait for a change.
    proxies: ArcSwap<Vec<Arc<Proxy>>>,
    /// By proxy and name, whether a rule has fired.
    has_fired: parking_lot::Mutex<BTreeMap<(String, Arc<str>), bool>>,
    /// When a lease next ends.
    next_expiry: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct State {
    by_name: BTreeMap<String, Running>,
    seed: Option<u64>,
    is_stopping: bool,
}

impl Engine {
    /// The runtime of the calling thread ends leases.
    pub fn start(options: Options) -> Result<Arc<Engine>, Box<dyn Error + Send + Sync>> {
        let metrics = Arc::new(Metrics::new(options.threads)?);
        let engine = Arc::new(Engine {
            workers: Arc::new(Workers::start("worker", options.threads, Some(metrics.timer_lateness()))?),
            metrics,
            instance: rand::random(),
            certificates: Certificates::new(options.state_folder.clone()),
            options,
            stores: Default::default(),
            state: Mutex::default(),
            proxies: ArcSwap::default(),
            has_fired: Default::default(),
            next_expiry: watch::Sender::default(),
        });
        tokio::task::spawn_local(control::end_leases(Arc::downgrade(&engine), engine.next_expiry.subscribe()));
        Ok(engine)
    }

    pub fn proxies(&self) -> Arc<Vec<Arc<Proxy>>> {
        self.proxies.load_full()
    }

    pub fn proxy(&self, name: &str) -> Result<Arc<Proxy>, Refusal> {
        let proxies = self.proxies();
        let found = proxies.binary_search_by(|proxy| proxy.name.as_str().cmp(name));
        found
            .map(|at| proxies[at].clone())
            .map_err(|_| Refusal::no_proxy(name, proxies.iter().map(|proxy| proxy.name.as_str())))
    }

    /// `TARPIT_PROXY_<NAME>` for each proxy: how a program that tarpit starts can find one on port 0.
    pub fn variables(&self) -> Vec<(String, String)> {
        let variable = |name: &str| {
            format!("TARPIT_PROXY_{}", name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
        };
        self.proxies().iter().map(|proxy| (variable(&proxy.name), proxy.setup().address.to_string())).collect()
    }

    /// The seed that applies, given that of the files. Without any, it is as random as the instance.
    pub fn seed(&self, of_files: Option<u64>) -> u64 {
        self.options.seed.or(of_files).unwrap_or(self.instance.into())
    }

    /// The certificate to trust, once `tls: auto` has been used.
    pub fn authority_file(&self) -> Option<&Path> {
        self.certificates.authority_file()
    }

    pub fn scrape(&self) -> prometheus::Result<String> {
        let (now, proxies, mut in_force) = (Instant::now(), self.proxies(), InForce::default());
        let setups: Vec<_> = proxies.iter().map(|proxy| proxy.setup()).collect();
        for (proxy, setup) in proxies.iter().zip(&setups) {
            let open = setup.rules.all().iter().filter(|armed| armed.is_open(now));
            in_force.armed.extend(open.map(|armed| &*armed.switch.meter));
            for posted in setup.guards.iter() {
                let states = posted.breaker_states().into_iter().flatten();
                in_force
                    .breakers
                    .extend(states.map(|(state, is_in)| ([&proxy.name, &*posted.guard.name, state], is_in)));
            }
        }
        let spools = self.spools();
        in_force.spools.extend(spools.iter().map(|spool| {
            let Levels { waiting, stranded, replying, dead, bytes, oldest_seconds, .. } = spool.levels();
            let values = [waiting as f64, stranded as f64, replying as f64, dead as f64, bytes as f64, oldest_seconds];
            ([spool.proxy.as_str(), &spool.guard], values)
        }));
        self.metrics.scrape(in_force)
    }

    /// Makes `config` all that files and flags define. What it leaves unchanged, or the API made, is not touched.
    pub async fn apply(&self, config: Config) -> Result<(), Refusal> {
        let mut state = self.lock_for_change().await?;
        let (seed, began) = (self.seed(config.seed), Instant::now());
        let configured = state.by_name.iter().filter(|(_, running)| &*running.source == CONFIGURATION);
        let replaced = configured.map(|(name, _)| name.clone()).collect();
        self.replace(&mut state, replaced, config.proxies, seed, CONFIGURATION).await?;
        if state.seed.replace(seed) != Some(seed) {
            tracing::info!(seed, "repeat this run's random choices with --seed {seed}");
        }
        self.metrics.set_config_hash(&config.hash);
        self.note_trial(state.by_name.values().any(|running| running.has_armed_since(began)));
        Ok(())
    }

    /// Lifts every fault, stops listening, and waits up to `patience` for open connections to finish.
    pub async fn drain(&self, patience: Duration) {
        let mut state = self.state.lock().await;
        state.is_stopping = true;
        for door in state.by_name.values_mut().filter_map(|running| running.door.take()) {
            door.close().await;
        }
        for running in state.by_name.values_mut() {
            running.retire(self, "shutdown").await;
        }
        drop(state);
        let deadline = Instant::now() + patience;
        self.wait_for_connections(patience).await;
        self.close_spools(deadline - Instant::now()).await;
    }

    pub async fn wait_for_connections(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.proxies().iter().any(|proxy| proxy.meter.connections.get() > 0) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn lock_for_change(&self) -> Result<tokio::sync::MutexGuard<'_, State>, Refusal> {
        Some(self.state.lock().await).filter(|state| !state.is_stopping).ok_or(Refusal::Stopping)
    }

    /// Puts the proxies `wanted` in place of those in `replaced`, and of any that have their names.
    async fn replace(
        &self,
        state: &mut State,
        mut replaced: HashSet<String>,
        wanted: Vec<ProxyConfig>,
        seed: u64,
        source: &str,
    ) -> Result<(), Refusal> {
        replaced.extend(wanted.iter().map(|proxy| proxy.name.clone()));
        for config in &wanted {
            state.by_name.get(&config.name).map(|running| running.check_room_for(config)).transpose()?;
        }
        let tls: Vec<_> = wanted
            .iter()
            .map(|proxy| self.certificates.for_listener(proxy))
            .collect::<Result<_, _>>()
            .map_err(Refusal::Invalid)?;
        self.open_spools(&wanted).await.map_err(Refusal::Invalid)?;
        let spools_before = if self.options.scratch_spools && wanted.is_empty() { Vec::new() } else { self.spools() };
        let mut outgoing: Vec<_> =
            state.by_name.values_mut().filter(|running| replaced.contains(&running.proxy.name)).collect();
        let doors = doors::for_proxies(&wanted, &mut outgoing, &self.workers).await.map_err(Refusal::CannotListen)?;
        let in_use: HashSet<_> = doors.iter().flatten().map(Arc::as_ptr).collect();
        let unused: Vec<_> = outgoing
            .iter()
            .filter_map(|old| old.door.clone())
            .filter(|door| !in_use.contains(&Arc::as_ptr(door)))
            .collect();

        let mut before: BTreeMap<_, _> = state.by_name.extract_if(.., |name, _| replaced.contains(name)).collect();
        for ((config, tls), door) in wanted.into_iter().zip(tls).zip(doors) {
            // Open connections cannot change their protocol, so that makes a new proxy.
            let stays = before
                .get(&config.name)
                .is_some_and(|old| old.proxy.setup().protocol() == config.upstream.scheme.protocol());
            let old = stays.then(|| before.remove(&config.name)).flatten();
            let mut running = old.unwrap_or_else(|| Running::new(&config, self, source));
            running.configure(config, tls, door, seed, self, source).await;
            state.by_name.insert(running.proxy.name.clone(), running);
        }
        self.proxies.store(Arc::new(state.by_name.values().map(|running| running.proxy.clone()).collect()));
        for door in unused {
            door.close().await;
        }
        for (proxy, mut removed) in before {
            removed.retire(self, source).await;
            tracing::info!(proxy, source, "removed");
        }
        self.report_stranded(spools_before);
        Ok(())
    }

    /// By proxy and name, whether each rule that was ever armed has fired. Needs [`Options::remembers_rules`].
    pub fn fired_rules(&self) -> BTreeMap<(String, Arc<str>), bool> {
        for proxy in self.proxies().iter() {
            proxy.setup().rules.all().iter().for_each(|armed| self.note_fired(&proxy.name, armed));
        }
        self.has_fired.lock().clone()
    }

    fn note_fired(&self, proxy: &str, armed: &Armed) {
        let has_fired = armed.switch.fired() > 0;
        if self.options.remembers_rules && (has_fired || !armed.rule.is_on_request()) {
            *self.has_fired.lock().entry((proxy.to_owned(), armed.rule.name.clone())).or_default() |= has_fired;
        }
    }

    fn note_trial(&self, is_new: bool) {
        if is_new && self.options.forgets_old_trouble {
            self.metrics.forget_trouble();
        }
    }

    async fn cut_connections(&self, proxy: &Arc<Proxy>) {
        super::caller::notify(&self.workers, proxy, Notice::Close).await;
    }
}
