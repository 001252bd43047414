//! What `tarpit run -- COMMAND` prints when the command ends.

use super::table::table;
use crate::control::{GuardStatus, ProxyStatus, RuleStatus};
use crate::metrics::Outcome;
use std::collections::{BTreeMap, HashSet};

/// `has_fired` has every rule that was ever armed, by proxy, name and description.
pub fn summary(proxies: &[ProxyStatus], has_fired: &BTreeMap<[String; 3], bool>) -> String {
    let header = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
    let mut traffic = vec![header(&[&["proxy", "exchanges"][..], &Outcome::ALL.map(Outcome::label)].concat())];
    let mut rules = vec![header(&["proxy", "rule", "fault", "matched", "fired"])];
    let mut guards = vec![header(&["proxy", "guard", "setting", "actions"])];
    for proxy in proxies {
        let counts = Outcome::ALL.map(|outcome| proxy.requests.get(outcome.label()).copied().unwrap_or(0));
        let numbers = [counts.iter().sum()].into_iter().chain(counts).map(|count: u64| count.to_string());
        traffic.push([proxy.name.clone()].into_iter().chain(numbers).collect());
        for RuleStatus { name, description, matched, fired, skipped, .. } in &proxy.rules {
            rules.push(vec![
                proxy.name.clone(),
                name.clone(),
                noting_skip(description, *skipped, proxy),
                matched.to_string(),
                fired.to_string(),
            ]);
        }
        for GuardStatus { name, description, actions, skipped } in &proxy.guards {
            guards.push(vec![
                proxy.name.clone(),
                name.clone(),
                noting_skip(description, *skipped, proxy),
                actions.to_string(),
            ]);
        }
    }
    let listed: HashSet<_> = rules.iter().map(|row| row[1].clone()).collect();
    for ([proxy, name, description], has_fired) in has_fired.iter().filter(|([_, name, _], _)| !listed.contains(name)) {
        let fired = if *has_fired { "yes" } else { "no" };
        rules.push([proxy, name, &format!("{description} (no longer armed)"), "-", fired].map(String::from).into());
    }
    let rules = if rules.len() > 1 { table(&rules, 3) } else { "No rule was armed.\n".into() };
    let guards = if guards.len() > 1 { format!("\n{}", table(&guards, 3)) } else { String::new() };
    let traffic = if proxies.is_empty() { String::new() } else { table(&traffic, 1) };
    format!("\n{traffic}{}\n{rules}{guards}", calls(proxies))
}

/// Who has called which intercepted destination, and which connections could not be read.
pub fn calls(proxies: &[ProxyStatus]) -> String {
    let mut rows = Vec::new();
    for (proxy, intercept) in proxies.iter().filter_map(|proxy| Some((proxy, proxy.intercept.as_ref()?))) {
        let protocols = if intercept.protocols.is_empty() { "-".into() } else { intercept.protocols.join(", ") };
        let row = |(caller, count): (&String, &u64)| {
            vec![caller.clone(), proxy.name.clone(), protocols.clone(), count.to_string()]
        };
        rows.extend(intercept.callers.iter().map(row));
    }
    rows.sort();
    rows.insert(0, ["caller", "calls", "protocol", "connects"].map(String::from).into());
    let calls = if rows.len() > 1 { format!("\n{}", table(&rows, 3)) } else { String::new() };
    let unread = proxies.iter().flat_map(|proxy| {
        proxy.unread.iter().map(|(why, count)| {
            format!("\n{}: no rule about statements applies to {count} of its connections, since {why}.\n", proxy.name)
        })
    });
    unread.fold(calls, |text, line| text + &line)
}

/// The state of a rule or guard that makes no sense for the protocol of `proxy`.
pub fn skipped(proxy: &ProxyStatus) -> String {
    let protocols = proxy.intercept.iter().flat_map(|intercept| intercept.protocols.clone());
    let protocols = protocols.collect::<Vec<_>>().join(" or ");
    format!("skipped: not for {protocols}{}", if protocols == "tls" { ", which --tls opens" } else { "" })
}

pub fn noting_skip(description: &str, is_skipped: bool, proxy: &ProxyStatus) -> String {
    if is_skipped { format!("{description} ({})", skipped(proxy)) } else { description.to_owned() }
}
