//! Worker threads: each has a single-threaded runtime and a precise timer, and keeps the connections given to it.

use std::cell::Cell;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::ThreadId;

use prometheus::Histogram;
use tokio::sync::{mpsc, oneshot};

use crate::net::timer;

/// Fault chains nest one call for each fault that fires, up to the limit on rules. Untouched stack costs nothing.
const STACK_SIZE: usize = 64 << 20;

/// Above tokio's 61, so that a busy worker handles larger batches. It bounds how late a timer can then be.
const TASKS_PER_IO_CHECK: u32 = 256;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

/// Which worker this thread is.
pub fn index() -> usize {
    INDEX.get()
}

/// The threads end when this is dropped.
pub struct Workers {
    /// A job is a connection or a change, so the limit on descriptors bounds each queue.
    inboxes: Vec<mpsc::UnboundedSender<Job>>,
    threads: Vec<ThreadId>,
    turn: AtomicUsize,
}

impl Workers {
    /// `lateness` is told how late each timer fires.
    pub fn start(name: &str, count: usize, lateness: Option<Histogram>) -> io::Result<Workers> {
        let (mut inboxes, mut threads) = (Vec::new(), Vec::new());
        for index in 0..count {
            let (inbox, jobs) = mpsc::unbounded_channel();
            let (started, has_started) = std::sync::mpsc::channel();
            let lateness = lateness.clone();
            let thread = std::thread::Builder::new().name(format!("{name}-{index}")).stack_size(STACK_SIZE);
            threads.push(thread.spawn(move || work(index, jobs, started, lateness))?.thread().id());
            has_started.recv().map_err(io::Error::other)??;
            inboxes.push(inbox);
        }
        Ok(Workers { inboxes, threads, turn: AtomicUsize::new(0) })
    }

    /// Runs `job` on the next worker in turn: at once, if that is this thread.
    pub fn on_next(&self, job: impl FnOnce() + Send + 'static) {
        let inbox = self.turn.fetch_add(1, Relaxed) % self.inboxes.len();
        if self.threads[inbox] == std::thread::current().id() {
            return job();
        }
        // A worker ends only after its inbox does.
        let _ = self.inboxes[inbox].send(Box::new(job));
    }

    /// Runs `job` on the next worker, and gives its result.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let (done, result) = oneshot::channel();
        self.on_next(move || drop(done.send(job())));
        result.await.ok()
    }

    /// Runs `job` on every worker, and resolves when all have.
    pub async fn on_each(&self, job: impl FnOnce() + Clone + Send + 'static) {
        let (running, mut all_done) = mpsc::channel::<()>(1);
        for inbox in &self.inboxes {
            let (job, running) = (job.clone(), running.clone());
            let _ = inbox.send(Box::new(move || {
                job();
                // A new task runs after those that the job has woken, so they have acted by then.
                tokio::task::spawn_local(async move { drop(running) });
            }));
        }
        drop(running);
        all_done.recv().await;
    }
}

fn work(
    index: usize,
    mut jobs: mpsc::UnboundedReceiver<Job>,
    started: std::sync::mpsc::Sender<io::Result<()>>,
    lateness: Option<Histogram>,
) {
    INDEX.set(index);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().event_interval(TASKS_PER_IO_CHECK).build_local(Default::default());
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(error) => return drop(started.send(Err(error))),
    };
    runtime.block_on(async {
        let _ = started.send(timer::start(move |late| lateness.iter().for_each(|all| all.observe(late.as_secs_f64()))));
        while let Some(job) = jobs.recv().await {
            job();
        }
    });
}
