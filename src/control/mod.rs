//! All proxies of a process, and changes to them. A change applies whole or not at all.

mod certificates;
mod changes;
mod error;
mod interception;
mod lease;
mod listeners;
mod running;

mod status;

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::OnceLock;
use std::time::Duration;

use arc_swap::ArcSwap;
use certificates::Certificates;
pub use changes::OpenConnections;
pub use error::ControlError;
pub use interception::Interception;
pub use lease::{Leaseholder, Terms};
use running::Running;
pub use status::{GuardStatus, ProxyStatus, Readings, RuleStatus};
use tokio::sync::{Mutex, watch};

use crate::intercept::{Commands, Interceptor};
use crate::metrics::{InForce, Metrics};
use crate::net::Instant;
use crate::net::Listen;
use crate::net::tls::TrustFiles;
use crate::relay::downstream::Notice;
use crate::relay::{Destination, Readers, Workers, downstream};
use crate::rule::Armed;
use crate::spec::{Config, ProxyConfig};
use crate::spool::{Spool, Spools};

/// The source of whatever files and flags define. Any other source is a client of the API.
const CONFIGURATION: &str = "configuration";

#[derive(Default)]
pub struct Options {
    pub threads: usize,
    /// Wins over the files' seed.
    pub seed: Option<u64>,
    pub readers: Readers,
    /// Evidence starts afresh whenever a rule is armed, so that it is about the latest trial.
    pub forgets_old_failures: bool,
    /// Whether to remember which rules fired after they are lifted.
    pub remembers_rules: bool,
    /// Each spool gets a new store inside its `dir`, which closing removes.
    pub scratch_spools: bool,
    /// Where `tls: auto` keeps its authority.
    pub state_folder: Option<PathBuf>,
    pub interception: Interception,
}

/// A destination with the listener that leads to it, as readers see them.
#[derive(Clone)]
pub struct Proxy {
    /// As bound, so never port 0. A proxy that intercepts has none.
    pub place: Option<Listen>,
    destination: Arc<Destination>,
}

impl Proxy {
    pub fn address(&self) -> Option<SocketAddr> {
        self.place.as_ref()?.address()
    }
}

impl Deref for Proxy {
    type Target = Destination;

    fn deref(&self) -> &Destination {
        &self.destination
    }
}

pub struct Engine {
    pub metrics: Arc<Metrics>,
    /// Tells this process from the one that ran on its address before a restart.
    instance: u32,
    options: Options,
    workers: Arc<Workers>,
    certificates: Certificates,
    interceptor: Arc<Interceptor>,
    commands: Commands,
    /// What makes programs trust the CA of this run.
    trust: OnceLock<TrustFiles>,
    interception: parking_lot::Mutex<Interception>,
    pub stores: Spools,
    /// Locked for the whole of a change.
    state: Mutex<State>,
    /// A copy for readers, who must not wait for a change.
    proxies: ArcSwap<Vec<Proxy>>,
    /// Whether each rule has fired, by proxy, name and description.
    has_fired: parking_lot::Mutex<BTreeMap<[String; 3], bool>>,
    /// When a lease next ends.
    next_expiry: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct State {
    by_name: BTreeMap<String, Running>,
    seed: Option<u64>,
    template: Option<interception::Template>,
    is_stopping: bool,
}

impl Engine {
    /// A task on the calling thread's runtime expires leases.
    pub fn start(options: Options) -> Result<Arc<Engine>, Box<dyn Error + Send + Sync>> {
        let metrics = Arc::new(Metrics::new(options.threads)?);
        let workers = Arc::new(Workers::start("worker", options.threads, Some(metrics.timer_lateness()))?);
        let (interceptor, requests) = Interceptor::new(workers.clone(), options.threads)?;
        let engine = Arc::new(Engine {
            workers,
            commands: Commands::new(&interceptor),
            trust: OnceLock::new(),
            interceptor,
            interception: options.interception.into(),
            stores: Spools::new(&metrics, options.scratch_spools)?,
            metrics,
            instance: rand::random(),
            certificates: Certificates::new(options.state_folder.clone()),
            options,

            state: Mutex::default(),
            proxies: ArcSwap::default(),
            has_fired: Default::default(),
            next_expiry: watch::Sender::default(),
        });
        tokio::task::spawn_local(changes::end_leases(Arc::downgrade(&engine), engine.next_expiry.subscribe()));
        tokio::task::spawn_local(interception::make_proxies(Arc::downgrade(&engine), requests));
        tokio::task::spawn_local(interception::refresh_names(Arc::downgrade(&engine)));
        Ok(engine)
    }

    pub fn proxies(&self) -> Arc<Vec<Proxy>> {
        self.proxies.load_full()
    }

    pub fn proxy(&self, name: &str) -> Result<Proxy, ControlError> {
        let proxies = self.proxies();
        let found = proxies.binary_search_by(|proxy| proxy.name.as_str().cmp(name));
        found
            .map(|at| proxies[at].clone())
            .map_err(|_| ControlError::no_proxy(name, proxies.iter().map(|proxy| proxy.name.as_str())))
    }

    /// `TARPIT_PROXY_<NAME>` for each proxy, by which a program that tarpit starts can find one on port 0, and what makes
    /// that program trust the CA of this run.
    pub fn variables(&self) -> Vec<(String, String)> {
        let variable = |name: &str| {
            format!("TARPIT_PROXY_{}", name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
        };
        let (proxies, trust) = (self.proxies(), self.trust.get().map(TrustFiles::variables));
        let addresses =
            proxies.iter().filter_map(|proxy| Some((variable(&proxy.name), proxy.place.as_ref()?.to_string())));
        addresses.chain(trust.into_iter().flatten()).collect()
    }

    /// The seed from the options, or else from the files, or else the random instance number.
    pub fn seed(&self, of_files: Option<u64>) -> u64 {
        self.options.seed.or(of_files).unwrap_or(self.instance.into())
    }

    /// The certificate to trust, once `tls: auto` has been used.
    pub fn authority_file(&self) -> Option<&Path> {
        self.certificates.authority_file().or_else(|| Some(&self.trust.get()?.authority))
    }

    pub fn scrape(&self) -> prometheus::Result<String> {
        let (now, proxies, publish) = (Instant::now(), self.proxies(), || self.stores.publish(&self.spools()));
        let mut in_force = InForce { publish: Some(&publish), ..InForce::default() };
        let snapshots: Vec<_> = proxies.iter().map(|proxy| proxy.snapshot()).collect();
        for (proxy, snapshot) in proxies.iter().zip(&snapshots) {
            let open = snapshot.rules.all().iter().filter(|armed| armed.is_open(now));
            in_force.armed.extend(open.map(|armed| &*armed.state.meter));
            for guard in snapshot.guards.iter() {
                let states = guard.breaker_states().into_iter().flatten();
                in_force.breakers.extend(states.map(|(state, is_in)| ([&proxy.name, &*guard.spec.name, state], is_in)));
            }
        }
        self.metrics.scrape(in_force)
    }

    pub fn spools(&self) -> Vec<Spool> {
        self.proxies().iter().flat_map(|proxy| proxy.snapshot().spools.to_vec()).collect()
    }

    /// Stops delivering, gives the tries under way up to `timeout` to end, and closes every store.
    pub async fn close_spools(&self, timeout: Duration) {
        self.state.lock().await.by_name.values_mut().for_each(|running| running.deliveries.clear());
        self.stores.close(timeout).await;
    }

    /// Replaces the proxies from files and flags with `config`. Unchanged proxies and the API's are not touched.
    pub async fn apply(&self, config: Config) -> Result<(), ControlError> {
        let mut state = self.lock_for_change().await?;
        let (seed, began) = (self.seed(config.seed), Instant::now());
        config.template.iter().try_for_each(|template| self.prepare_interception(template))?;
        let stays = |running: &Running| {
            &*running.source != CONFIGURATION || (running.is_from_template && config.template.is_some())
        };
        let replaced =
            state.by_name.iter().filter(|(_, running)| !stays(running)).map(|(name, _)| name.clone()).collect();
        let template =
            config.template.and_then(|wanted| state.template.take().or_else(|| interception::Template::new(wanted)));
        state.template = template;
        self.replace(&mut state, replaced, config.proxies, seed, CONFIGURATION).await?;
        if state.seed.replace(seed) != Some(seed) {
            tracing::info!(seed, "repeat this run's random choices with --seed {seed}");
        }

        self.metrics.set_config_hash(&config.hash);
        self.note_trial(state.by_name.values().any(|running| running.has_armed_since(began)));
        // New destinations need the lock, and must not wait for DNS.
        drop(state);
        self.interceptor.look_up_patterns(false).await;
        self.make_named_destinations(&mut *self.lock_for_change().await?).await
    }

    /// Lifts every fault, stops listening, and waits up to `timeout` for open connections to finish.
    pub async fn drain(&self, timeout: Duration) {
        let mut state = self.state.lock().await;
        state.is_stopping = true;
        for listener in state.by_name.values_mut().filter_map(|running| running.listener.take()) {
            listener.close().await;
        }
        for running in state.by_name.values_mut() {
            running.retire(self, "shutdown").await;
        }
        drop(state);
        let deadline = Instant::now() + timeout;
        self.wait_for_connections(timeout).await;
        self.close_spools(deadline - Instant::now()).await;
    }

    /// For after a command has ended. Its last bytes may still be on their way, for up to `timeout`.
    pub async fn wait_while_traffic_moves(&self, quiet: Duration, timeout: Duration) {
        let traffic = || self.proxies().iter().map(|proxy| proxy.meter.request_bytes.get()).sum::<u64>();
        let (deadline, mut before) = (Instant::now() + timeout, None);
        while before.replace(traffic()) != before && Instant::now() < deadline {
            self.wait_for_connections(quiet).await;
        }
    }

    pub async fn wait_for_connections(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        let is_any_open = || {
            self.interceptor.has_open_connections()
                || self.proxies().iter().any(|proxy| proxy.meter.connections.get() > 0)
        };
        while is_any_open() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn lock_for_change(&self) -> Result<tokio::sync::MutexGuard<'_, State>, ControlError> {
        Some(self.state.lock().await).filter(|state| !state.is_stopping).ok_or(ControlError::Stopping)
    }

    /// Puts the proxies `wanted` in place of those in `replaced`, and of any that have their names.
    async fn replace(
        &self,
        state: &mut State,
        mut replaced: HashSet<String>,
        wanted: Vec<ProxyConfig>,
        seed: u64,
        source: &str,
    ) -> Result<(), ControlError> {
        replaced.extend(wanted.iter().map(|proxy| proxy.name.clone()));
        for config in &wanted {
            state.by_name.get(&config.name).map(|running| running.check_room_for(config)).transpose()?;
            self.prepare_interception(config)?;
        }
        let tls: Vec<_> = wanted
            .iter()
            .map(|proxy| self.certificates.for_listener(proxy))
            .collect::<Result<_, _>>()
            .map_err(ControlError::Invalid)?;
        let (_stores, spools_before) = (self.stores.open(&wanted).await.map_err(ControlError::Invalid)?, self.spools());
        let mut outgoing: Vec<_> =
            state.by_name.values_mut().filter(|running| replaced.contains(&running.destination.name)).collect();
        let listeners =
            listeners::for_proxies(&wanted, &mut outgoing, &self.workers).await.map_err(ControlError::CannotListen)?;
        let in_use: HashSet<_> = listeners.iter().flatten().map(Arc::as_ptr).collect();
        let unused: Vec<_> = outgoing
            .iter()
            .filter_map(|old| old.listener.clone())
            .filter(|listener| !in_use.contains(&Arc::as_ptr(listener)))
            .collect();

        let mut before: BTreeMap<_, _> = state.by_name.extract_if(.., |name, _| replaced.contains(name)).collect();
        for (order, ((config, tls), listener)) in wanted.into_iter().zip(tls).zip(listeners).enumerate() {
            // Open connections cannot change their protocol, so that makes a new proxy.
            let stays = before
                .get(&config.name)
                .is_some_and(|old| old.destination.snapshot().protocol() == config.upstream.scheme.protocol());
            let old = stays.then(|| before.remove(&config.name)).flatten();
            let mut running = old.unwrap_or_else(|| Running::new(&config, self, source));
            before.get_mut(&config.name).into_iter().for_each(|old| running.inherit_file(old, source));
            running.order = if source == CONFIGURATION { order } else { running.order };
            running.configure(config, tls, listener, seed, self, source).await;
            state.by_name.insert(running.destination.name.clone(), running);
        }
        self.publish(state);
        for listener in unused {
            listener.close().await;
        }
        for (proxy, mut removed) in before {
            removed.retire(self, source).await;
            tracing::info!(proxy, source, "removed");
        }
        self.stores.note_change(spools_before, &self.spools());
        Ok(())
    }

    fn publish(&self, state: &State) {
        let published = |running: &Running| Proxy { place: running.place(), destination: running.destination.clone() };
        self.interceptor.table.store(Arc::new(state.table()));
        self.proxies.store(Arc::new(state.by_name.values().map(published).collect()));
    }

    /// Whether each rule ever armed has fired, by proxy, name and description. Needs [`Options::remembers_rules`].
    /// A rule of `--intercept` counts once for all of its destinations.
    pub async fn fired_rules(&self) -> BTreeMap<[String; 3], bool> {
        for proxy in self.proxies().iter() {
            proxy.snapshot().rules.all().iter().for_each(|armed| self.note_fired(&proxy.name, armed));
        }
        let mut fired = self.has_fired.lock().clone();
        if let Some(template) = &self.state.lock().await.template {
            for [rule, description] in &template.rules {
                let key = |proxy: &String| [proxy.clone(), rule.clone(), description.clone()];
                let each: Vec<_> = template.made.iter().filter_map(|proxy| fired.remove(&key(proxy))).collect();
                fired.insert(key(&template.config.name), each.contains(&true));
            }
        }
        fired
    }

    fn note_fired(&self, proxy: &str, armed: &Armed) {
        let has_fired = armed.state.fired() > 0;
        if self.options.remembers_rules && (has_fired || !armed.rule.is_on_request()) {
            *self
                .has_fired
                .lock()
                .entry([proxy.to_owned(), armed.rule.name.to_string(), armed.rule.to_string()])
                .or_default() |= has_fired;
        }
    }

    fn note_trial(&self, is_new: bool) {
        if is_new && self.options.forgets_old_failures {
            self.metrics.forget_failures();
        }
    }

    async fn cut_connections(&self, proxy: &Arc<Destination>) {
        downstream::notify(&self.workers, proxy, Notice::Close).await;
    }
}
