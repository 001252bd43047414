//! The thread that owns a store's file. Whatever has queued up during one commit shares the next.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{oneshot, watch};

use super::table::{Group, Table};

/// Bounds how long a read waits behind writes.
const MAX_BATCH: usize = 4_096;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// Makes a change, and returns what is to be told whether the change reached the disk.
pub type Write = Box<dyn FnOnce(&Table) -> rusqlite::Result<Committed> + Send>;
pub type Committed = Box<dyn FnOnce() + Send>;

pub enum Order {
    /// Sees only what is on disk.
    Read(Box<dyn FnOnce(&Table) + Send>),
    /// Dropped unanswered if it, or its commit, fails.
    Write(Write),
    /// The sender is dropped once the file is closed.
    Close(oneshot::Sender<()>),
}

/// What other threads can see without asking.
#[derive(Default)]
pub struct Shared {
    pub groups: Mutex<Vec<Group>>,
    /// Why the last commit that failed did.
    pub failure: Mutex<String>,
    /// There may be something new to deliver.
    pub news: watch::Sender<()>,
}

/// Returns whoever asked for the file to be closed.
pub fn keep(
    database: &Connection,
    name: &str,
    orders: Receiver<Order>,
    shared: Arc<Shared>,
) -> Option<oneshot::Sender<()>> {
    let (table, mut last_warning) = (Table(database), None::<Instant>);
    while let Ok(first) = orders.recv() {
        let (mut writes, mut closing) = (Vec::new(), None);
        for order in std::iter::once(first).chain(orders.try_iter()).take(MAX_BATCH) {
            match order {
                Order::Read(read) => read(&table),
                Order::Write(write) => writes.push(write),
                Order::Close(done) => closing = Some(done),
            }
        }
        let mut made = Vec::new();
        match commit(database, &mut writes, &mut made) {
            Ok(Some(groups)) => {
                *shared.groups.lock() = groups;
                made.into_iter().for_each(|tell| tell());
                shared.news.send_replace(());
            }
            Ok(None) => {}
            Err(error) => {
                *shared.failure.lock() = error.to_string();
                if last_warning.is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
                    last_warning = Some(Instant::now());
                    tracing::error!("cannot write to the spool in {name}, so new messages are refused: {error}");
                }
                // This lets the log start again at its beginning, in space that it already has.
                let _ = database.execute_batch("PRAGMA wal_checkpoint");
            }
        }
        if closing.is_some() {
            return closing;
        }
    }
    None
}

/// The totals afterwards, if there was anything to write.
fn commit(
    database: &Connection,
    writes: &mut Vec<Write>,
    made: &mut Vec<Committed>,
) -> rusqlite::Result<Option<Vec<Group>>> {
    if writes.is_empty() {
        return Ok(None);
    }
    let (transaction, table) = (database.unchecked_transaction()?, Table(database));
    for write in writes.drain(..) {
        made.push(write(&table)?);
    }
    let groups = table.groups()?;
    transaction.commit().map(|()| Some(groups))
}
