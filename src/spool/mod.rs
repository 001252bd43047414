//! The spool's store: SQLite, on a thread of its own, so that a slow disk stalls no traffic.
//!
//! A write resolves only once it is on disk. A message leaves only by expiring after its delivery, or by a purge.

mod claims;
mod folder;
mod keeper;
mod message;
mod table;

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

pub use claims::{Claim, Queue};
pub use folder::FILE;
use keeper::{Order, Shared};
pub use message::{Content, Entry, Head, Id, Line, Millis, State, now};
use subtle::ConstantTimeEq;
use table::Table;
pub use table::{Change, Group};
use tokio::sync::{oneshot, watch};

/// Messages that one step of a purge, a retry or expiry takes, so that new ones get their turn in between.
const STEP: usize = 1_000;

pub struct Store {
    pub folder: PathBuf,
    /// Each order has a task waiting for it, so the limits on connections and concurrency bound this.
    orders: mpsc::Sender<Order>,
    shared: Arc<Shared>,
    claims: claims::Claims,
}

/// What to do with chosen messages.
#[derive(Clone)]
pub enum Action {
    /// With the upstream that they are for from now on, if that is to change.
    Retry(Option<String>),
    Purge,
}

/// A store at one moment.
#[derive(Default, serde::Serialize)]
pub struct Levels {
    /// With the stranded ones.
    pub waiting: i64,
    /// Waiting for another upstream than the proxy has now.
    pub stranded: i64,
    pub replying: i64,
    pub delivered: i64,
    pub dead: i64,
    pub bytes: i64,
    /// Of those that are waiting or replying.
    pub oldest_seconds: f64,
}

impl Store {
    /// Blocks. The store closes when it is dropped.
    pub fn open(folder: &Path) -> Result<Store, String> {
        let (name, shared) = (folder.display().to_string(), Arc::<Shared>::default());
        let explain = |cause: &dyn std::fmt::Display| format!("cannot open the spool in {}: {cause}", folder.display());
        let (database, lock) = folder::open(folder).map_err(|cause| explain(&cause))?;
        *shared.groups.lock() = Table(&database).groups().map_err(|cause| explain(&cause))?;
        let ((orders, inbox), for_keeper) = (mpsc::channel(), shared.clone());
        let keep = move || {
            let asked = keeper::keep(&database, &name, inbox, for_keeper);
            drop((database, lock, asked));
        };
        std::thread::Builder::new().name("spool".into()).spawn(keep).map_err(|cause| explain(&cause))?;
        Ok(Store { folder: folder.to_owned(), orders, shared, claims: Default::default() })
    }

    /// Resolves once the file stands by itself and is unlocked. Whatever is asked from then on fails.
    pub async fn close(&self) {
        let (done, is_done) = oneshot::channel();
        let _ = self.orders.send(Order::Close(done));
        let _ = is_done.await;
    }

    /// `None` if the store is full. `request` is the method and the path.
    pub async fn add(
        &self,
        upstream: String,
        request: String,
        content: Content,
        max_size: u64,
    ) -> Result<Option<Id>, String> {
        self.write(move |table| table.add(&upstream, &request, &content, max_size, now())).await
    }

    /// The content is `None` if it is damaged.
    pub async fn get(&self, id: Id) -> Result<Option<(Entry, Option<Content>)>, String> {
        self.read(move |table| find(table, id)?.map(|entry| Ok((entry, table.content(id)?))).transpose()).await
    }

    /// The first messages of these groups whose number is above `after`.
    pub async fn list(&self, groups: Vec<Group>, after: i64, limit: usize) -> Result<Vec<Entry>, String> {
        let pages = self.read(move |table| groups.iter().map(|group| table.page(group, after, limit)).collect());
        let pages: Vec<Vec<Entry>> = pages.await?;
        let mut entries: Vec<_> = pages.into_iter().flatten().collect();
        entries.sort_by_key(|entry| entry.id.number);
        entries.truncate(limit);
        Ok(entries)
    }

    /// Returns whether there was such a message, and the action applied to it.
    pub async fn act_on(&self, id: Id, action: Action) -> Result<bool, String> {
        self.write(move |table| find(table, id)?.map_or(Ok(false), |entry| action.apply(table, &entry))).await
    }

    /// Returns to how many it applied. Messages that join the group meanwhile may be left out.
    pub async fn act_on_all(&self, group: Group, action: Action) -> Result<usize, String> {
        let (mut after, mut left, mut applied) = (0, group.count as usize, 0);
        while left > 0 {
            let (group, action) = (group.clone(), action.clone());
            let step = self.write(move |table| {
                let page = table.page(&group, after, STEP.min(left))?;
                let applied = page.iter().map(|entry| action.apply(table, entry).map(usize::from));
                Ok((applied.sum::<rusqlite::Result<usize>>()?, page.last().map(|last| last.id.number)))
            });
            let (more, Some(last)) = step.await? else { break };
            (after, left, applied) = (last, left.saturating_sub(STEP), applied + more);
        }
        Ok(applied)
    }

    /// Removes some of the messages that were finished before `time`. Returns when the earliest other one was.
    pub async fn expire(&self, time: Millis) -> Result<Option<Millis>, String> {
        self.write(move |table| {
            let (mut old, mut next) = (Vec::new(), None);
            table.scan(State::Delivered, "", false, |number, finished| {
                if finished <= time && old.len() < STEP {
                    old.push(number)
                } else {
                    next = Some(finished)
                }
                next.is_none()
            })?;
            old.into_iter().try_for_each(|number| table.remove(number)).map(|()| next)
        })
        .await
    }

    pub fn groups(&self) -> Vec<Group> {
        self.shared.groups.lock().clone()
    }

    /// `upstream` is the proxy's, if there is a proxy.
    pub fn levels(&self, upstream: Option<&str>) -> Levels {
        let mut levels = Levels::default();
        for group in self.shared.groups.lock().iter() {
            *match group.state {
                State::Waiting => &mut levels.waiting,
                State::Replying => &mut levels.replying,
                State::Delivered => &mut levels.delivered,
                State::Dead | State::DeadReply => &mut levels.dead,
            } += group.count;
            levels.bytes += group.size;
            levels.stranded += if group.is_stranded(upstream) { group.count } else { 0 };
            if matches!(group.state, State::Waiting | State::Replying) {
                levels.oldest_seconds = levels.oldest_seconds.max((now() - group.oldest) as f64 / 1e3);
            }
        }
        levels
    }

    /// Changes whenever there may be something new to deliver.
    pub fn news(&self) -> watch::Receiver<()> {
        self.shared.news.subscribe()
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Table) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let (done, result) = oneshot::channel();
        let _ = self.orders.send(Order::Read(Box::new(move |table| drop(done.send(read(table))))));
        result.await.map_err(|_| "it is closed")?.map_err(|error| error.to_string())
    }

    async fn write<T: Send + 'static>(
        &self,
        write: impl FnOnce(&Table) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let (done, result) = oneshot::channel();
        let write: keeper::Write = Box::new(move |table| {
            let value = write(table)?;
            Ok(Box::new(move || drop(done.send(value))))
        });
        self.orders.send(Order::Write(write)).map_err(|_| "it is closed")?;
        match result.await {
            Ok(value) => Ok(value),
            // By its turn, the failure has been noted.
            Err(_) => self.read(|_| Ok(())).await.and_then(|()| Err(self.shared.failure.lock().clone())),
        }
    }
}

impl Group {
    pub fn is_stranded(&self, upstream: Option<&str>) -> bool {
        self.state == State::Waiting && upstream.is_some_and(|upstream| upstream != self.upstream)
    }
}

impl Action {
    fn apply(&self, table: &Table, entry: &Entry) -> rusqlite::Result<bool> {
        match self {
            Action::Retry(_) if entry.state == State::Delivered => Ok(false),
            Action::Retry(upstream) => table.revive(entry, upstream.as_deref(), now()).map(|()| true),
            Action::Purge => table.remove(entry.id.number).map(|()| true),
        }
    }
}

fn find(table: &Table, id: Id) -> rusqlite::Result<Option<Entry>> {
    Ok(table.entry(id.number)?.filter(|entry| entry.id.secret.ct_eq(&id.secret).into()))
}
