//! Requests that a spool makes through a destination. They meet its faults, but keep no caller waiting.

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, Version};

use super::attempt::Attempts;
use super::translate::strip_connection_headers;
use super::upstreams::Upstreams;
use crate::fault::{Body, Layer};
use crate::guard::{ActiveGuard, CallResult, Chain, Next};
use crate::net::Instant;
use crate::relay::downstream::{Downstream, Frontend};
use crate::relay::{Destination, ExchangeGuard, Upstream};
use crate::spec::Traffic;
use crate::spool::Transport;

/// Connections to one upstream, whatever the destination's is by now.
pub struct SpoolTransport {
    upstreams: Rc<Upstreams>,
    upstream: Arc<Upstream>,
}

impl SpoolTransport {
    pub fn new(frontend: Arc<Frontend>, destination: Arc<Destination>, upstream: Arc<Upstream>) -> SpoolTransport {
        let downstream = Downstream::new(frontend, destination, (Ipv4Addr::LOCALHOST, 0).into(), None);
        SpoolTransport { upstreams: Upstreams::pinned(&downstream, upstream.clone()), upstream }
    }
}

impl Transport for SpoolTransport {
    fn outage(&self) -> Option<Arc<str>> {
        let snapshot = self.upstreams.downstream.destination.snapshot();
        snapshot.rules.outage(Instant::now()).0.map(|(_, state)| state.name.clone())
    }

    async fn send(
        &self,
        spool: &Arc<ActiveGuard>,
        client: IpAddr,
        (mut head, body): (Box<Parts>, Body),
        labels: HeaderMap,
    ) -> CallResult {
        let (downstream, snapshot) = (&self.upstreams.downstream, self.upstreams.downstream.destination.snapshot());
        strip_connection_headers(&mut head.headers);
        head.headers.extend(labels);
        // An HTTP/1.0 caller need not have sent one.
        let own_name = self.upstream.config.authority().and_then(|name| name.as_str().try_into().ok());
        if let Some(name) = own_name.filter(|_| head.version != Version::HTTP_2) {
            head.headers.entry(HOST).or_insert(name);
        }
        let exchange = ExchangeGuard::uncounted(downstream, &snapshot, &Traffic::request(client, &head));
        let attempts = Attempts { upstreams: &self.upstreams, exchange: &exchange, interim: &drop, client };
        let mut response =
            Chain::new(&snapshot.guards, &attempts.traffic(&head), &attempts).behind(spool).call(head, body).await?;
        strip_connection_headers(response.headers_mut());
        Ok(response.map(|body| body.through(exchange)))
    }
}

/// The exchange lasts as long as its response's body.
impl Layer for ExchangeGuard {}
