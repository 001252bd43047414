//! Findings that compare several hops.

use std::time::Duration;

use super::finding::Finding;
use super::hop::{ENOUGH, Hop, Limit};
use super::{millis, show};
use crate::metrics::STUCK_AFTER;
use crate::net::Instant;

/// An inner timer counts as longer only by this factor, so that noise cannot separate equal timers.
const LONGER: f64 = 1.25;
/// Failures that stop within this time of the last fault count as having ended with it.
const AFTERMATH: Duration = Duration::from_millis(500);

pub fn saturation(hops: &[Hop]) -> Option<Finding> {
    let mut full: Vec<_> = hops.iter().filter_map(|hop| Some((hop.plateau()?.since, &hop.name))).collect();
    full.sort();
    let [(began, first), later @ ..] = &full[..] else { return None };
    let story: Vec<_> = later.iter().map(|(at, name)| format!("`{name}` {} later", show(*at - *began))).collect();
    let text = format!("Calls levelled off first at `{first}`, then at {}.", story.join(", and at "));
    let times: Vec<_> = full.iter().map(|(at, name)| (format!("{name}_ms"), millis(*at - *began))).collect();
    (!later.is_empty()).then(|| Finding::new("saturation", first, text, &times))
}

pub fn hurt_routes(hops: &[Hop]) -> Vec<Finding> {
    let has_faults = hops.iter().any(Hop::is_faulted);
    let hurt = hops.iter().filter(|hop| has_faults && hop.limit().is_some());
    let routes = hurt.flat_map(|hop| hop.evidence.unfaulted_losses.iter().map(move |route| (&hop.name, route)));
    let describe = |(name, (route, lost)): (&String, &(String, u64))| {
        let text = format!(
            "No fault touched the route `{route}` of `{name}`, yet {lost} of its calls got stuck or were given up on."
        );
        Finding::new("healthy_route_hurt", name, text, &[("calls", *lost as f64)])
    };
    routes.filter(|(_, (_, lost))| *lost >= ENOUGH).map(describe).collect()
}

/// The longest wait behind `outer` that goes on after its own caller has left.
pub fn inner_timer(outer: &Hop, hops: &[Hop]) -> Option<Finding> {
    let (limit @ (Limit::Caller(time) | Limit::Guard(time)), name) = (outer.limit()?, &outer.name) else { return None };
    let found = |inner: Duration, text| {
        Some(Finding::new("inner_timer", name, text, &[("outer_ms", millis(time)), ("inner_ms", millis(inner))]))
    };
    let left = format!("Calls to `{name}` are given up on after {}", show(time));
    let failures = &outer.evidence.failures;
    let is_behind = |hop: &&Hop| match &outer.callees {
        _ if hop.name == *name || failures.lost_to_faults * 2 > failures.lost.count() => false,
        Some(callees) => callees.contains(&hop.name),
        None => hop.evidence.failures.lost_to_faults > 0,
    };
    let longer = hops.iter().filter(is_behind).filter_map(|hop| Some((hop, hop.limit()?)));
    let Some((inner, waits)) =
        longer.filter(|(_, waits)| waits.time() > time.mul_f64(LONGER)).max_by_key(|(_, waits)| waits.time())
    else {
        let guard =
            outer.guard_timer.filter(|guard| matches!(limit, Limit::Caller(_)) && *guard > time.mul_f64(LONGER))?;
        return found(guard, format!("{left}, so its timeout guard of {} never gets to act.", show(guard)));
    };
    let (inner_time, how_long) = match (waits, inner.guard_timer) {
        (Limit::Beyond(_), Some(guard)) => (guard, format!("may wait {}", show(guard))),
        (Limit::Beyond(waited), None) => (waited, format!("have waited {} with no timer in sight", show(waited))),
        (timer, _) => (timer.time(), format!("wait {}", show(timer.time()))),
    };
    let inner = &inner.name;
    let so = match outer.callees {
        Some(_) => "So its threads go on waiting for callers who have left".to_owned(),
        None => format!("If `{name}` calls `{inner}`, its threads go on waiting for callers who have left"),
    };
    found(inner_time, format!("{left}, but calls to `{inner}` {how_long}. {so}: make the inner timer the shorter."))
}

pub fn recovery(hops: &[Hop]) -> Option<Finding> {
    let last_fault = hops.iter().filter_map(|hop| hop.evidence.failures.last_fault).max()?;
    let (last_loss, name) = hops
        .iter()
        .filter(|hop| hop.limit().is_some())
        .filter_map(|hop| Some((hop.evidence.failures.last_loss?, &hop.name)))
        .max()?;
    let (took, is_over) = (last_loss - last_fault, Instant::now() - last_loss > STUCK_AFTER);
    let text = format!("Calls to `{name}` were still being lost {} after the last fault had ended.", show(took));
    (took > AFTERMATH && is_over).then(|| Finding::new("recovery", name, text, &[("recovered_in_ms", millis(took))]))
}
