//! The library's whole public surface: a proxy inside a test.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, mpsc};

use crate::control::{Engine, OpenConnections, Options, Terms};
use crate::metrics::Outcome;
use crate::relay::Workers;
use crate::spec::yaml::{Node, parse_inline};
use crate::spec::{Config, ProxyConfig, Rule, UpstreamConfig};

const NAME: &str = "default";
const SOURCE: &str = "the library";

/// A proxy on a free loopback port, which stops when it is dropped.
///
/// It runs on threads of its own, so it works the same in plain and in async tests. A method returns once its change
/// is in force.
pub struct Proxy {
    engine: Arc<Engine>,
    control: Workers,
    address: SocketAddr,
}

/// A proxy's exchanges: those in flight, and those that have ended, by outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Begun and not ended.
    pub in_flight: u64,
    /// The caller got the upstream's whole answer.
    pub forwarded: u64,
    /// A fault ended, answered or corrupted it.
    pub injected: u64,
    /// The upstream could not be reached, or broke off.
    pub upstream_error: u64,
    /// The caller left first.
    pub abandoned: u64,
}

/// An error in an upstream or a rule, with its mend, or a failure to start.
pub struct Error(String);

impl Proxy {
    /// Starts a proxy before `upstream`: `HOST:PORT` for HTTP, or a URL such as `tcp://localhost:5432`.
    pub fn start(upstream: &str) -> Result<Proxy, Error> {
        Proxy::launch(upstream, None)
    }

    /// Like [`Proxy::start`], with random choices that are the same in every run.
    pub fn start_with_seed(upstream: &str, seed: u64) -> Result<Proxy, Error> {
        Proxy::launch(upstream, Some(seed))
    }

    /// Where the code under test has to connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Arms `rule`, written as in a rule file (`"delay: 200ms, chance: 10%"`), in place of any rule called `name`.
    pub fn set_rule(&self, name: &str, rule: &str) -> Result<(), Error> {
        let node = parse_inline("the rule", rule).map_err(error)?.with("name", Node::literal("the name", name));
        let (rule, _) = self
            .engine
            .proxy(NAME)
            .map_err(error)?
            .snapshot()
            .with_context(|context| Rule::read(&node, context))
            .map_err(error)?;
        self.change(async |engine| {
            engine.put_lease(NAME, Terms::for_rule(rule, None), SOURCE).await.map(drop).map_err(error)
        })
    }

    /// Lifts a rule. What it was holding goes on unharmed.
    pub fn remove_rule(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.change(async move |engine| engine.clear(Some(NAME), Some(&name), SOURCE).await.map(drop).map_err(error))
    }

    /// How often the rule has taken effect since it was set. `None` if there is no such rule.
    pub fn fired(&self, name: &str) -> Option<u64> {
        let snapshot = self.engine.proxy(NAME).ok()?.snapshot();
        snapshot.rules.all().iter().find(|armed| &*armed.rule.name == name).map(|armed| armed.state.fired())
    }

    /// The counters as they are now.
    pub fn counters(&self) -> Counters {
        let totals = self.engine.metrics.totals(NAME);
        let ended = |outcome| totals.by_outcome.get(&outcome).copied().unwrap_or(0);
        Counters {
            in_flight: totals.in_flight,
            forwarded: ended(Outcome::Forwarded),
            injected: ended(Outcome::Injected),
            upstream_error: ended(Outcome::UpstreamError),
            abandoned: ended(Outcome::Abandoned),
        }
    }

    fn launch(upstream: &str, seed: Option<u64>) -> Result<Proxy, Error> {
        let proxy =
            ProxyConfig::new(NAME, (Ipv4Addr::LOCALHOST, 0).into(), UpstreamConfig::from_url(upstream).map_err(Error)?);
        let config = Config { proxies: vec![proxy], ..Config::default() };
        let control = Workers::start("tarpit", 1, None).map_err(error)?;
        let engine = wait(&control, async move || {
            let engine = Engine::start(Options { threads: 1, seed, ..Options::default() }).map_err(error)?;
            engine.apply(config).await.map(|()| engine).map_err(error)
        })?;
        Ok(Proxy {
            address: engine.proxy(NAME).map_err(error)?.address().ok_or_else(|| error("the proxy does not listen"))?,
            engine,
            control,
        })
    }

    fn change(&self, make: impl AsyncFnOnce(Arc<Engine>) -> Result<(), Error> + Send + 'static) -> Result<(), Error> {
        let engine = self.engine.clone();
        wait(&self.control, async move || make(engine).await)
    }
}

/// Closes the port and every connection.
impl Drop for Proxy {
    fn drop(&mut self) {
        let _ =
            self.change(async |engine| engine.remove_proxy(NAME, OpenConnections::Cut, SOURCE).await.map_err(error));
    }
}

/// Runs `work` on the control thread, and blocks until it is done.
fn wait<T: Send + 'static>(
    control: &Workers,
    work: impl AsyncFnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (done, result) = mpsc::channel();
    control.on_next(move || drop(tokio::task::spawn_local(async move { drop(done.send(work().await)) })));
    result.recv().map_err(error)?
}

fn error(cause: impl fmt::Display) -> Error {
    Error(cause.to_string())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The message itself, since `unwrap` and `?` in a test show this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
