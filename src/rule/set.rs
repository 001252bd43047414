//! A proxy's rules, and which of them draw for some traffic.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use http::Method;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, UPGRADE};
use http::request::Parts;

use super::armed::{Armed, key};
use super::index::Index;
use super::plan::Plan;
use super::timetable::Window;
use crate::fault::{FaultChain, Firing, RuleState};
use crate::grpc::is_grpc;
use crate::metrics::Metrics;
use crate::net::Instant;
use crate::pool::Pool;
use crate::spec::yaml::unknown;
use crate::spec::{Ending, Framing, Outage, Protocol, Rule, Stage, Statuses, Step, Traffic, Verdict};

/// The rules already drawn for a TCP connection, each with the number of the window in which it was drawn.
pub type Drawn = Vec<(Arc<RuleState>, u64)>;

/// A proxy's rules, in order.
#[derive(Default)]
pub struct RuleSet {
    all: Vec<Arc<Armed>>,
    /// Indices into `all`, by when they draw.
    at_accept: Vec<usize>,
    per_connection: Vec<usize>,
    per_turn: Vec<usize>,
    outages: Vec<usize>,
    on_open_connections: Vec<usize>,
    /// The rules that match on a body.
    on_bodies: Vec<usize>,
    /// Covers the rules that draw for each exchange of a protocol that tarpit reads.
    index: Index,
    envoy_limit: Option<Arc<Pool>>,
}

impl RuleSet {
    pub fn new(all: Vec<Arc<Armed>>) -> RuleSet {
        let (mut set, mut per_request) = (RuleSet::default(), Vec::new());
        for (index, Armed { rule, .. }) in all.iter().map(|armed| &**armed).enumerate() {
            match (&rule.fault.step, rule.fault.point.stage) {
                (Step::Outage(_), _) => set.outages.push(index),
                (_, Stage::Accept) => set.at_accept.push(index),
                (step, _) => {
                    set.on_open_connections.extend(rule.acts_on_open_connections().then_some(index));
                    set.on_bodies.extend(rule.matcher.reads_body().then_some(index));
                    // Such a rule ends a connection as soon as it can, so it has drawn before any exchange could.
                    if rule.acts_on_open_connections()
                        && rule.matcher.is_about_connection()
                        && !matches!(step, Step::Hang(_))
                    {
                        continue;
                    }
                    let is_per_turn = rule.per_turn || rule.matcher.reads_body() || matches!(step, Step::Starve { .. });
                    let on_tcp = if is_per_turn { &mut set.per_turn } else { &mut set.per_connection };
                    on_tcp.extend(rule.protocols.contains(Protocol::Tcp).then_some(index));
                    per_request.push((index, &rule.matcher));
                }
            }
        }
        set.index = Index::new(per_request.into_iter());
        set.envoy_limit = all.iter().find_map(|armed| armed.shared_limit.clone());
        RuleSet { all, ..set }
    }

    /// Arms `rules`. A rule that is unchanged from `previous` keeps its counters and its clock.
    pub fn arm(
        rules: Vec<Rule>,
        previous: &[Arc<Armed>],
        proxy: &str,
        seed: u64,
        metrics: &Metrics,
    ) -> Vec<Arc<Armed>> {
        let previous: HashMap<_, _> = previous.iter().map(|armed| (armed.key, armed)).collect();
        let arm = |rule: Rule| match previous.get(&key(&rule, proxy, seed)) {
            Some(&armed) if armed.rule == rule => armed.clone(),
            _ => Arc::new(Armed::new(rule, proxy, seed, metrics)),
        };
        rules.into_iter().map(arm).collect()
    }

    pub fn all(&self) -> &[Arc<Armed>] {
        &self.all
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Armed>, String> {
        let names = self.all.iter().map(|armed| &*armed.rule.name);
        self.all.iter().find(|armed| &*armed.rule.name == name).ok_or_else(|| unknown("rule", name, names))
    }

    pub fn acts_at_accept(&self, traffic: &Traffic, now: Instant) -> bool {
        self.at_accept
            .iter()
            .map(|&at| &self.all[at])
            .any(|armed| armed.is_open(now) && armed.rule.matcher.matches(traffic))
    }

    pub fn for_accept(&self, traffic: &Traffic, now: Instant) -> FaultChain {
        let mut chain = FaultChain::default();
        self.draw_each(&self.at_accept, traffic, now, |_, _| true).for_each(|firing| chain.add(firing, false));
        chain
    }

    /// Response faults draw here too, so that a rule's nth match does not depend on what other rules do.
    pub fn for_exchange(&self, traffic: &Traffic, now: Instant) -> Plan {
        self.plan(traffic, now, None)
    }

    /// A datagram travels in one direction, and meets only the rules of that one.
    pub fn for_datagram(&self, traffic: &Traffic, stage: Stage, now: Instant) -> FaultChain {
        let plan = self.plan(traffic, now, Some(stage));
        if stage == Stage::Request { plan.request } else { plan.response }
    }

    fn plan(&self, traffic: &Traffic, now: Instant, only: Option<Stage>) -> Plan {
        let mut plan = Plan::default();
        // As in Envoy, a request takes one place however many of the three faults it asks for.
        let envoy_place = LazyCell::new(|| self.envoy_limit.as_ref().map(|limit| limit.admit().map(Rc::new)));
        for &order in &*self.index.candidates(traffic) {
            let (armed, rule) = (&self.all[order], &self.all[order].rule);
            if !rule.protocols.contains(traffic.protocol) || only.is_some_and(|stage| stage != rule.fault.point.stage) {
                continue;
            }
            let verdict = match (rule.matcher.judge(traffic), traffic.request) {
                (Verdict::No, _) => continue,
                (verdict, Some(request)) => for_request(rule, request, verdict),
                (verdict, None) => verdict,
            };
            let Some(window) = armed.window_for(traffic, now) else { continue };
            let firing = match (verdict, rule.from_headers.zip(traffic.request)) {
                (Verdict::No, _) => continue,
                (Verdict::IfStatus(statuses), _) => {
                    plan.undecided.push((armed.clone(), order, statuses));
                    continue;
                }
                (_, Some((fault, request))) => {
                    let asked = fault.requested(&request.headers);
                    let mut firing = asked.and_then(|asked| armed.draw(order, window, now, Some(asked)));
                    if let Some((drawn, place)) = firing.as_mut().and_then(|drawn| Some((drawn, envoy_place.clone()?)))
                    {
                        drawn.place = place;
                        firing.take_if(|drawn| drawn.place.is_none());
                    }
                    firing
                }
                (_, None) => armed.draw(order, window, now, None),
            };
            firing.into_iter().for_each(|firing| plan.add(firing));
        }
        plan
    }

    /// Whether any rule needs the start of this request's body to decide.
    pub fn needs_body(&self, traffic: &Traffic, now: Instant) -> bool {
        let mut rules = self.on_bodies.iter().map(|&at| &self.all[at]);
        rules.any(|armed| armed.is_open(now) && armed.rule.matcher.needs_body(traffic))
    }

    pub fn reads_bodies(&self) -> bool {
        !self.on_bodies.is_empty()
    }

    pub fn acts_on_open_connections(&self) -> bool {
        !self.on_open_connections.is_empty()
    }

    /// Draws the rules that stop or end a whole connection, now that it is old enough. `is_under_way` says that it carries
    /// an exchange or a tunnel. Without one, a `hang` or a rule about exchanges waits for the next exchange.
    pub fn for_open_connection(
        &self,
        traffic: &Traffic,
        is_under_way: bool,
        now: Instant,
        drawn: &mut Drawn,
    ) -> Vec<Firing> {
        let applies = |rule: &Rule| {
            is_under_way || (rule.matcher.is_about_connection() && !matches!(rule.fault.step, Step::Hang(_)))
        };
        self.draw_once(&self.on_open_connections, traffic, now, drawn, applies)
    }

    /// When [`RuleSet::for_open_connection`] may next have something new.
    pub fn next_change_for_open_connection(&self, opened: Instant, now: Instant) -> Option<Instant> {
        self.next_change_for(&self.on_open_connections, opened, now)
    }

    /// Draws the rules that have been armed since this connection last asked.
    pub fn for_connection(&self, traffic: &Traffic, now: Instant, drawn: &mut Drawn) -> Vec<Firing> {
        self.draw_once(&self.per_connection, traffic, now, drawn, |_| true)
    }

    fn draw_once(
        &self,
        group: &[usize],
        traffic: &Traffic,
        now: Instant,
        drawn: &mut Drawn,
        applies: impl Fn(&Rule) -> bool,
    ) -> Vec<Firing> {
        let before: HashMap<_, _> = drawn.iter().map(|(state, window)| (Arc::as_ptr(state), *window)).collect();
        let _kept_alive_while_compared = std::mem::take(drawn);
        let is_new = |armed: &Armed, window: Window| {
            drawn.push((armed.state.clone(), window.number));
            before.get(&Arc::as_ptr(&armed.state)) != Some(&window.number) && applies(&armed.rule)
        };
        self.draw_each(group, traffic, now, is_new).collect()
    }

    fn next_change_for(&self, group: &[usize], opened: Instant, now: Instant) -> Option<Instant> {
        let ages = group.iter().filter_map(|&at| Some(opened + self.all[at].rule.matcher.tenure.age?));
        ages.filter(|due| *due > now).chain(self.next_change(group, now)).min()
    }

    /// When [`RuleSet::for_connection`] may next have something new.
    pub fn next_change_for_connections(&self, traffic: &Traffic, now: Instant) -> Option<Instant> {
        self.next_change_for(&self.per_connection, traffic.opened.unwrap_or(now), now)
    }

    pub fn for_turn(&self, traffic: &Traffic, now: Instant) -> Vec<Firing> {
        self.draw_each(&self.per_turn, traffic, now, |_, _| true).collect()
    }

    /// The first outage that is armed now, and when that may next change.
    pub fn outage(&self, now: Instant) -> (Option<(Outage, &Arc<RuleState>)>, Option<Instant>) {
        let mut open = self.outages.iter().map(|&index| &self.all[index]).filter(|armed| armed.is_open(now));
        let current = open.find_map(|armed| match armed.rule.fault.step {
            Step::Outage(outage) => Some((outage, &armed.state)),
            _ => None,
        });
        (current, self.next_change(&self.outages, now))
    }

    fn next_change(&self, group: &[usize], now: Instant) -> Option<Instant> {
        group.iter().filter_map(|&index| self.all[index].timetable.next_change(now)).min()
    }

    fn draw_each(
        &self,
        group: &[usize],
        traffic: &Traffic,
        now: Instant,
        mut wanted: impl FnMut(&Armed, Window) -> bool,
    ) -> impl Iterator<Item = Firing> {
        group.iter().filter_map(move |&order| {
            let armed = Some(&self.all[order]).filter(|armed| armed.rule.matcher.matches(traffic))?;
            let window = armed.window_for(traffic, now).filter(|window| wanted(armed, *window))?;
            armed.draw(order, window, now, None)
        })
    }
}

/// Narrows the matcher's verdict by what the fault itself needs of an HTTP exchange.
fn for_request(rule: &Rule, request: &Parts, verdict: Verdict) -> Verdict {
    let is_websocket =
        || request.headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let is_preflight =
        || request.method == Method::OPTIONS && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let responds = matches!(rule.fault.step, Step::End { ending: Ending::Respond(_), .. });
    match verdict {
        // A browser would show the page a CORS error, and never the status that the rule gives.
        _ if responds && is_preflight() && !rule.matcher.names_methods() => Verdict::No,
        _ if rule.fault.suits_framing(None) => verdict,
        _ if is_grpc(&request.headers) => {
            if rule.fault.suits_framing(Some(Framing::Grpc)) {
                verdict
            } else {
                Verdict::No
            }
        }
        _ if !rule.fault.suits_framing(Some(Framing::WebSocket)) => Verdict::No,
        Verdict::Yes if rule.fault.point.stage == Stage::Response => Verdict::IfStatus(Box::new(Statuses::ALL)),
        _ if rule.fault.point.stage == Stage::Response || is_websocket() => verdict,
        _ => Verdict::No,
    }
}
