//! One variant of an experiment: what runs, and what each phase does to it.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::load::Load;
use super::process::Process;
use super::remote::{Orders, Remote};
use super::service;
use super::service::Service;
use super::target::Known;
use super::watch::Watch;
use crate::analysis::Subject;
use crate::spec::yaml::{ConfigError, Node, unknown};
use crate::spec::{Config, Files, Guard, ProxyConfig, Rule, Step, check_conflicts, read_name};
use crate::units;

const MAX_PHASES: usize = 100;

pub struct Scenario {
    pub services: Arc<[Service]>,
    pub remotes: Vec<Arc<Remote>>,
    pub processes: Vec<Process>,
    pub loads: Vec<Arc<Load>>,
    pub watches: Vec<Watch>,
    /// The proxies without rules or guards, used while everything else starts.
    pub at_rest: Vec<ProxyConfig>,
    /// The ports that the proxies are configured to listen on.
    pub ports: Vec<u16>,
    pub phases: Vec<Phase>,
    /// Everything that can be measured, in the order of the file.
    pub subjects: Vec<(Subject, String)>,
    pub armings: Vec<Arming>,
}

/// A rule that stays armed and unchanged through some phases, and ought to fire during them.
pub struct Arming {
    pub proxy: String,
    pub rule: String,
    pub phases: Range<usize>,
}

pub struct Phase {
    pub name: String,
    pub length: Duration,
    pub proxies: Vec<ProxyConfig>,
    /// One for each remote.
    pub orders: Vec<Orders>,
    /// Descriptions of the phase's rules and guards.
    pub faults: Vec<String>,
    pub guards: Vec<String>,
    /// The proxies that have an outage, and so do not see all their calls.
    pub outages: Vec<String>,
}

impl Scenario {
    /// `variant` may add rules and guards.
    pub fn read(document: &Node, variant: Option<&Node>, files: &mut Files) -> Result<Scenario, ConfigError> {
        let section = |key| document.entries_at(key);
        let mut proxies = [section("proxies")?, section("services")?].concat();
        let remotes = section("remote")?.iter().map(|(name, remote)| Remote::read(name, remote, files).map(Arc::new));
        let remotes: Vec<_> = remotes.collect::<Result<_, _>>()?;
        if proxies.is_empty() && remotes.is_empty() && section("load")?.is_empty() {
            return Err(document.error("there is nothing to experiment on: add `services`, `proxies` or `remote`"));
        }
        let mut at_rest = read_proxies(document, &proxies, files)?;
        at_rest.iter_mut().for_each(|proxy| (proxy.rules, proxy.guards) = Default::default());
        let known = Known::new(&at_rest, section("services")?)?;

        let services = Service::read_all(section("services")?, &known, files)?;
        let loads = section("load")?.iter().map(|(name, load)| Load::read(name, load, &known, files).map(Arc::new));
        let loads: Vec<_> = loads.collect::<Result<_, _>>()?;
        let processes = section("processes")?.iter().map(|(name, process)| Process::read(name, process, files));
        let processes = processes.collect::<Result<_, _>>()?;
        if let Some(patterns) = proxies
            .iter()
            .find_map(|(_, proxy)| proxy.get("intercept"))
            .filter(|_| section("processes").is_ok_and(<[_]>::is_empty))
        {
            return Err(patterns.error(
                "in an experiment, only the connections of `processes` are intercepted: start the program there",
            ));
        }
        let watches = section("watch")?.iter().map(|(name, watch)| Watch::read(name, watch, files));
        let watches: Vec<_> = watches.collect::<Result<_, _>>()?;

        // The remotes come last, as proxies that have nothing but what is added to them.
        for ((name, _), remote) in section("remote")?.iter().zip(&remotes) {
            if at_rest.iter().any(|proxy| proxy.name == remote.name) {
                return Err(name.error(format!("a service or proxy is named `{}` too: rename one", remote.name)));
            }
            proxies.push((name.clone(), Node::map_of(name.origin(), [])));
        }
        for additions in std::iter::once(document).chain(variant) {
            proxies = with_additions(proxies, additions)?;
        }
        let phases = read_phases(document, &proxies, &remotes, files)?;

        let in_phases = || phases.iter().flat_map(|phase| hops(&phase.proxies, &remotes, &phase.orders));
        let rules = || in_phases().flat_map(|(_, rules, _)| rules);
        let named = (loads.iter().map(|load| (Subject::Load, load.name.clone())))
            .chain(services.iter().map(|service| (Subject::Service, service.name.clone())))
            .chain(at_rest.iter().map(|proxy| (Subject::Proxy, proxy.name.clone())))
            .chain(remotes.iter().map(|remote| (Subject::Proxy, remote.name.clone())))
            .chain(rules().map(|rule| (Subject::Rule, rule.name.to_string())))
            .chain(in_phases().flat_map(|(.., guards)| guards).map(|guard| (Subject::Guard, guard.name.to_string())))
            .chain(watches.iter().map(|watch| (Subject::Watch, watch.name.clone())));
        let mut seen = BTreeSet::new();
        let subjects = named.filter(|subject| seen.insert(subject.clone())).collect();
        let armings = armings(&phases, &remotes);
        let ports = at_rest.iter().map(|proxy| proxy.listen.port()).collect();
        Ok(Scenario {
            services: services.into(),
            remotes,
            processes,
            loads,
            watches,
            at_rest,
            ports,
            phases,
            subjects,
            armings,
        })
    }

    pub fn duration(&self) -> Duration {
        self.phases.iter().map(|phase| phase.length).sum()
    }

    pub fn names(&self, subject: Subject) -> impl Iterator<Item = &str> + Clone {
        self.subjects.iter().filter(move |(of, _)| *of == subject).map(|(_, name)| name.as_str())
    }
}

/// `nodes` has the document's proxies, and then its stand-ins.
fn read_proxies(document: &Node, nodes: &[(Node, Node)], files: &mut Files) -> Result<Vec<ProxyConfig>, ConfigError> {
    let (own, stand_ins) = nodes.split_at(document.entries_at("proxies")?.len());
    let mut proxies = Config::read_each(own, files)?;
    for (name, service) in stand_ins {
        proxies.push(service::proxy_for(name, service, files)?);
    }
    check_conflicts(&proxies, nodes).map(|()| proxies)
}

fn read_phases(
    document: &Node,
    proxies: &[(Node, Node)],
    remotes: &[Arc<Remote>],
    files: &mut Files,
) -> Result<Vec<Phase>, ConfigError> {
    let nodes = document.list_at("phases")?;
    if let Some(extra) = nodes.get(MAX_PHASES) {
        return Err(extra.error(format!("an experiment takes at most {MAX_PHASES} phases")));
    }
    let mut phases = Vec::<Phase>::new();
    for node in nodes {
        let fields = node.fields(&["name", "for", "rules", "guards"])?;
        let name = fields.require("name", "outage")?.read(read_name)?;
        if phases.iter().any(|phase| phase.name == name) {
            return Err(fields.error("name", format!("two phases are named `{name}`: rename one")));
        }
        let length = fields.require("for", "10s")?.read(units::period)?;
        let all = with_additions(proxies.to_vec(), node)?;
        let (local, remote) = all.split_at(all.len() - remotes.len());
        let proxies = read_proxies(document, local, files)?;
        let orders: Vec<_> = remote.iter().map(|(_, node)| Orders::read(node)).collect::<Result<_, _>>()?;
        let (mut faults, mut guards, mut outages) = (Vec::new(), Vec::new(), Vec::new());
        for (hop, own_rules, own_guards) in hops(&proxies, remotes, &orders) {
            outages
                .extend(own_rules.iter().any(|rule| matches!(rule.fault.step, Step::Outage(_))).then(|| hop.clone()));
            faults.extend(own_rules.iter().map(|rule| format!("{rule}, on {hop}")));
            guards.extend(own_guards.iter().map(|guard| format!("{guard}, on {hop}")));
        }
        phases.push(Phase { name, length, proxies, orders, faults, guards, outages });
    }
    if phases.is_empty() {
        return Err(document
            .get("phases")
            .unwrap_or(document)
            .error("there is no phase: add `phases: [{ name: steady, for: 10s }]`"));
    }
    Ok(phases)
}

fn armings(phases: &[Phase], remotes: &[Arc<Remote>]) -> Vec<Arming> {
    let (mut armings, mut latest) = (Vec::<Arming>::new(), HashMap::<_, (usize, &Rule)>::new());
    for (index, phase) in phases.iter().enumerate() {
        for (proxy, rules, _) in hops(&phase.proxies, remotes, &phase.orders) {
            for rule in rules.iter().filter(|rule| !rule.is_on_request()) {
                match latest.get(&(proxy, &rule.name)) {
                    Some((at, known)) if *known == rule && armings[*at].phases.end == index => {
                        armings[*at].phases.end += 1
                    }
                    _ => {
                        latest.insert((proxy, &rule.name), (armings.len(), rule));
                        armings.push(Arming {
                            proxy: proxy.clone(),
                            rule: rule.name.to_string(),
                            phases: index..index + 1,
                        });
                    }
                }
            }
        }
    }
    armings
}

/// The name, rules and guards of each proxy, local or remote.
fn hops<'a>(
    proxies: &'a [ProxyConfig],
    remotes: &'a [Arc<Remote>],
    orders: &'a [Orders],
) -> impl Iterator<Item = (&'a String, &'a Vec<Rule>, &'a Vec<Guard>)> {
    let remote = remotes.iter().zip(orders).map(|(remote, orders)| (&remote.name, &orders.rules, &orders.guards));
    proxies.iter().map(|proxy| (&proxy.name, &proxy.rules, &proxy.guards)).chain(remote)
}

/// Appends the `rules` and `guards` that `additions` lists under the names of proxies.
fn with_additions(mut proxies: Vec<(Node, Node)>, additions: &Node) -> Result<Vec<(Node, Node)>, ConfigError> {
    for key in ["rules", "guards"] {
        for (name, more) in additions.entries_at(key)? {
            let names = proxies.iter().map(|(name, _)| name.text().unwrap_or_default().trim());
            let wanted = name.text()?.trim();
            let at = names
                .clone()
                .position(|known| known == wanted)
                .ok_or_else(|| name.error(unknown("service or proxy", wanted, names)))?;
            let proxy = &mut proxies[at].1;
            let items = [proxy.list_at(key)?, more.list()?].concat();
            *proxy = proxy.with(key, Node::list_of(more.origin(), items));
        }
    }
    Ok(proxies)
}
