//! Which listeners a change keeps, and which it has to open.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::running::Running;
use crate::config::ProxyConfig;
use crate::net::{self, Port};
use crate::proxy::door::Door;
use crate::proxy::worker::Workers;

/// A door for each proxy that is to listen. One of `outgoing` that is on the right address is kept, whoever had it.
/// On failure, everything listens as it did.
pub async fn for_proxies(
    wanted: &[ProxyConfig],
    outgoing: &mut [&mut Running],
    workers: &Arc<Workers>,
) -> Result<Vec<Option<Arc<Door>>>, String> {
    // Port 0 means whichever port the proxy of that name was given.
    let place =
        |name: &str, listen: SocketAddr| (listen, if listen.port() == 0 { name.to_owned() } else { String::new() });
    let mut open = HashMap::new();
    for (old, door) in outgoing.iter().filter_map(|old| Some((old, old.door.clone()?))) {
        open.extend([old.listen, door.address].map(|listen| (place(&old.proxy.name, listen), door.clone())));
    }
    let listening = || wanted.iter().filter(|proxy| proxy.is_listening);
    let mut is_kept = HashSet::new();
    let keep = |proxy: &ProxyConfig| {
        open.get(&place(&proxy.name, proxy.listen)).filter(|door| is_kept.insert(Arc::as_ptr(door))).cloned()
    };
    let kept: Vec<_> = listening().map(keep).collect();
    let new: Vec<_> =
        listening().zip(&kept).filter(|(_, kept)| kept.is_none()).map(|(proxy, _)| proxy.listen).collect();

    // A listener that moves, say from loopback to every interface, stands in its own way.
    let is_in_the_way = |door: &Arc<Door>| {
        !is_kept.contains(&Arc::as_ptr(door)) && new.iter().any(|listen| net::overlap(*listen, door.address))
    };
    let mut closed = Vec::new();
    for old in outgoing {
        if let Some(door) = old.door.take_if(|door| is_in_the_way(door)) {
            door.close().await;
            closed.push((old, door.address));
        }
    }
    let ports = new.iter().map(|listen| bind(*listen)).collect::<Result<Vec<_>, _>>();
    for (old, address) in closed.into_iter().filter(|_| ports.is_err()) {
        old.door.insert(Door::open(bind(address)?, workers)).serve(&old.proxy).await;
    }
    let mut opened = ports?.into_iter().map(|port| Door::open(port, workers));
    let mut doors = kept.into_iter().map(|kept| kept.or_else(|| opened.next()));
    Ok(wanted.iter().map(|proxy| proxy.is_listening.then(|| doors.next()).flatten().flatten()).collect())
}

pub fn bind(address: SocketAddr) -> Result<Port, String> {
    Port::listen(address).map_err(|error| net::bind_error(address, &error))
}
