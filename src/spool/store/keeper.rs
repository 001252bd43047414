//! The thread that owns a store's file. Writes that queue up during one commit share the next.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{oneshot, watch};

use super::folder::{FILE, LOG};
use super::table::{Group, Table};

/// Bounds how long a read waits behind writes.
const MAX_BATCH: usize = 4_096;

/// Makes a change, and returns a callback to run once it is on disk. The callback is dropped if the commit fails.
pub type Write = Box<dyn FnOnce(&Table) -> rusqlite::Result<Box<dyn FnOnce() + Send>> + Send>;

pub enum Order {
    /// Sees only what is on disk.
    Read(Box<dyn FnOnce(&Table) + Send>),
    Write(Write),
    /// A write with its own commit, since it touches old pages, and damage there must not fail new messages.
    Upkeep(Write),
    /// The sender is dropped once the file is closed.
    Close(oneshot::Sender<()>),
}

/// The state that other threads can read without sending an order.
#[derive(Default)]
pub struct Shared {
    pub groups: Mutex<Vec<Group>>,
    /// The cause of the last failed commit, and whether new messages are still being refused.
    pub failure: Mutex<(String, bool)>,
    /// There may be something new to deliver.
    pub news: watch::Sender<()>,
}

pub struct Keeper {
    pub database: Connection,
    pub folder: PathBuf,
    pub shared: Arc<Shared>,
}

impl Keeper {
    /// Runs orders until the store closes. Returns the sender of the `Close` order, if there was one.
    pub fn run(self, orders: Receiver<Order>) -> Option<oneshot::Sender<()>> {
        let files = self.files();
        while let Ok(first) = orders.recv() {
            let (mut writes, mut upkeep, mut closing) = (Vec::new(), Vec::new(), None);
            for order in std::iter::once(first).chain(orders.try_iter()).take(MAX_BATCH) {
                match order {
                    Order::Read(read) => read(&Table(&self.database)),
                    Order::Write(write) => writes.push(write),
                    Order::Upkeep(write) => upkeep.push(write),
                    Order::Close(done) => closing = Some(done),
                }
            }
            if !writes.is_empty() {
                let failure = self.commit(writes, files).err();
                self.report(failure);
            }
            for cause in upkeep.into_iter().filter_map(|write| self.commit(vec![write], files).err()) {
                self.shared.failure.lock().0 = cause;
            }
            if closing.is_some() {
                return closing;
            }
        }
        None
    }

    fn commit(&self, writes: Vec<Write>, files: [Option<u64>; 2]) -> Result<(), String> {
        let write_all = || {
            let (transaction, table) = (self.database.unchecked_transaction()?, Table(&self.database));
            let made = writes.into_iter().map(|write| write(&table)).collect::<rusqlite::Result<Vec<_>>>()?;
            let groups = table.groups()?;
            transaction.commit().map(|()| (made, groups))
        };
        let (made, groups) = write_all().map_err(|error| {
            // This lets the log start again at its beginning, in space that it already has.
            let _ = self.database.execute_batch("PRAGMA wal_checkpoint");
            format!("{error}; is the disk full?")
        })?;
        if self.files() != files {
            return Err("its files were deleted or replaced, so what it still holds is lost when tarpit stops".into());
        }
        *self.shared.groups.lock() = groups;
        made.into_iter().for_each(|tell| tell());
        self.shared.news.send_replace(());
        Ok(())
    }

    fn files(&self) -> [Option<u64>; 2] {
        [FILE, LOG].map(|name| self.folder.join(name).metadata().ok().map(|file| file.ino()))
    }

    fn report(&self, failure: Option<String>) {
        let ((cause, is_failing), folder) = (&mut *self.shared.failure.lock(), self.folder.display());
        match (&failure, std::mem::replace(is_failing, failure.is_some())) {
            (Some(cause), false) => {
                tracing::error!("cannot write to the spool in {folder}, so messages are refused: {cause}")
            }
            (None, true) => tracing::info!("the spool in {folder} can be written again"),
            _ => {}
        }
        failure.into_iter().for_each(|newer| *cause = newer);
    }
}
