//! The flags of every command that runs proxies, and starting up by them.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::output::write_whole;
use super::{logging, steering};
use crate::admin::{Access, Admin};
use crate::control::{Engine, Options};
use crate::net::{buffer, descriptors};
use crate::relay::Readers;
use crate::{net, units};

const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8474);
/// Tells a child tarpit that the `TARPIT_ADMIN` address that it inherits is taken.
const PARENT: &str = "TARPIT_PARENT_ADMIN";
/// One worker passes some 50,000 requests a second, so more than a few are rarely of use.
const MAX_DEFAULT_THREADS: usize = 4;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Process")]
pub struct Args {
    /// Where to serve the control API, metrics and health; or `off` [default: 127.0.0.1:8474]
    #[arg(long, env = "TARPIT_ADMIN", value_name = "ADDR|off", value_parser = admin_address)]
    admin: Option<Switchable>,
    #[command(flatten)]
    pub token: steering::TokenArgs,
    /// Allow an admin address beyond loopback without a token
    #[arg(long, env = "TARPIT_ADMIN_INSECURE", value_parser = crate::units::boolean)]
    admin_insecure: bool,
    /// A second listener with only metrics and health, on any address
    #[arg(long, env = "TARPIT_METRICS", value_name = "ADDR", value_parser = net::listen_address)]
    metrics: Option<SocketAddr>,
    /// Worker threads [default: the container's CPU limit, else one for each CPU up to 4]
    #[arg(long, env = "TARPIT_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: Option<u16>,
    /// Makes random choices repeatable; wins over a file's `seed`
    #[arg(long, env = "TARPIT_SEED", value_name = "N")]
    seed: Option<u64>,
    /// Write the addresses as bound to this file, as JSON, once ready
    #[arg(long, env = "TARPIT_PORTS_FILE", value_name = "FILE")]
    ports_file: Option<PathBuf>,
    /// The most that delayed and held traffic may keep in memory; beyond it, senders wait
    #[arg(long, env = "TARPIT_MAX_BUFFER", value_name = "SIZE", default_value = "256MiB", value_parser = buffer_size)]
    max_buffer: usize,
    /// Where `tls: auto` keeps its CA [default: ~/.local/state/tarpit]
    #[arg(long, env = "TARPIT_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub logging: logging::Args,
}

#[derive(Clone)]
struct Switchable(Option<SocketAddr>);

/// What to do when the admin port was not chosen by the user, and is in use.
#[derive(PartialEq)]
pub enum TakenAdminPort {
    Fail,
    PickAnother,
}

/// A process with its admin listeners up, and no proxies yet.
pub struct Process {
    pub admin: Rc<Admin>,
    admin_address: Option<SocketAddr>,
    metrics_address: Option<SocketAddr>,
    pub gateway_address: Option<SocketAddr>,
    ports_file: Option<PathBuf>,
}

impl Args {
    /// `options` has what depends on the command.
    pub async fn start(&self, if_taken: TakenAdminPort, options: Options) -> Result<Process, Box<dyn Error>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Where a container or an affinity mask allows only some of the cores, someone has chosen that number.
        let usual = if cores < net::cores_online() { cores } else { cores.min(MAX_DEFAULT_THREADS) };
        let threads = self.threads.map_or(usual, usize::from);
        let limit = descriptors::raise_limit(threads);
        tracing::debug!(threads, descriptors = limit, "starting");
        // A write past `ulimit -f` then fails like one to a full disk, and does not end the process.
        let _ = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        buffer::set_limit(self.max_buffer);
        let state_home = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let state_folder = self.state_dir.clone().or(state_home.map(|home| home.join("tarpit")));
        let options = Options {
            threads,
            seed: self.seed,
            readers: Readers { log: self.logging.log_exchanges, ..options.readers },
            state_folder,
            ..options
        };
        let admin = Rc::new(Admin::new(Engine::start(options).map_err(|error| error.to_string())?));

        let admin_address = self.listen_for_admin(&admin, if_taken).await?;
        let metrics_address = listen(&admin, self.metrics, Access::MetricsOnly, "--metrics").await?;
        metrics_address.inspect(|bound| tracing::info!("metrics at http://{bound}/metrics"));
        Ok(Process {
            admin,
            admin_address,
            metrics_address,
            gateway_address: None,
            ports_file: self.ports_file.clone(),
        })
    }

    async fn listen_for_admin(
        &self,
        admin: &Rc<Admin>,
        if_taken: TakenAdminPort,
    ) -> Result<Option<SocketAddr>, String> {
        let Some(wanted) = self.admin.as_ref().map_or(Some(DEFAULT_ADMIN), |chosen| chosen.0) else { return Ok(None) };
        let listen_on = async |address| {
            let access = Access::for_admin(address, self.token.read()?, self.admin_insecure)?;
            if matches!(access, Access::Anyone) {
                tracing::warn!("there is no token, so whoever reaches {address} can break traffic and open listeners");
            }
            listen(admin, Some(address), access, "--admin").await
        };
        let is_inherited = std::env::var(PARENT).is_ok_and(|parent| parent == wanted.to_string());
        let bound = match listen_on(wanted).await {
            Err(_) if is_inherited || (self.admin.is_none() && if_taken == TakenAdminPort::PickAnother) => {
                listen_on(SocketAddr::new(DEFAULT_ADMIN.ip(), 0)).await?
            }
            bound => bound?,
        };
        Ok(bound.inspect(|bound| tracing::info!("live page at http://{bound}/, with the control API and /metrics")))
    }
}

async fn listen(
    admin: &Rc<Admin>,
    address: Option<SocketAddr>,
    access: Access,
    flag: &str,
) -> Result<Option<SocketAddr>, String> {
    let Some(address) = address else { return Ok(None) };
    admin.listen(address, access).await.map(Some).map_err(|error| format!("{error}; choose another with {flag}"))
}

impl Process {
    pub fn engine(&self) -> &Engine {
        &self.admin.engine
    }

    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.admin_address
    }

    /// Says that the proxies listen. Returns the variables for a program that tarpit starts.
    pub fn announce(&self) -> Result<Vec<(String, String)>, String> {
        self.admin.is_ready.set(true);
        self.write_ports_file()?;
        let admin = self
            .admin_address
            .into_iter()
            .flat_map(|address| ["TARPIT_ADMIN", PARENT].map(|name| (name.to_owned(), address.to_string())));
        let ca = self.engine().authority_file().map(|file| ("TARPIT_CA".to_owned(), file.display().to_string()));
        let gateway =
            self.gateway_address.map(|address| ("TARPIT_GATEWAY".to_owned(), net::from_here(address).to_string()));
        Ok(self.engine().variables().into_iter().chain(admin).chain(ca).chain(gateway).collect())
    }

    pub fn write_ports_file(&self) -> Result<(), String> {
        let Some(path) = &self.ports_file else { return Ok(()) };
        let proxies = self.engine().proxies();
        let proxies: serde_json::Map<_, _> = proxies
            .iter()
            .filter_map(|proxy| Some((proxy.name.clone(), json!(proxy.place.as_ref()?.to_string()))))
            .collect();
        let ca = self.engine().authority_file().map(|file| file.to_string_lossy());
        let mut ports =
            json!({ "admin": self.admin_address, "metrics": self.metrics_address, "proxies": proxies, "ca": ca });
        if let Some(gateway) = self.gateway_address {
            ports["gateway"] = json!(gateway);
        }
        write_whole(path, format!("{ports:#}\n").as_bytes())
    }
}

fn admin_address(text: &str) -> Result<Switchable, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(Switchable(None));
    }
    net::listen_address(text).map(Some).map(Switchable)
}

fn buffer_size(text: &str) -> Result<usize, String> {
    match units::size(text)? {
        size @ 65_536.. => Ok(usize::try_from(size).unwrap_or(usize::MAX)),
        _ => Err("the least is 64KiB".into()),
    }
}
