//! Who calls whom among the stand-ins.

use std::collections::BTreeSet;

use super::{Service, Step};
use crate::experiment::target::{Place, Target};

/// The proxies that a stand-in calls. `None` if `name` is not a stand-in, or calls a URL, which may lead anywhere.
pub fn callees(services: &[Service], name: &str) -> Option<Vec<String>> {
    let mut found = Vec::new();
    let service = services.iter().position(|service| service.name == name)?;
    (0..services[service].routes.len()).for_each(|route| add_targets(services, service, route, &mut found));
    found.into_iter().map(|target| proxy_of(target).cloned()).collect()
}

/// Adds the proxies that a request to `target` has to pass. Returns whether those are all.
pub fn trace_calls(services: &[Service], target: &Target, passed: &mut BTreeSet<String>) -> bool {
    let (mut to_follow, mut followed, mut is_complete) = (vec![target], BTreeSet::new(), true);
    while let Some(target) = to_follow.pop() {
        passed.extend(proxy_of(target).cloned());
        let service = services.iter().position(|service| Some(&service.name) == proxy_of(target));
        let is_asked_for = |route: &super::Route| target.path.split('?').next() == Some(&route.path);
        match service.and_then(|service| Some((service, services[service].routes.iter().position(is_asked_for)?))) {
            Some((service, route)) if followed.insert((service, route)) => {
                add_targets(services, service, route, &mut to_follow)
            }
            Some(_) => {}
            None => is_complete = false,
        }
    }
    is_complete
}

fn add_targets<'a>(services: &'a [Service], service: usize, route: usize, found: &mut Vec<&'a Target>) {
    let (mut to_visit, mut visited) = (vec![(service, route)], BTreeSet::new());
    while let Some((service, route)) = to_visit.pop() {
        for step in &services[service].routes[route].steps {
            match step {
                Step::Call(calls) | Step::Async(calls) => {
                    found.extend(calls.to.iter().map(|to| &services[service].targets[*to]))
                }
                Step::Local(owner, route) if visited.insert((*owner, *route)) => to_visit.push((*owner, *route)),
                _ => {}
            }
        }
    }
}

fn proxy_of(target: &Target) -> Option<&String> {
    if let Place::Proxy(name) = &target.place { Some(name) } else { None }
}
