//! The HTTP server of the stand-ins.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::Service;
use super::job::{DEPTH, Job, JobResult, bare};
use super::site::{Running, Site};
use crate::experiment::target::Addresses;
use crate::net::{Acceptor, Instant, Port};

/// Stops a cycle of calls, which would never end if each call freed its worker.
const MAX_DEPTH: u32 = 64;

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
        spawn_local(accept(Acceptor::new(port)?, site.clone(), index));
    }
    Ok(())
}

async fn accept(mut listener: Acceptor, site: Rc<Site>, service: usize) {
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

async fn answer(site: Rc<Site>, service: usize, request: Request<Incoming>) -> Result<JobResult, Infallible> {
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
