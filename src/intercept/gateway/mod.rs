//! The second way in: an HTTP, CONNECT and SOCKS5 proxy, which also takes what netfilter redirects to it.

mod policy;
mod request;
mod session;

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use policy::Policy;
use session::Gateway;

use super::interceptor::Interceptor;
use crate::net::Acceptor;
use crate::net::Listen;
use crate::proxy::{accept_each, bind};

/// Returns the address as bound. The gateway lasts as long as the workers do.
pub fn open_gateway(
    address: SocketAddr,
    callers: &[IpNet],
    interceptor: &Arc<Interceptor>,
) -> Result<SocketAddr, String> {
    let gateway = Arc::new(Gateway::new(interceptor.clone(), Policy::new(address, callers)?));
    let (port, for_task) = (bind(&Listen::Tcp(address)).map_err(|error| error.to_string())?, interceptor.clone());
    let address = port.address();
    let serve = async move {
        let take = |accepted| {
            let gateway = gateway.clone();
            for_task.workers.on_next(move || drop(tokio::task::spawn_local(gateway.serve(accepted))));
        };
        match Acceptor::new(port) {
            Ok(acceptor) => accept_each(acceptor, for_task.destination_of(None), take).await,
            Err(error) => tracing::error!(%error, "cannot listen on {address}"),
        }
    };
    interceptor.workers.on_next(move || drop(tokio::task::spawn_local(serve)));
    Ok(address)
}
