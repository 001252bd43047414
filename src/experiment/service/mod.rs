//! Stand-in services: real HTTP servers on loopback, with a bounded pool of workers and routes made of steps.

mod graph;
mod job;
mod server;
mod site;

use std::net::Ipv4Addr;
use std::time::Duration;

pub use graph::{callees, trace_calls};
use http::StatusCode;
pub use server::serve;
pub use site::Running;

use super::target::{Known, Place, Target, read_path};
use crate::net::Endpoint;
use crate::spec::yaml::{ConfigError, Node};
use crate::spec::{Files, Latency, Matcher, PoolSize, ProxyConfig, Scheme, UpstreamConfig, read_name, read_status};
use crate::{net, units};

const KEYS: [&str; 7] = ["workers", "queue", "routes", "listen", "rules", "guards", "envoy_headers"];
const STEPS: [&str; 7] = ["work", "call", "parallel", "async", "send", "local", "reply"];
const DEFAULT_WORKERS: u64 = 1_000;
const MAX_CHUNKS: u64 = 100_000;
/// How deep `local` steps may nest.
const MAX_NESTING: usize = 32;

pub struct Service {
    pub name: String,
    pub workers: u64,
    queue: u64,
    routes: Vec<Route>,
    /// Every target that the service's steps call.
    targets: Vec<Target>,
}

struct Route {
    path: String,
    steps: Vec<Step>,
}

enum Step {
    Work(Latency),
    /// Calls all targets at once, while the worker waits.
    Call(Calls),
    /// Calls all targets at once, and frees the worker. Each reply queues for a worker again.
    Async(Calls),
    /// Nobody waits for the answer.
    Send(Calls),
    /// The steps of a service's route, on this worker.
    Local(usize, usize),
    Reply {
        status: StatusCode,
        size: u64,
        chunks: u64,
        gap: Duration,
    },
}

struct Calls {
    /// Indices into the service's targets.
    to: Vec<usize>,
    timeout: Option<Duration>,
    handling: Option<Handling>,
}

/// The work that a reply causes.
enum Handling {
    Each(Duration),
    BytesPerSecond(u64),
}

impl Service {
    pub fn read_all(nodes: &[(Node, Node)], known: &Known, files: &mut Files) -> Result<Vec<Service>, ConfigError> {
        let services: Vec<_> =
            nodes.iter().map(|(name, node)| Service::read(name, node, known, files)).collect::<Result<_, _>>()?;
        let mut depths = std::collections::HashMap::new();
        for (index, (name, _)) in nodes.iter().enumerate() {
            let endless = (0..services[index].routes.len())
                .find(|&route| nesting(&services, (index, route), 0, &mut depths).is_none());
            if let Some(route) = endless {
                let path = &services[index].routes[route].path;
                return Err(name.error(format!(
                    "the `local` steps of {path} run in a circle, or over {MAX_NESTING} deep: use `call`"
                )));
            }
        }
        Ok(services)
    }

    fn read(name: &Node, node: &Node, known: &Known, files: &mut Files) -> Result<Service, ConfigError> {
        let fields = node.fields(&KEYS)?;
        let mut service = Service {
            name: name.read(read_name)?,
            workers: fields.read("workers", PoolSize::read_size)?.unwrap_or(DEFAULT_WORKERS),
            queue: fields.read("queue", units::whole)?.unwrap_or(PoolSize::DEFAULT_QUEUE),
            routes: Vec::new(),
            targets: Vec::new(),
        };
        for (path, steps) in fields.require("routes", "{ /stock: [{ work: 20ms }] }")?.entries()? {
            let steps =
                steps.list()?.iter().map(|step| service.read_step(step, known, files)).collect::<Result<_, _>>()?;
            service.routes.push(Route { path: path.read(read_path)?, steps });
        }
        Ok(service)
    }

    fn read_step(&mut self, node: &Node, known: &Known, files: &mut Files) -> Result<Step, ConfigError> {
        let fields = node.fields(&STEPS)?;
        let mut given = STEPS.iter().filter_map(|kind| Some((*kind, fields.get(kind)?)));
        let (Some((kind, node)), None) = (given.next(), given.next()) else {
            return Err(node.error(format!("a step is exactly one of {}: put a `- ` before each", STEPS.join(", "))));
        };
        Ok(match kind {
            "work" => Step::Work(Latency::read(node)?),
            "call" => match self.read_calls(node, known, files)? {
                calls if calls.to.len() > 1 => {
                    return Err(node.error("`call` takes one target: use several steps, or `parallel`"));
                }
                calls => Step::Call(calls),
            },
            "parallel" => Step::Call(self.read_calls(node, known, files)?),
            "async" => Step::Async(self.read_calls(node, known, files)?),
            "send" => Step::Send(self.read_calls(node, known, files)?),
            "local" => {
                let target = Target::read(node, None, known, files)?;
                let route = if let Place::Proxy(name) = &target.place {
                    known.route(name, &target.path).ok().flatten()
                } else {
                    None
                };
                let (service, route) =
                    route.ok_or_else(|| node.error("`local` takes a route of a stand-in, as in `inventory/stock`"))?;
                Step::Local(service, route)
            }
            _ => read_reply(node)?,
        })
    }

    fn read_calls(&mut self, node: &Node, known: &Known, files: &mut Files) -> Result<Calls, ConfigError> {
        let fields = node.fields_or_short("to", &["to", "timeout", "handling"])?;
        let targets =
            fields.require("to", "inventory/stock")?.one_or_more(|target| Target::read(target, None, known, files))?;
        let first = self.targets.len();
        self.targets.extend(targets);
        let handling = |text: &str| match text.contains('/') {
            true => units::byte_rate(text).map(Handling::BytesPerSecond),
            false => units::duration(text).map(Handling::Each),
        };
        Ok(Calls {
            to: (first..self.targets.len()).collect(),
            timeout: fields.read("timeout", units::period)?,
            handling: fields.read("handling", handling)?,
        })
    }
}

fn read_reply(node: &Node) -> Result<Step, ConfigError> {
    if node.text().is_ok_and(|text| text.trim().parse::<u64>().is_ok()) {
        return Err(
            node.error("a bare number is ambiguous here: write `reply: { status: 503 }` or `reply: { size: 4KiB }`")
        );
    }
    let fields = node.fields_or_short("size", &["size", "chunks", "gap", "status"])?;
    let chunks = fields.read("chunks", units::count)?.unwrap_or(1);
    let size = fields.read("size", units::size)?.unwrap_or(chunks);
    if chunks > MAX_CHUNKS || chunks > size.max(1) {
        return Err(
            fields.error("chunks", format!("a reply has at most {MAX_CHUNKS} chunks, each of at least one byte"))
        );
    }
    let status = fields.read("status", read_status)?.unwrap_or(StatusCode::OK);
    Ok(Step::Reply { status, size, chunks, gap: fields.read("gap", units::duration)?.unwrap_or_default() })
}

/// How deep the `local` steps of a route go. `None` if that is too deep, as it is in a circle.
fn nesting(
    services: &[Service],
    at: (usize, usize),
    above: usize,
    known: &mut std::collections::HashMap<(usize, usize), usize>,
) -> Option<usize> {
    if !known.contains_key(&at) && above <= MAX_NESTING {
        let mut deepest = 0;
        for step in &services[at.0].routes[at.1].steps {
            if let Step::Local(service, route) = step {
                deepest = deepest.max(1 + nesting(services, (*service, *route), above + 1, known)?);
            }
        }
        known.insert(at, deepest);
    }
    known.get(&at).copied().filter(|depth| above + depth <= MAX_NESTING)
}

/// The proxy that stands before a service. Its upstream is filled in once the service listens.
pub fn proxy_for(name: &Node, service: &Node, files: &Files) -> Result<ProxyConfig, ConfigError> {
    let (name, fields) = (name.read(read_name)?, service.fields(&KEYS)?);
    let listen = fields.read("listen", net::listen_address)?.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let upstream = UpstreamConfig::plain(Scheme::Http, Endpoint { host: Ipv4Addr::LOCALHOST.to_string(), port: 0 }, "");
    let mut proxy = ProxyConfig::new(&name, listen, upstream);
    for (path, _) in fields.with("routes", Node::entries)?.unwrap_or_default() {
        proxy.routes.push(path.read(route_for)?);
    }
    proxy.read_rules_and_guards(&fields, files)?;
    // Every call to a stand-in is a GET, whatever work it stands for.
    proxy.guards.iter_mut().for_each(|guard| guard.spools_reads = true);
    Ok(proxy)
}

fn route_for(path: &str) -> Result<crate::spec::Route, String> {
    let path = read_path(path)?;
    if path.contains(['*', '?']) {
        return Err("a stand-in's route is one exact path, without `*` or `?`".into());
    }
    let label: String = path[1..].chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(100).collect();
    let name = if label.is_empty() { "root".into() } else { label };
    Ok(crate::spec::Route { name, matcher: Matcher::for_path(&path)?, streaming: false })
}
