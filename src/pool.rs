//! N workers and a bounded queue, first come first served, shared by all threads.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::metrics::Level;
use crate::spec::{MAX_WORKERS, PoolSize};

pub struct Pool {
    workers: Arc<Semaphore>,
    size: u64,
    queue: u64,
    admitted: Level,
}

/// A place in the pool, at a worker or in the queue.
pub struct Place(Arc<Pool>);

/// A busy worker, freed on drop.
pub struct Worker {
    _place: Place,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Pool {
    pub fn new(PoolSize { workers, queue }: PoolSize) -> Arc<Pool> {
        let permits = Arc::new(Semaphore::new(workers.min(MAX_WORKERS) as usize));
        Arc::new(Pool { workers: permits, size: workers, queue, admitted: Level::default() })
    }

    /// `None` when every worker is busy and the queue is full.
    pub fn admit(self: &Arc<Self>) -> Option<Place> {
        self.admitted.raise_within(self.size.saturating_add(self.queue)).then(|| Place(self.clone()))
    }

    /// Whether every worker is taken.
    pub fn is_full(&self) -> bool {
        self.admitted.get() >= self.size
    }

    /// A place even in a full queue, for work that was admitted earlier and cannot be turned away now.
    pub fn readmit(self: &Arc<Self>) -> Place {
        self.admitted.raise();
        Place(self.clone())
    }

    /// Busy workers and queue depth: now, and at their peak since the last call.
    pub fn take_usage(&self) -> [(u64, u64); 2] {
        <[u64; 2]>::from(self.admitted.take())
            .map(|admitted| (admitted.min(self.size), admitted.saturating_sub(self.size)))
    }
}

impl Place {
    pub async fn worker(self) -> Worker {
        // The semaphore is never closed, so there is always a permit.
        let permit = self.0.workers.clone().acquire_owned().await.ok();
        Worker { _place: self, _permit: permit }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.admitted.lower();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_queues_until_the_queue_is_full_and_leaving_frees_a_place() {
        let pool = Pool::new(PoolSize { workers: 1, queue: 1 });
        let busy = pool.admit().unwrap().worker().await;
        let mut queued = Box::pin(pool.admit().unwrap().worker());
        assert!((&mut queued).now_or_never().is_none());
        assert!(pool.admit().is_none());
        drop(queued);
        let next = pool.admit().unwrap();
        drop(busy);
        assert!(next.worker().now_or_never().is_some());
    }
}
