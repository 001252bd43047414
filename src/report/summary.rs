//! What `tarpit run -- COMMAND` prints when the command ends.

use std::collections::BTreeMap;

use super::table::table;
use crate::metrics::Outcome;

pub struct ProxySummary {
    pub name: String,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub rules: Vec<RuleSummary>,
    pub guards: Vec<GuardSummary>,
}

pub struct GuardSummary {
    pub name: String,
    pub description: String,
    pub actions: u64,
}

pub struct RuleSummary {
    pub name: String,
    pub description: String,
    pub matched: u64,
    pub fired: u64,
}

pub fn summary(proxies: &[ProxySummary]) -> String {
    let header = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
    let mut traffic = vec![header(&[&["proxy", "exchanges"][..], &Outcome::ALL.map(Outcome::label)].concat())];
    let mut rules = vec![header(&["proxy", "rule", "fault", "matched", "fired"])];
    let mut guards = vec![header(&["proxy", "guard", "setting", "actions"])];
    for proxy in proxies {
        let counts = Outcome::ALL.map(|outcome| proxy.outcomes.get(&outcome).copied().unwrap_or(0));
        let numbers = [counts.iter().sum()].into_iter().chain(counts).map(|count: u64| count.to_string());
        traffic.push([proxy.name.clone()].into_iter().chain(numbers).collect());
        for RuleSummary { name, description, matched, fired } in &proxy.rules {
            rules.push(vec![
                proxy.name.clone(),
                name.clone(),
                description.clone(),
                matched.to_string(),
                fired.to_string(),
            ]);
        }
        for GuardSummary { name, description, actions } in &proxy.guards {
            guards.push(vec![proxy.name.clone(), name.clone(), description.clone(), actions.to_string()]);
        }
    }
    let rules = if rules.len() > 1 { table(&rules, 3) } else { "No rule was armed.\n".into() };
    let guards = if guards.len() > 1 { format!("\n{}", table(&guards, 3)) } else { String::new() };
    format!("\n{}\n{rules}{guards}", table(&traffic, 1))
}
