//! What `tarpit run -- COMMAND` prints when the command ends.

use super::table::table;
use crate::control::{GuardStatus, ProxyStatus, RuleStatus};
use crate::metrics::Outcome;

pub fn summary(proxies: &[ProxyStatus]) -> String {
    let header = |names: &[&str]| names.iter().map(|name| name.to_string()).collect::<Vec<_>>();
    let mut traffic = vec![header(&[&["proxy", "exchanges"][..], &Outcome::ALL.map(Outcome::label)].concat())];
    let mut rules = vec![header(&["proxy", "rule", "fault", "matched", "fired"])];
    let mut guards = vec![header(&["proxy", "guard", "setting", "actions"])];
    for proxy in proxies {
        let counts = Outcome::ALL.map(|outcome| proxy.requests.get(outcome.label()).copied().unwrap_or(0));
        let numbers = [counts.iter().sum()].into_iter().chain(counts).map(|count: u64| count.to_string());
        traffic.push([proxy.name.clone()].into_iter().chain(numbers).collect());
        for RuleStatus { name, description, matched, fired, .. } in &proxy.rules {
            rules.push(vec![
                proxy.name.clone(),
                name.clone(),
                description.clone(),
                matched.to_string(),
                fired.to_string(),
            ]);
        }
        for GuardStatus { name, description, actions } in &proxy.guards {
            guards.push(vec![proxy.name.clone(), name.clone(), description.clone(), actions.to_string()]);
        }
    }
    let rules = if rules.len() > 1 { table(&rules, 3) } else { "No rule was armed.\n".into() };
    let guards = if guards.len() > 1 { format!("\n{}", table(&guards, 3)) } else { String::new() };
    format!("\n{}\n{rules}{guards}", table(&traffic, 1))
}
