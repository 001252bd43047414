//! What all ways in share: it finds the proxy for a connection, by the table and the names of addresses.

use std::collections::BTreeSet;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use super::misses::Misses;
use super::names::Source;
use arc_swap::ArcSwap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::names::Names;
use super::table::{Choice, Claim, SHARED_PROXY, Table, target};
use super::tls::RunAuthority;
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::net::tls::TrustFiles;
use crate::net::{Dialer, Endpoint};
use crate::protocol::greeting::Greeting;
use crate::relay::{Destination, Readers, Workers};
use crate::spec::{Scheme, Target, UpstreamConfig, is_localhost};

/// How long a start waits for the addresses of its patterns' names.
const LOOK_UP_TIME: Duration = Duration::from_secs(2);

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
    pub misses: Misses,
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
            misses: Misses::default(),
            open: Arc::default(),
        };
        Ok((Arc::new(interceptor), inbox))
    }

    pub(super) fn authority(&self) -> Option<&RunAuthority> {
        self.authority.get()
    }

    /// The caller keeps the files, since connections may keep this alive until the process is gone.
    pub fn make_authority(&self) -> Result<TrustFiles, Box<dyn Error>> {
        let (authority, files) = RunAuthority::new()?;
        self.authority.set(authority).map_err(|_| "there is one already")?;
        tracing::info!(ca = %files.authority.display(), "opening TLS, with a CA that lasts for this run");
        Ok(files)
    }

    /// Looks up the names in the patterns: all of them, or only those that are new.
    pub async fn look_up_patterns(&self, is_refresh: bool) {
        let table = self.table.load_full();
        let names: BTreeSet<_> = table.patterns().filter_map(|pattern| pattern.name()).collect();
        let due = names.into_iter().filter(|name| self.looked_up.lock().insert(name.to_string()) || is_refresh);
        let look_ups = due.map(async |name| {
            let dialer = Dialer::new(Endpoint { host: name.into(), port: 0 }, Default::default());
            let addresses = dialer.addresses().await.unwrap_or_default();
            addresses.iter().for_each(|address| self.names.lock().add(address.ip(), name, Source::Pattern));
        });
        let _ = tokio::time::timeout(LOOK_UP_TIME, join_all(look_ups)).await;
    }

    /// Whether any intercepted connection is open or on its way.
    pub fn has_open_connections(&self) -> bool {
        Arc::strong_count(&self.open) > 1
    }

    /// The name of the proxy that would take a connection to `endpoint`, and whether `--intercept` makes that one.
    pub fn proxy_for(&self, endpoint: &Endpoint) -> Option<(String, bool)> {
        let (table, known) = (self.table.load(), self.names.lock());
        let (address, names) = match endpoint.host.parse::<IpAddr>() {
            Ok(address) => (Some(address), known.of(address).first().cloned().unwrap_or_default()),
            Err(_) if endpoint.host == crate::spec::LOCALHOST => (Some([127, 0, 0, 1].into()), Vec::new()),
            Err(_) => (known.address_of(&endpoint.host), vec![endpoint.host.clone()]),
        };
        match table.choose(Target { address, names: &names, port: endpoint.port }) {
            Choice::Own(name) => Some((name, true)),
            Choice::Named(at) => Some((table.named[at].destination.name.clone(), false)),
            Choice::Nobody => None,
        }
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

    /// Whose rules a program's queries to `server` meet: a proxy's that intercepts it, or a `dns://` proxy's that leads
    /// there or is the only one. Such a proxy comes before `--intercept`, as every proxy of a file does.
    #[cfg(target_os = "linux")]
    pub(super) async fn name_server(&self, server: SocketAddr) -> Arc<Destination> {
        let (table, target) = (self.table.load_full(), target(server, None));
        let leads_there = |proxy: &&Arc<Destination>| {
            table.name_servers.len() == 1 || proxy.snapshot.load().upstream().endpoint == server.into()
        };
        match (table.choose(target), table.name_servers.iter().find(leads_there)) {
            (Choice::Own(_) | Choice::Nobody, Some(proxy)) => proxy.clone(),
            _ => {
                let claim = self.wait_for(self.find(target)).await;
                claim.iter().for_each(|_| self.misses.note_connect());
                self.destination_of(claim.as_deref()).clone()
            }
        }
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
                        names.add(address.ip(), name, Source::Greeting);
                    }
                }),
                _ => None,
            };
            let table = self.table.load();
            let believed = said.and_then(|said| table.believe(address, names.of(address.ip()), said));
            let spellings =
                believed.unwrap_or_else(|| table.guess(address, names.likely_for(address.ip(), Instant::now())));
            if let Some(first) = spellings.first().filter(|_| is_named_by_caller && names.of(address.ip()).is_empty()) {
                names.add(address.ip(), first, Source::Greeting);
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

fn made_for(table: &Table, name: &str) -> Option<Arc<Claim>> {
    table.made.get(name).or_else(|| table.made.get(SHARED_PROXY)).cloned()
}

fn read_hosts_file() -> Mutex<Names> {
    let (hosts, machine) = (std::fs::read("/etc/hosts").unwrap_or_default(), rustix::system::uname());
    Names::from_hosts_file(&encoding_rs::UTF_8.decode(&hosts).0, &machine.nodename().to_string_lossy()).into()
}
