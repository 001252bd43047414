//! What all ways in share: the table of proxies, the names of addresses, and what was missed.

use std::collections::BTreeSet;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::names::Names;
use super::table::{Choice, Claim, MAX_DESTINATIONS, SHARED_PROXY, Table, target};
use super::tls::RunAuthority;
use crate::metrics::Metrics;
use crate::net::{Dialer, Endpoint};
use crate::protocol::greeting::Greeting;
use crate::relay::{Destination, Readers, Workers};
use crate::spec::{Scheme, Target, UpstreamConfig, is_localhost};

/// How long a start waits for the addresses of its patterns' names.
const LOOK_UP_TIME: Duration = Duration::from_secs(2);
const MAX_WARNINGS: usize = 20;

/// Asks the control plane for the proxy of this name. The sender is dropped once the table has it.
pub type Request = (String, oneshot::Sender<()>);

pub struct Interceptor {
    pub(super) workers: Arc<Workers>,
    pub table: ArcSwap<Table>,
    pub(super) names: LazyLock<Mutex<Names>>,
    /// The patterns' names that have been looked up at least once.
    looked_up: Mutex<BTreeSet<String>>,
    /// Each waiting connection has at most one, so the limit on descriptors bounds the queue.
    requests: mpsc::UnboundedSender<Request>,
    /// Relays what no proxy takes. Nobody reads its metrics.
    bypass: Arc<Destination>,
    authority: OnceLock<RunAuthority>,
    /// Whether the programs have tried to open any TCP connection.
    pub(super) has_seen_connect: AtomicBool,
    /// The ways in which connections have gone round tarpit.
    misses: Mutex<BTreeSet<String>>,
    /// The warnings about connections that may have.
    doubts: Mutex<BTreeSet<String>>,
    /// Each connection has a clone from its `connect` on.
    pub(super) open: Arc<()>,
}

/// A claim, or the wait for a proxy that is being made.
pub(super) enum Found {
    Now(Option<Arc<Claim>>),
    Soon(String, oneshot::Receiver<()>),
}

impl Interceptor {
    pub fn new(
        workers: Arc<Workers>,
        threads: usize,
    ) -> prometheus::Result<(Arc<Interceptor>, mpsc::UnboundedReceiver<Request>)> {
        let (requests, inbox) = mpsc::unbounded_channel();
        let upstream = UpstreamConfig::plain(Scheme::Tcp, Endpoint { host: String::new(), port: 0 }, "");
        let interceptor = Interceptor {
            workers,
            table: ArcSwap::default(),
            names: LazyLock::new(read_hosts_file),
            looked_up: Mutex::default(),
            requests,
            bypass: Destination::new("(none)", upstream, &Metrics::new(threads)?, Readers::default()),
            authority: OnceLock::new(),
            has_seen_connect: AtomicBool::default(),
            misses: Mutex::default(),
            doubts: Mutex::default(),
            open: Arc::default(),
        };
        Ok((Arc::new(interceptor), inbox))
    }

    pub fn authority(&self) -> Option<&RunAuthority> {
        self.authority.get()
    }

    pub fn make_authority(&self) -> Result<(), Box<dyn Error>> {
        if self.authority.get().is_none() {
            let authority = RunAuthority::new()?;
            tracing::info!(ca = %authority.files.authority.display(), "opening TLS, with a CA that lasts for this run");
            let _ = self.authority.set(authority);
        }
        Ok(())
    }

    /// Looks up the names in the patterns: all of them, or only those that are new.
    pub async fn look_up_patterns(&self, is_refresh: bool) {
        let table = self.table.load_full();
        let names: BTreeSet<_> = table.patterns().filter_map(|pattern| pattern.name()).collect();
        let due = names.into_iter().filter(|name| self.looked_up.lock().insert(name.to_string()) || is_refresh);
        let look_ups = due.map(async |name| {
            let dialer = Dialer::new(Endpoint { host: name.into(), port: 0 }, Default::default());
            let addresses = dialer.addresses().await.unwrap_or_default();
            addresses.iter().for_each(|address| self.names.lock().add_lasting(address.ip(), name));
        });
        let _ = tokio::time::timeout(LOOK_UP_TIME, join_all(look_ups)).await;
    }

    /// Whether any intercepted connection is open or on its way.
    pub fn has_open_connections(&self) -> bool {
        Arc::strong_count(&self.open) > 1
    }

    /// Sentences about what has not been intercepted, although it was asked for.
    pub fn misses(&self) -> Vec<String> {
        let table = self.table.load();
        let mut misses: Vec<_> = self.misses.lock().iter().cloned().collect();
        if table.selections().next().is_some() && !self.has_seen_connect.load(Relaxed) {
            misses.push("no connection was made, so nothing was intercepted".into());
        }
        for claim in &table.named {
            let proxy = &claim.destination.name;
            misses.extend(
                claim
                    .selection
                    .unmatched()
                    .map(|pattern| format!("the pattern `{pattern}` of the proxy `{proxy}` matched no connection")),
            );
        }
        let of_flags = table.template.iter().flat_map(|template| template.unmatched());
        misses.extend(of_flags.map(|pattern| format!("`--intercept {pattern}` matched no connection")));
        misses
    }

    /// The name of the proxy that `--intercept` would make for `endpoint`, if it would make one.
    pub fn own_proxy_for(&self, endpoint: &Endpoint) -> Option<String> {
        let address = if endpoint.host == crate::spec::LOCALHOST {
            Some([127, 0, 0, 1].into())
        } else {
            endpoint.host.parse::<IpAddr>().ok()
        };
        let names = Vec::from_iter(address.is_none().then(|| endpoint.host.clone()));
        let address = address.or_else(|| self.names.lock().address_of(&endpoint.host));
        match self.table.load().choose(Target { address, names: &names, port: endpoint.port }) {
            Choice::Own(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn note_miss(&self, miss: String) {
        warn_once(&self.misses, miss);
    }

    pub(super) fn note_doubt(&self, doubt: String) {
        warn_once(&self.doubts, doubt);
    }

    pub(super) fn destination_of<'a>(&'a self, claim: Option<&'a Claim>) -> &'a Arc<Destination> {
        claim.map_or(&self.bypass, |claim| &claim.destination)
    }

    /// Whether a connection to `address` may be of interest to a proxy.
    pub(super) fn may_take(&self, address: SocketAddr) -> bool {
        !matches!(
            self.table.load().choose_by_address(address, self.names.lock().of(address.ip())),
            Some((Choice::Nobody, _))
        )
    }

    /// The proxy for a connection of which only the address is known so far.
    pub(super) fn find_by_address(&self, address: SocketAddr) -> Found {
        let (table, names) = (self.table.load(), self.names.lock());
        table
            .choose_by_address(address, names.of(address.ip()))
            .map_or(Found::Now(None), |(choice, target)| self.take(&table, choice, target))
    }

    pub(super) fn find(&self, target: Target) -> Found {
        let table = self.table.load();
        self.take(&table, table.choose(target), target)
    }

    pub(super) async fn claim_by_greeting(&self, address: SocketAddr, greeting: &Greeting) -> Option<Arc<Claim>> {
        let spellings = {
            let mut names = self.names.lock();
            let is_named_by_caller = !is_localhost(address.ip());
            let said = match greeting {
                Greeting::Http1(host) => host.as_deref(),
                // Unlike a `Host`, the SNI is always what the program asked for.
                Greeting::Tls(hello) => hello.name.as_deref().inspect(|name| {
                    if is_named_by_caller {
                        names.add(address.ip(), name);
                    }
                }),
                _ => None,
            };
            let spellings = self.table.load().choose_name(address, names.of(address.ip()), said);
            if let Some(first) = spellings.first().filter(|_| is_named_by_caller && names.of(address.ip()).is_empty()) {
                names.add(address.ip(), first);
            }
            spellings
        };
        self.wait_for(self.find(target(address, Some(&spellings)))).await
    }

    pub(super) async fn wait_for(&self, found: Found) -> Option<Arc<Claim>> {
        match found {
            Found::Now(claim) => claim,
            Found::Soon(name, made) => {
                let _ = made.await;
                made_for(&self.table.load(), &name)
            }
        }
    }

    /// For a thread that has no runtime.
    #[cfg(target_os = "linux")]
    pub(super) fn block_on(&self, found: Found) -> Option<Arc<Claim>> {
        match found {
            Found::Now(claim) => claim,
            Found::Soon(name, made) => {
                let _ = made.blocking_recv();
                made_for(&self.table.load(), &name)
            }
        }
    }

    fn take(&self, table: &Table, choice: Choice, target: Target) -> Found {
        match choice {
            Choice::Nobody => Found::Now(None),
            Choice::Named(at) => {
                table.named[at].selection.note_match(target);
                Found::Now(Some(table.named[at].clone()))
            }
            Choice::Own(name) => {
                table.template.iter().for_each(|template| template.note_match(target));
                if let Some(claim) = made_for(table, &name) {
                    return Found::Now(Some(claim));
                }
                let (done, made) = oneshot::channel();
                let _ = self.requests.send((name.clone(), done));
                Found::Soon(name, made)
            }
        }
    }
}

fn warn_once(said: &Mutex<BTreeSet<String>>, warning: String) {
    let mut said = said.lock();
    if said.len() < MAX_WARNINGS && said.insert(warning.clone()) {
        tracing::warn!("{warning}");
    }
}

fn made_for(table: &Table, name: &str) -> Option<Arc<Claim>> {
    table
        .made
        .get(name)
        .or_else(|| table.made.get(SHARED_PROXY).filter(|_| table.made.len() > MAX_DESTINATIONS))
        .cloned()
}

fn read_hosts_file() -> Mutex<Names> {
    let (hosts, machine) = (std::fs::read("/etc/hosts").unwrap_or_default(), rustix::system::uname());
    Names::from_hosts_file(&encoding_rs::UTF_8.decode(&hosts).0, &machine.nodename().to_string_lossy()).into()
}
