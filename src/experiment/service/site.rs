//! The stand-ins while they run.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::Service;
use crate::net::Instant;
use crate::net::client::Client;
use crate::pool::Pool;
use crate::spec::PoolSize;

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
pub struct Site {
    pub services: Arc<[Service]>,
    pub running: Vec<Arc<Running>>,
    /// The clients, by service and then by target.
    pub clients: Vec<Vec<Client>>,
    pub seed: u64,
}
