//! The proxies that intercept: those that files name, and those that `--intercept` makes as destinations appear.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ipnet::IpNet;
use tokio::process::Command;
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::ControlError;
use super::running::Running;
use super::{CONFIGURATION, Engine, State};
use crate::intercept::{Claim, MAX_DESTINATIONS, Request, SHARED_PROXY, Selection, Table, open_gateway};
use crate::net::{Child, Endpoint, Instant};
use crate::spec::Protocol;
use crate::spec::ProxyConfig;

const LOOK_UP_INTERVAL: Duration = Duration::from_secs(30);

/// What may be intercepted from now on.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Interception {
    /// There is no way in.
    #[default]
    Impossible,
    /// The command has been started without a CA to trust.
    WithoutTls,
    Possible,
}

/// What `--intercept` gives to each destination.
pub struct Template {
    pub config: ProxyConfig,
    selection: Arc<Selection>,
    /// The rules' time keys count from here, whenever a destination first appears.
    since: Instant,
    /// The names of its rules, even after they have been cleared.
    pub rules: Vec<[String; 2]>,
    pub made: BTreeSet<String>,
}

impl Template {
    pub fn new(config: ProxyConfig) -> Option<Template> {
        let selection = Selection::new(config.intercept.clone()?, None);
        let rules = config.rules.iter().map(|rule| [rule.name.to_string(), rule.to_string()]).collect();
        Some(Template { config, selection, since: Instant::now(), rules, made: BTreeSet::new() })
    }
}

impl Engine {
    /// Starts a program from [`Child::command`]. It is intercepted if any proxy asks for that.
    pub async fn start_program(&self, command: &mut Command) -> Result<Child, String> {
        match self.intercepts() {
            true => self.commands.start(command).await,
            false => Child::start(command).await,
        }
    }

    pub fn intercepts(&self) -> bool {
        self.interceptor.table.load().selections().next().is_some()
    }

    /// Refuses from now on what a program that is running already could not follow.
    pub fn limit_interception(&self, limit: Interception) {
        *self.interception.lock() = limit;
    }

    pub fn open_gateway(&self, address: SocketAddr, callers: &[IpNet]) -> Result<SocketAddr, String> {
        open_gateway(address, callers, &self.interceptor)
    }

    /// Sentences about what has not been intercepted, although it was asked for.
    pub fn misses(&self) -> Vec<String> {
        self.interceptor.misses.describe(&self.interceptor.table.load())
    }

    /// The ports at which a proxy's callers arrive.
    pub fn listeners_of(&self, proxy: &super::Proxy) -> Vec<SocketAddr> {
        proxy.address().map_or_else(|| self.commands.listeners(), |address| vec![address])
    }

    /// Makes the proxy of a destination that has not been called yet, if `name` is what `--intercept` would call it.
    pub async fn expect_destination(&self, name: &str) -> Result<(), ControlError> {
        let endpoint = Endpoint::parse(name, None).ok().filter(|_| self.proxy(name).is_err());
        match endpoint.and_then(|endpoint| self.interceptor.proxy_for(&endpoint)) {
            Some((own, true)) if own == name => self.make_proxy(&mut *self.lock_for_change().await?, own).await,
            Some((other, _)) => {
                Err(ControlError::NotFound(format!("the proxy for {name} is named `{other}`: use that name")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn prepare_interception(&self, proxy: &ProxyConfig) -> Result<(), ControlError> {
        let Some(intercept) = &proxy.intercept else { return Ok(()) };
        let needs_authority = intercept.tls.is_some() && self.trust.get().is_none();
        let why = match *self.interception.lock() {
            Interception::Impossible => {
                "tarpit was started with nothing to intercept: that needs a command after `--`, or a `--gateway`"
            }
            Interception::WithoutTls if needs_authority => {
                "the command has not been told to trust a CA: to open TLS, start tarpit again"
            }
            _ if !needs_authority => return Ok(()),
            _ => {
                let made = self.interceptor.make_authority().map(|files| drop(self.trust.set(files)));
                return made.map_err(|error| ControlError::Invalid(format!("cannot make a CA: {error}")));
            }
        };
        Err(ControlError::Invalid(why.into()))
    }

    /// A pattern that stands for one destination gets its proxy at once, so that it shows in `status`.
    pub(super) async fn make_named_destinations(&self, state: &mut State) -> Result<(), ControlError> {
        let patterns = state.template.iter().flat_map(|template| &template.selection.settings.patterns.included);
        let endpoints = patterns.filter_map(|pattern| pattern.endpoint()).filter(|endpoint| {
            // An address may turn out to have a name.
            endpoint.host.parse::<std::net::IpAddr>().is_err()
        });
        let proxies: Vec<_> = endpoints.filter_map(|endpoint| self.interceptor.proxy_for(&endpoint)).collect();
        for (name, _) in proxies.into_iter().filter(|(_, is_own)| *is_own) {
            self.make_proxy(state, name).await?;
        }
        Ok(())
    }

    async fn make_proxy(&self, state: &mut State, name: String) -> Result<(), ControlError> {
        let seed = self.seed(state.seed);
        let Some(template) = &mut state.template else { return Ok(()) };
        let has_room = template.made.len() < MAX_DESTINATIONS || template.made.contains(&name);
        let name = if has_room { name } else { SHARED_PROXY.to_owned() };
        template.made.insert(name.clone());
        if state.by_name.contains_key(&name) {
            self.publish(state);
            return Ok(());
        }
        let config = ProxyConfig { name: name.clone(), ..template.config.clone() };
        state.by_name.insert(name, Running::from_template(&config, template.since, seed, self));
        self.replace(state, Default::default(), vec![config], seed, CONFIGURATION).await
    }
}

impl State {
    pub(super) fn table(&self) -> Table {
        let claim = |running: &Running, selection: &Arc<Selection>| {
            let (destination, selection) = (running.destination.clone(), selection.clone());
            Arc::new(Claim { destination, selection, is_enabled: running.is_enabled })
        };
        let mut named: Vec<_> = self.by_name.values().filter(|running| !running.is_from_template).collect();
        named.retain(|running| running.selection.is_some());
        named.sort_by_key(|running| running.order);
        let leads_to_dns = |running: &&Running| {
            running.selection.is_none() && running.destination.snapshot.load().protocol() == Protocol::Dns
        };
        let made = self.template.iter().flat_map(|template| {
            template
                .made
                .iter()
                .filter_map(|name| Some((name.clone(), claim(self.by_name.get(name)?, &template.selection))))
        });
        Table {
            named: named.iter().filter_map(|running| Some(claim(running, running.selection.as_ref()?))).collect(),
            template: self.template.as_ref().map(|template| template.selection.clone()),
            made: made.collect(),
            name_servers: self
                .by_name
                .values()
                .filter(leads_to_dns)
                .map(|running| running.destination.clone())
                .collect(),
        }
    }
}

/// Makes the proxies that connections are waiting for.
pub(super) async fn make_proxies(engine: Weak<Engine>, mut requests: UnboundedReceiver<Request>) -> Option<()> {
    loop {
        let ((name, _done), engine) = (requests.recv().await?, engine.upgrade()?);
        let made = async { engine.make_proxy(&mut *engine.lock_for_change().await?, name).await };
        match made.await {
            Ok(()) | Err(ControlError::Stopping) => {}
            Err(error) => tracing::error!("a destination gets no proxy, so it is relayed without faults: {error}"),
        }
    }
}

/// A name's addresses can change, and a program behind the gateway shows tarpit none of its own look-ups.
pub(super) async fn refresh_names(engine: Weak<Engine>) -> Option<()> {
    loop {
        tokio::time::sleep(LOOK_UP_INTERVAL).await;
        let interceptor = engine.upgrade()?.interceptor.clone();
        interceptor.look_up_patterns(true).await;
    }
}
