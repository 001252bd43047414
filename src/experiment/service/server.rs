//! A stand-in on the network.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::Service;
use super::job::{Answer, DEPTH, Job, bare};
use crate::experiment::target::Addresses;
use crate::net::client::Client;
use crate::net::{Instant, Listener, Port};
use crate::pool::{Pool, PoolSize};

/// Calls may run in a circle, and one that frees its worker would otherwise do so without end.
const MAX_DEPTH: u32 = 64;

/// What can be seen of a stand-in from other threads.
pub struct Running {
    pub pool: Arc<Pool>,
    /// Requests and asynchronous replies that it has taken on.
    pub messages: AtomicU64,
    pub rejected: AtomicU64,
    /// Requests that it finished after their caller had left.
    pub wasted: AtomicU64,
    /// Since when every new request has found all workers taken.
    pub full_since: Mutex<Option<Instant>>,
}

impl Running {
    pub fn new(service: &Service) -> Arc<Running> {
        let (messages, rejected, wasted, full_since) = Default::default();
        Arc::new(Running {
            pool: Pool::new(PoolSize { workers: service.workers, queue: service.queue }),
            messages,
            rejected,
            wasted,
            full_since,
        })
    }
}

/// All stand-ins of a variant, which share one thread.
pub(super) struct Site {
    pub services: Arc<[Service]>,
    pub running: Vec<Arc<Running>>,
    /// For each service, one for each of its targets.
    pub clients: Vec<Vec<Client>>,
    pub seed: u64,
}

/// Serves on this thread until it ends.
pub fn serve(
    services: Arc<[Service]>,
    running: Vec<Arc<Running>>,
    ports: Vec<Port>,
    addresses: &Addresses,
    seed: u64,
) -> std::io::Result<()> {
    let clients = services
        .iter()
        .map(|service| service.targets.iter().map(|target| target.client(addresses)).collect())
        .collect();
    let site = Rc::new(Site { services, running, clients, seed });
    for (index, port) in ports.into_iter().enumerate() {
        spawn_local(accept(Listener::new(port)?, site.clone(), index));
    }
    Ok(())
}

async fn accept(mut listener: Listener, site: Rc<Site>, service: usize) {
    let descriptors = Default::default();
    loop {
        match listener.accept(&descriptors).await.and_then(|accepted| accepted.into_socket()) {
            Ok(socket) => {
                let site = site.clone();
                let answer = service_fn(move |request| answer(site.clone(), service, request));
                spawn_local(Builder::new().auto_date_header(false).serve_connection(TokioIo::new(socket), answer));
            }
            // Running out of descriptors is noticed elsewhere, and makes the run invalid.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn answer(site: Rc<Site>, service: usize, request: Request<Incoming>) -> Result<Answer, Infallible> {
    let route = site.services[service].routes.iter().position(|route| route.path == request.uri().path());
    let depth = request.headers().get(DEPTH).and_then(|depth| depth.to_str().ok()?.parse().ok()).unwrap_or(0);
    let mut body = request.into_body();
    while let Some(Ok(_)) = body.frame().await {}

    let Some(route) = route else { return Ok(bare(StatusCode::NOT_FOUND)) };
    if depth >= MAX_DEPTH {
        return Ok(bare(StatusCode::LOOP_DETECTED));
    }
    let running = &site.running[service];
    let full_since = running.pool.is_full().then(|| running.full_since.lock().unwrap_or_else(Instant::now));
    *running.full_since.lock() = full_since;
    let Some(place) = running.pool.admit() else {
        running.rejected.fetch_add(1, Relaxed);
        return Ok(bare(StatusCode::SERVICE_UNAVAILABLE));
    };
    let number = running.messages.fetch_add(1, Relaxed);
    let (answered, answer) = oneshot::channel();
    // A task of its own, because a thread finishes its work even after its caller has left.
    spawn_local(Job::new(site, service, depth, number, answered).run(place, route));
    Ok(answer.await.unwrap_or_else(|_| bare(StatusCode::INTERNAL_SERVER_ERROR)))
}
