//! All proxies of a process, and changes to them. A change applies whole or not at all.

use std::collections::{BTreeMap, HashSet};
use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Mutex;

use super::caller::{self, Notice};
use super::door::Door;
use super::setup::Routes;
use super::upstream::Upstream;
use super::worker::Workers;
use super::{Proxy, Setup};
use crate::config::{Config, ListenerTls, ProxyConfig};
use crate::fault::{Outage, Step};
use crate::guard::Posted;
use crate::metrics::{InForce, Metrics};
use crate::net::tls::{self, Authority};
use crate::net::{self, Instant, Port};
use crate::rule::{Armed, RuleSet};

pub struct Options {
    pub threads: usize,
    /// Wins over the files' seed.
    pub seed: Option<u64>,
    pub log_exchanges: bool,
    /// Where `tls: auto` keeps its authority.
    pub state_folder: Option<PathBuf>,
}

pub struct Engine {
    pub metrics: Arc<Metrics>,
    options: Options,
    /// For as long as no other is given.
    random_seed: u64,
    workers: Arc<Workers>,
    authority: OnceLock<Authority>,
    /// Locked for the whole of a change.
    running: Mutex<State>,
    /// A copy for readers, who must not wait for a change.
    proxies: ArcSwap<Vec<Arc<Proxy>>>,
}

#[derive(Default)]
struct State {
    by_name: BTreeMap<String, Running>,
    seed: Option<u64>,
}

struct Running {
    proxy: Arc<Proxy>,
    /// As configured, so perhaps port 0.
    listen: SocketAddr,
    door: Arc<Door>,
}

impl Engine {
    pub async fn start(options: Options) -> Result<Engine, Box<dyn Error>> {
        let metrics = Arc::new(Metrics::new(options.threads)?);
        Ok(Engine {
            workers: Arc::new(Workers::start("worker", options.threads, &metrics).await?),
            metrics,
            random_seed: rand::random::<u32>().into(),
            options,
            authority: OnceLock::new(),
            running: Mutex::default(),
            proxies: ArcSwap::default(),
        })
    }

    pub fn proxies(&self) -> Arc<Vec<Arc<Proxy>>> {
        self.proxies.load_full()
    }

    /// `TARPIT_PROXY_<NAME>` for each proxy: how a program that tarpit starts can find one on port 0.
    pub fn variables(&self) -> Vec<(String, String)> {
        let variable = |name: &str| {
            format!("TARPIT_PROXY_{}", name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"))
        };
        self.proxies().iter().map(|proxy| (variable(&proxy.name), proxy.setup().address.to_string())).collect()
    }

    /// The seed that applies, given that of the files.
    pub fn seed(&self, of_files: Option<u64>) -> u64 {
        self.options.seed.or(of_files).unwrap_or(self.random_seed)
    }

    /// The certificate to trust, once `tls: auto` has been used.
    pub fn authority_file(&self) -> Option<&PathBuf> {
        self.authority.get().map(|authority| &authority.certificate)
    }

    pub fn scrape(&self) -> prometheus::Result<String> {
        let (now, proxies, mut in_force) = (Instant::now(), self.proxies(), InForce::default());
        let setups: Vec<_> = proxies.iter().map(|proxy| proxy.setup()).collect();
        for (proxy, setup) in proxies.iter().zip(&setups) {
            in_force
                .armed
                .extend(setup.rules.all().iter().filter(|armed| armed.is_open(now)).map(|armed| &*armed.switch.meter));
            for posted in setup.guards.iter() {
                let states = posted.breaker_states().into_iter().flatten();
                in_force
                    .breakers
                    .extend(states.map(|(state, is_in)| ([&proxy.name, &*posted.guard.name, state], is_in)));
            }
        }
        self.metrics.scrape(in_force)
    }

    /// Makes `config` the whole of what runs. What it leaves unchanged is not touched.
    pub async fn apply(&self, config: Config) -> Result<(), String> {
        let mut state = self.running.lock().await;
        let tls: Result<Vec<_>, _> = config.proxies.iter().map(|proxy| self.server_tls(proxy)).collect();
        let tls = tls?;
        let doors = self.doors_for(&config.proxies, &mut state.by_name).await?;

        let seed = self.seed(config.seed);
        if state.seed.replace(seed) != Some(seed) {
            tracing::info!(seed, "repeat this run's random choices with --seed {seed}");
        }
        let mut before = std::mem::take(&mut state.by_name);
        let mut leftover_doors: Vec<_> = before.values().map(|running| running.door.clone()).collect();
        for ((config, tls), door) in config.proxies.into_iter().zip(tls).zip(doors) {
            // Open connections cannot change their protocol, so that makes a new proxy.
            let protocol = config.upstream.scheme.protocol();
            let stays =
                before.get(&config.name).is_some_and(|old| old.proxy.setup().upstream().scheme.protocol() == protocol);
            let old = stays.then(|| before.remove(&config.name)).flatten().map(|old| old.proxy);
            let listen = config.listen;
            let proxy = self.update(old, config, door.address, tls, seed);
            door.serve(&proxy).await;
            state.by_name.insert(proxy.name.clone(), Running { proxy, listen, door });
        }
        self.proxies.store(Arc::new(state.by_name.values().map(|running| running.proxy.clone()).collect()));
        self.metrics.set_config_hash(&config.hash);

        let in_use: HashSet<_> = state.by_name.values().map(|running| Arc::as_ptr(&running.door)).collect();
        leftover_doors.retain(|door| !in_use.contains(&Arc::as_ptr(door)));
        self.retire(leftover_doors.iter(), before.values().map(|running| &running.proxy)).await;
        before.keys().for_each(|proxy| tracing::info!(proxy, "removed"));
        Ok(())
    }

    /// Lifts every fault, stops listening, and waits up to `patience` for open connections to finish.
    pub async fn drain(&self, patience: Duration) {
        let state = self.running.lock().await;
        let running = || state.by_name.values();
        self.retire(running().map(|running| &running.door), running().map(|running| &running.proxy)).await;
        self.wait_for_connections(patience).await;
    }

    pub async fn lift_all(&self) {
        for running in self.running.lock().await.by_name.values() {
            lift_rules(&running.proxy);
            running.door.serve(&running.proxy).await;
        }
    }

    pub async fn wait_for_connections(&self, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.proxies().iter().any(|proxy| proxy.meter.connections.get() > 0) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn retire(&self, doors: impl Iterator<Item = &Arc<Door>>, proxies: impl Iterator<Item = &Arc<Proxy>>) {
        for door in doors {
            door.close().await;
        }
        for proxy in proxies {
            lift_rules(proxy);
            caller::notify(&self.workers, proxy, Notice::Drain).await;
        }
    }

    fn update(
        &self,
        old: Option<Arc<Proxy>>,
        config: ProxyConfig,
        address: SocketAddr,
        tls: ServerTls,
        seed: u64,
    ) -> Arc<Proxy> {
        let (name, before) = (config.name, old.as_ref().map(|proxy| proxy.setup()));
        let same_upstream =
            before.as_ref().map(|setup| &setup.upstream).filter(|upstream| upstream.config == config.upstream);
        if same_upstream.is_none() || before.as_ref().is_some_and(|setup| setup.address != address) {
            let over = if tls.is_some() { " with TLS" } else { "" };
            tracing::info!(proxy = name, "listening on {address}{over}, forwarding to {}", config.upstream);
        }
        let previous = before.as_ref().map_or(&[][..], |setup| setup.rules.all());
        let old_guards = before.as_ref().map_or(&[][..], |setup| &setup.guards);
        let guards = Posted::all(config.guards, old_guards, &name, &self.metrics);
        for new in guards.iter().filter(|posted| !old_guards.iter().any(|old| Arc::ptr_eq(old, posted))) {
            tracing::info!(proxy = name, guard = &*new.guard.name, "guarding: {}", new.guard);
        }
        let setup = Setup {
            guards,
            address,
            tls,
            upstream: same_upstream.cloned().unwrap_or_else(|| Upstream::new(config.upstream)),
            routes: Arc::new(Routes::new(&name, config.routes, &self.metrics)),
            rules: Arc::new(RuleSet::new(RuleSet::arm(config.rules, previous, &name, seed, &self.metrics))),
        };
        let proxy = old.unwrap_or_else(|| {
            let without_rules = ArcSwap::from_pointee(Setup { rules: Arc::default(), ..setup.clone() });
            let (meter, logs_exchanges) = (self.metrics.proxy(&name), self.options.log_exchanges);
            Arc::new(Proxy { name, meter, setup: without_rules, logs_exchanges, warned: Default::default() })
        });
        replace_setup(&proxy, setup);
        proxy
    }

    /// A listener for each proxy. One that is already on the right address is kept, whoever had it.
    async fn doors_for(
        &self,
        wanted: &[ProxyConfig],
        running: &mut BTreeMap<String, Running>,
    ) -> Result<Vec<Arc<Door>>, String> {
        let by_address: BTreeMap<_, _> = running.values().map(|running| (running.listen, &running.door)).collect();
        let keep = |proxy: &ProxyConfig| match proxy.listen.port() {
            0 => running.get(&proxy.name).filter(|old| old.listen == proxy.listen).map(|old| old.door.clone()),
            _ => by_address.get(&proxy.listen).map(|door| Arc::clone(door)),
        };
        let kept: Vec<_> = wanted.iter().map(keep).collect();
        let new: Vec<_> =
            wanted.iter().zip(&kept).filter(|(_, kept)| kept.is_none()).map(|(proxy, _)| proxy.listen).collect();
        let is_kept: HashSet<_> = kept.iter().flatten().map(Arc::as_ptr).collect();

        // A listener that moves, say from loopback to every interface, stands in its own way.
        let in_the_way = |old: &&mut Running| {
            !is_kept.contains(&Arc::as_ptr(&old.door))
                && new.iter().any(|listen| net::overlap(*listen, old.door.address))
        };
        let mut closed: Vec<_> = running.values_mut().filter(in_the_way).collect();
        for old in &closed {
            old.door.close().await;
        }
        let bind = |address: SocketAddr| Port::listen(address).map_err(|error| net::bind_error(address, &error));
        let ports = new.iter().map(|listen| bind(*listen)).collect::<Result<Vec<_>, _>>();
        if ports.is_err() {
            for old in &mut closed {
                old.door = Arc::new(Door::open(bind(old.door.address)?, &self.workers));
                old.door.serve(&old.proxy).await;
            }
        }
        let mut opened = ports?.into_iter().map(|port| Arc::new(Door::open(port, &self.workers)));
        Ok(kept.into_iter().filter_map(|kept| kept.or_else(|| opened.next())).collect())
    }

    fn server_tls(&self, proxy: &ProxyConfig) -> Result<ServerTls, String> {
        let Some(ListenerTls { identities, names, client_ca, protocols }) = &proxy.tls else { return Ok(None) };
        let identities = match identities.is_empty() {
            true => vec![self.issue(names).map_err(|error| format!("`tls: auto` cannot make a certificate: {error}"))?],
            false => identities.clone(),
        };
        tls::server_config(identities, client_ca.as_ref(), protocols).map(Some)
    }

    fn issue(&self, names: &[String]) -> Result<tls::Identity, Box<dyn Error>> {
        let authority = match self.authority.get() {
            Some(authority) => authority,
            None => {
                let folder = self.options.state_folder.as_ref().ok_or("there is no home folder: set --state-dir")?;
                let opened = Authority::open(folder)
                    .map_err(|error| format!("{}: {error}; see --state-dir", folder.display()))?;
                let file = opened.certificate.display();
                tracing::info!(ca = %file, "to trust `tls: auto`, give callers this CA, as in `curl --cacert {file}`");
                self.authority.get_or_init(|| opened)
            }
        };
        authority.issue(names.to_vec())
    }
}

type ServerTls = Option<Arc<rustls::ServerConfig>>;

fn lift_rules(proxy: &Proxy) {
    replace_setup(proxy, Setup { rules: Arc::default(), ..Setup::clone(&proxy.setup()) });
}

/// Puts `setup` in force, releases the waits of the rules that it lacks, and announces the difference.
fn replace_setup(proxy: &Proxy, setup: Setup) {
    let after = setup.rules.clone();
    let before = proxy.setup.swap(Arc::new(setup)).rules.clone();
    let missing_from = |these: &RuleSet, those: &RuleSet| -> Vec<Arc<Armed>> {
        let those: HashSet<_> = those.all().iter().map(Arc::as_ptr).collect();
        these.all().iter().filter(|armed| !those.contains(&Arc::as_ptr(armed))).cloned().collect()
    };
    for lifted in missing_from(&before, &after) {
        lifted.switch.lift();
        tracing::info!(proxy = proxy.name, rule = &*lifted.rule.name, "lifted");
    }
    for Armed { rule, .. } in missing_from(&after, &before).iter().map(Arc::as_ref) {
        let note = match rule.fault.step {
            _ if rule.has_expired() => "; its `until` has passed, so it will never fire",
            Step::Outage(Outage::Blackhole) if net::can_drop_packets() => {
                "; open connections go silent down to the ACKs"
            }
            Step::Outage(Outage::Blackhole) => "; open connections go silent but still ACK, for lack of CAP_NET_ADMIN",
            _ => "",
        };
        tracing::info!(proxy = proxy.name, rule = &*rule.name, "armed: {rule}{note}");
    }
}
