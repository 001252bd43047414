//! Which listeners a change keeps, and which it has to open.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::running::Running;
use crate::net::BindError;
use crate::net::Listen;
use crate::proxy::{Listener, bind};
use crate::relay::Workers;
use crate::spec::ProxyConfig;

/// Returns a listener for each proxy that should listen, reusing any in `outgoing` that has the right address. On
/// failure, the old listeners are restored.
pub async fn for_proxies(
    wanted: &[ProxyConfig],
    outgoing: &mut [&mut Running],
    workers: &Arc<Workers>,
) -> Result<Vec<Option<Arc<Listener>>>, BindError> {
    // Port 0 means whichever port the proxy of that name was given.
    let place = |name: &str, listen: &Listen| {
        (listen.clone(), if listen.is_open_choice() { name.to_owned() } else { String::new() })
    };
    let mut open = HashMap::new();
    for (old, listener) in outgoing.iter().filter_map(|old| Some((old, old.listener.clone()?))) {
        open.extend(
            [&old.listen, &listener.address].map(|listen| (place(&old.destination.name, listen), listener.clone())),
        );
    }
    let listening = || wanted.iter().filter(|proxy| proxy.is_listening);
    let mut is_kept = HashSet::new();
    let keep = |proxy: &ProxyConfig| {
        open.get(&place(&proxy.name, &proxy.listen)).filter(|listener| is_kept.insert(Arc::as_ptr(listener))).cloned()
    };
    let kept: Vec<_> = listening().map(keep).collect();
    let new: Vec<_> =
        listening().zip(&kept).filter(|(_, kept)| kept.is_none()).map(|(proxy, _)| &proxy.listen).collect();

    // A listener that moves, say from loopback to every interface, must close before its new address can be bound.
    let is_in_the_way = |listener: &Arc<Listener>| {
        !is_kept.contains(&Arc::as_ptr(listener)) && new.iter().any(|listen| listen.competes_with(&listener.address))
    };
    let mut closed = Vec::new();
    for old in outgoing {
        if let Some(listener) = old.listener.take_if(|listener| is_in_the_way(listener)) {
            listener.close().await;
            closed.push((old, listener.address.clone()));
        }
    }
    let ports = new.iter().map(|listen| bind(listen)).collect::<Result<Vec<_>, _>>();
    for (old, address) in closed.into_iter().filter(|_| ports.is_err()) {
        old.listener
            .insert(Listener::open(bind(&address)?, workers))
            .serve(old.frontend.clone(), old.destination.clone())
            .await;
    }
    let mut opened = ports?.into_iter().map(|port| Listener::open(port, workers));
    let mut listeners = kept.into_iter().map(|kept| kept.or_else(|| opened.next()));
    Ok(wanted.iter().map(|proxy| proxy.is_listening.then(|| listeners.next()).flatten().flatten()).collect())
}
