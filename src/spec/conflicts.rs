//! Errors that show only when proxies are seen together.

use std::collections::HashMap;

use super::proxy::ProxyConfig;
use super::yaml::{ConfigError, Node};

/// `nodes` has each proxy's name and value as they were written.
pub fn check_conflicts(proxies: &[ProxyConfig], nodes: &[(Node, Node)]) -> Result<(), ConfigError> {
    let error = |index: usize, key: &str, message: String| {
        let (name, proxy) = &nodes[index];
        Err(proxy.get(key).unwrap_or(name).error(message))
    };
    let (mut by_name, mut by_folder) = (HashMap::new(), HashMap::new());
    let mut by_port = HashMap::<u16, Vec<usize>>::new();
    for (index, proxy) in proxies.iter().enumerate() {
        if let Some(first) = by_name.insert(&proxy.name, index) {
            return error(
                index,
                "",
                format!("{} has a proxy named `{}` too: rename one", nodes[first].0.origin(), proxy.name),
            );
        }
        let mut folders = proxy.guards.iter().filter_map(|guard| Some(&guard.spool()?.dir));
        if let Some(other) = folders.find_map(|folder| by_folder.insert(folder, &proxy.name)) {
            return error(index, "guards", format!("a spool of `{other}` has the same `dir`: give each its own"));
        }
        if proxy.is_listening && !proxy.listen.is_open_choice() {
            let on_port = by_port.entry(proxy.listen.port()).or_default();
            if let Some(other) =
                on_port.iter().map(|&other| &proxies[other]).find(|other| other.listen.competes_with(&proxy.listen))
            {
                let place = proxy
                    .listen
                    .address()
                    .map_or(proxy.listen.to_string(), |address| format!("port {}", address.port()));
                let message = format!("the proxy `{}` listens on {place} too: choose another", other.name);
                return error(index, "listen", message);
            }
            on_port.push(index);
        }
    }

    let next_hop = |proxy: &ProxyConfig| {
        // A DNS look-up is needed only if a proxy listens on the upstream's port.
        let on_port = by_port.get(&proxy.upstream.endpoint.port)?;
        on_port.iter().copied().find(|&index| proxies[index].listen.is_reached_by(&proxy.upstream.endpoint))
    };
    match find_loop(&proxies.iter().map(next_hop).collect::<Vec<_>>()) {
        Some(index) => {
            let name = &proxies[index].name;
            error(
                index,
                "upstream",
                format!("the proxy `{name}` points at itself, so traffic would loop: name the real service"),
            )
        }
        None => Ok(()),
    }
}

fn find_loop(next: &[Option<usize>]) -> Option<usize> {
    let mut first_reached_from = vec![None; next.len()];
    for start in 0..next.len() {
        for at in std::iter::successors(Some(start), |&at| next[at]) {
            match first_reached_from[at] {
                Some(origin) if origin == start => return Some(at),
                Some(_) => break,
                None => first_reached_from[at] = Some(start),
            }
        }
    }
    None
}

#[test]
fn a_chain_is_fine_and_a_cycle_is_not() {
    assert_eq!(find_loop(&[Some(1), Some(2), None, Some(1)]), None);
    assert_eq!(find_loop(&[None, Some(1)]), Some(1));
    assert_eq!(find_loop(&[Some(1), Some(2), Some(1)]), Some(1));
}
