//! Keeps all sidecars of a remote on the current phase's orders. Each has a task of its own, so that one that does not
//! answer holds up nobody.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use super::sidecar::Sidecar;
use super::{LEASE, Orders, Remote};
use crate::admin::{ApiError, Token};
use crate::analysis::Key;
use crate::analysis::finding::Finding;
use crate::experiment::target::{Addresses, Target};
use crate::experiment::timeline::TICK;
use crate::net::Instant;
use crate::units::Time;

const DNS_INTERVAL: Duration = Duration::from_secs(2);

/// What the sidecars have reported, until it is taken.
#[derive(Default)]
pub struct News {
    /// Counter increases, each with the phase in which it happened.
    pub counts: Vec<(usize, Key, u64)>,
    /// Each sidecar's latest phase, peak of calls in flight, and number of stuck ones.
    pub levels: BTreeMap<SocketAddr, (usize, u64, u64)>,
    pub notes: Vec<String>,
    pub findings: Vec<Finding>,
    /// What makes the run invalid.
    pub problems: Vec<String>,
    /// Why a sidecar refused to go on, as it does once someone clears its lease.
    pub refusal: Option<String>,
}

/// A phase's index and its orders. The index is `None` before the first phase.
type Current = (Option<usize>, Value);

pub struct Fleet {
    shared: Rc<Shared>,
    /// Dropping it ends the leases.
    current: watch::Sender<Current>,
    discovery: JoinHandle<()>,
}

struct Shared {
    remote: Arc<Remote>,
    holder: String,
    token: Option<Token>,
    news: Rc<RefCell<News>>,
    /// The sidecars' addresses from the last DNS look-up.
    listed: RefCell<Vec<SocketAddr>>,
    tasks: RefCell<BTreeMap<SocketAddr, JoinHandle<()>>>,
}

impl Fleet {
    /// Fails, with no fault armed anywhere, unless every sidecar can be reached and would take every phase's orders.
    pub async fn start(remote: &Arc<Remote>, phases: &[&Orders], token: Option<Token>) -> Result<Fleet, String> {
        let holder = format!("experiment-{:08x}", rand::random::<u32>());
        let (news, listed, tasks) = Default::default();
        let shared = Rc::new(Shared { remote: remote.clone(), holder, token, news, listed, tasks });
        let idle = serde_json::json!({ "for": Time(LEASE).to_string() });
        let mut sidecars = shared.discover().await?;
        let failures = join_all(sidecars.iter_mut().map(|sidecar| shared.prepare(sidecar, phases, &idle))).await;
        let mut failures: Vec<_> = failures.into_iter().filter_map(Result::err).collect();
        for (at, sidecar) in sidecars.iter().enumerate().filter(|(_, sidecar)| sidecar.instance().is_some()) {
            let twin = sidecars[..at].iter().find(|other| other.instance() == sidecar.instance());
            failures.extend(twin.map(|twin| {
                format!("{} and {} are the same sidecar, which would count twice", twin.address, sidecar.address)
            }));
        }
        if !failures.is_empty() {
            return Err(format!("not every sidecar of `{}` is ready: {}", remote.name, failures.join("; ")));
        }
        let (current, orders) = watch::channel((None, idle));
        sidecars.into_iter().for_each(|sidecar| shared.follow(sidecar, orders.clone()));
        Ok(Fleet { discovery: spawn_local(shared.clone().keep_discovering(orders)), shared, current })
    }

    pub fn news(&self) -> Rc<RefCell<News>> {
        self.shared.news.clone()
    }

    pub fn enter(&self, phase: usize, orders: &Orders) {
        self.current.send_replace((Some(phase), orders.body.clone()));
    }

    /// Ends every lease, and takes the last readings.
    pub async fn release(self) {
        self.discovery.abort();
        drop(self.current);
        join_all(self.shared.tasks.take().into_values()).await;
    }
}

impl Shared {
    async fn prepare(&self, sidecar: &mut Sidecar, phases: &[&Orders], idle: &Value) -> Result<(), String> {
        let address = sidecar.address;
        let explain =
            |error: ApiError| if error.status.is_some() { format!("{address}: {error}") } else { error.to_string() };
        for own in sidecar.check(phases.iter().map(|orders| &orders.body)).await.map_err(explain)? {
            if phases.iter().flat_map(|orders| &orders.rules).any(|rule| *rule.name == own) {
                return Err(format!("{address} already has a rule named `{own}`"));
            }
            self.news.borrow_mut().notes.push(format!("The sidecar {address} had a rule of its own, `{own}`."));
        }
        sidecar.steer(Some(idle), &self.remote.name).await.map(drop).map_err(explain)
    }

    /// The sidecars that have no task yet.
    async fn discover(&self) -> Result<Vec<Sidecar>, String> {
        let mut found = BTreeMap::new();
        for target in &self.remote.at {
            found.extend(resolve(target).await?.into_iter().map(|address| (address, target)));
        }
        self.listed.replace(found.keys().copied().collect());
        found.retain(|address, _| self.tasks.borrow().get(address).is_none_or(JoinHandle::is_finished));
        Ok(found
            .into_iter()
            .map(|(address, target)| Sidecar::new(&self.remote, target, address, &self.holder, self.token.as_ref()))
            .collect())
    }

    /// A replica that replaces another has a new address. While DNS fails, the last list stands.
    async fn keep_discovering(self: Rc<Self>, orders: watch::Receiver<Current>) {
        loop {
            tokio::time::sleep(DNS_INTERVAL).await;
            for sidecar in self.discover().await.unwrap_or_default() {
                self.news
                    .borrow_mut()
                    .notes
                    .push(format!("The sidecar {} joined `{}` during the run.", sidecar.address, self.remote.name));
                self.follow(sidecar, orders.clone());
            }
        }
    }

    fn follow(self: &Rc<Self>, sidecar: Sidecar, orders: watch::Receiver<Current>) {
        self.tasks.borrow_mut().insert(sidecar.address, spawn_local(self.clone().keep_steering(sidecar, orders)));
    }

    async fn keep_steering(self: Rc<Self>, mut sidecar: Sidecar, mut orders: watch::Receiver<Current>) {
        let (address, mut phase_in_force) = (sidecar.address, None);
        loop {
            let is_over = tokio::time::timeout(TICK, orders.changed()).await.is_ok_and(|changed| changed.is_err());
            let (phase, body) = orders.borrow_and_update().clone();
            let (asked, steered) =
                (Instant::now(), sidecar.steer((!is_over).then_some(&body), &self.remote.name).await);
            let findings = if is_over && steered.is_ok() { sidecar.findings().await } else { Vec::new() };
            let news = &mut *self.news.borrow_mut();
            news.findings.extend(findings);
            match steered {
                // The readings are from just before these orders, so they belong to the phase before.
                Ok(growth) => {
                    if sidecar.unreachable.is_some() && phase_in_force != phase {
                        news.problems.push(format!("the sidecar {address} was unreachable as a phase began"));
                    }
                    if let Some(phase) = std::mem::replace(&mut phase_in_force, phase) {
                        news.counts.extend(growth.counts.into_iter().map(|(key, count)| (phase, key, count)));
                        news.levels.insert(address, (phase, growth.in_flight_peak, growth.stuck));
                    }
                    let gap = sidecar
                        .unreachable
                        .take()
                        .map(|(since, _)| format!("was unreachable for {:.1} s", since.elapsed().as_secs_f64()));
                    let story: Vec<_> =
                        gap.into_iter().chain(growth.has_restarted.then(|| "restarted".into())).collect();
                    news.notes.extend(
                        (!story.is_empty())
                            .then(|| format!("The sidecar {address} {}, and was armed again.", story.join(" and "))),
                    );
                }
                Err(error) if error.status == Some(StatusCode::CONFLICT) => {
                    news.refusal = Some(format!("the sidecar {address} says that {error}"))
                }
                Err(error) => {
                    news.levels.remove(&address);
                    sidecar.unreachable.get_or_insert((asked, error.to_string()));
                    if !self.listed.borrow().contains(&address) {
                        return news
                            .notes
                            .push(format!("The sidecar {address} left `{}` during the run.", self.remote.name));
                    }
                }
            }
            if is_over {
                let lost = |(since, cause): (Instant, String)| {
                    format!(
                        "the sidecar {address} was lost for the last {:.1} s ({cause})",
                        since.elapsed().as_secs_f64()
                    )
                };
                return news.problems.extend(sidecar.unreachable.map(lost));
            }
        }
    }
}

/// A name with both IPv4 and IPv6 addresses lists each sidecar twice, so only its IPv4 addresses are used.
async fn resolve(target: &Target) -> Result<Vec<SocketAddr>, String> {
    let endpoint = target.endpoint(&Addresses::new());
    let found = tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await;
    let mut addresses: Vec<_> =
        found.map_err(|error| format!("cannot resolve the sidecars at {endpoint}: {error}"))?.collect();
    if addresses.iter().any(SocketAddr::is_ipv4) {
        addresses.retain(SocketAddr::is_ipv4);
    }
    Ok(addresses)
}
