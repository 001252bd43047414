//! The spool's store: SQLite, on a thread of its own, so that a slow disk stalls no traffic.
//!
//! A write resolves only once it is on disk. A message leaves only by expiring after its delivery, or by a purge.

mod claims;
mod folder;
mod keeper;
mod message;
mod table;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

pub use claims::{Claim, Queue};
pub use folder::FILE;
use keeper::{Keeper, Order, Shared};
pub use message::{Content, Destinations, Entry, Head, Id, Line, Millis, State, UNTRIED, now};
use subtle::ConstantTimeEq;
use table::Table;
pub use table::{Change, Group};
use tokio::sync::{oneshot, watch};

use crate::net::buffer::Charge;

/// The messages in one step of a purge, a retry or expiry. New messages are written between steps.
const STEP: usize = 1_000;

pub struct Store {
    pub folder: PathBuf,
    /// A new message counts against `--max-buffer` while it is in here.
    orders: mpsc::Sender<Order>,
    shared: Arc<Shared>,
    claims: claims::Claims,
    is_open: AtomicBool,
}

/// What to do with chosen messages.
#[derive(Clone)]
pub enum Action {
    /// Retries only the messages for the proxy's current destinations, if those are known.
    Retry(Option<Destinations>),
    /// Retries any message, and sends it to the proxy's current destinations.
    Redirect(Destinations),
    Purge,
}

/// A store's counts at one moment.
#[derive(Default, serde::Serialize)]
pub struct Levels {
    pub waiting: i64,
    pub stranded: i64,
    pub replying: i64,
    pub delivered: i64,
    pub dead: i64,
    pub bytes: i64,
    /// The age of the oldest message that is neither finished nor dead.
    pub oldest_seconds: f64,
}

impl Store {
    /// Opens the store, blocking. It closes on drop. Without `check_messages`, a damaged store opens and can be purged.
    pub fn open(folder: &Path, check_messages: bool) -> Result<Store, String> {
        let shared = Arc::<Shared>::default();
        let explain = |cause: &dyn std::fmt::Display| format!("cannot open the spool in {}: {cause}", folder.display());
        let (database, lock) = folder::open(folder, check_messages).map_err(|cause| explain(&cause))?;
        *shared.groups.lock() = Table(&database).groups().map_err(|cause| explain(&cause))?;
        let ((orders, inbox), keeper) =
            (mpsc::channel(), Keeper { database, folder: folder.to_owned(), shared: shared.clone() });
        let keep = move || {
            let asked = keeper.run(inbox);
            drop((lock, asked));
        };
        std::thread::Builder::new().name("spool".into()).spawn(keep).map_err(|cause| explain(&cause))?;
        Ok(Store { folder: folder.to_owned(), orders, shared, claims: Default::default(), is_open: true.into() })
    }

    /// Resolves once the log is merged into the file and the lock is released. Later requests fail.
    pub async fn close(&self) {
        let (done, is_done) = oneshot::channel();
        self.is_open.store(false, Relaxed);
        let _ = self.orders.send(Order::Close(done));
        let _ = is_done.await;
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Why new messages are being refused, if they are.
    pub fn failure(&self) -> Option<String> {
        let (cause, is_failing) = self.shared.failure.lock().clone();
        is_failing.then_some(cause)
    }

    /// `None` if the store is full. `request` is the method and the path.
    pub async fn add(
        &self,
        upstream: String,
        request: String,
        (content, charge): (Content, Charge),
        max_size: u64,
    ) -> Result<Option<Id>, String> {
        let add =
            move |table: &Table| table.add(&upstream, &request, &content, max_size, now()).inspect(|_| drop(charge));
        self.write(Order::Write, add).await
    }

    /// The content is `None` if it is not wanted, or is damaged.
    pub async fn get(
        &self,
        id: Id,
        wants_content: fn(State) -> bool,
    ) -> Result<Option<(Entry, Option<Content>)>, String> {
        self.read(move |table| {
            let Some(entry) = find(table, id)? else { return Ok(None) };
            let content = if wants_content(entry.state) { table.content(id)? } else { None };
            Ok(Some((entry, content)))
        })
        .await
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
        self.write(Order::Upkeep, move |table| find(table, id)?.map_or(Ok(false), |entry| action.apply(table, &entry)))
            .await
    }

    /// Returns how many messages the action applied to. Messages accepted meanwhile are left out.
    pub async fn act_on_all(&self, groups: Vec<Group>, action: Action) -> Result<usize, String> {
        let (last, mut applied) = (self.read(|table| table.last_number()).await?, 0);
        for group in groups {
            let mut position = Some(0);
            while let Some(after) = position {
                let (group, action) = (group.clone(), action.clone());
                let step = self.write(Order::Upkeep, move |table| {
                    let mut page = table.page(&group, after, STEP)?;
                    page.retain(|entry| entry.id.number <= last);
                    let applied = page.iter().map(|entry| action.apply(table, entry).map(usize::from));
                    Ok((applied.sum::<rusqlite::Result<usize>>()?, page.last().map(|last| last.id.number)))
                });
                let (more, next) = step.await?;
                (applied, position) = (applied + more, next);
            }
        }
        Ok(applied)
    }

    /// Removes up to [`STEP`] messages that had finished by `time`. Returns when the oldest remaining one finished.
    pub async fn expire(&self, time: Millis) -> Result<Option<Millis>, String> {
        self.write(Order::Upkeep, move |table| {
            let (mut old, mut next) = (Vec::new(), None);
            table.scan(State::Delivered, "", Some(0), |number, finished| {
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

    /// `present` has the proxy's current destinations, if a proxy uses this store.
    pub fn levels(&self, present: Option<&Destinations>) -> Levels {
        let mut levels = Levels::default();
        for group in self.shared.groups.lock().iter() {
            *match group.state {
                state if state.is_stranded(&group.destination, present) => &mut levels.stranded,
                State::Waiting => &mut levels.waiting,
                State::Replying => &mut levels.replying,
                State::Delivered => &mut levels.delivered,
                State::Dead | State::DeadReply => &mut levels.dead,
            } += group.count;
            levels.bytes += group.size;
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
        order: fn(keeper::Write) -> Order,
        write: impl FnOnce(&Table) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let (done, result) = oneshot::channel();
        let write: keeper::Write = Box::new(move |table| {
            let value = write(table)?;
            Ok(Box::new(move || drop(done.send(value))))
        });
        self.orders.send(order(write)).map_err(|_| "it is closed")?;
        match result.await {
            Ok(value) => Ok(value),
            // This empty read waits until the keeper has recorded why the write failed.
            Err(_) => {
                self.read(|_| Ok(())).await?;
                Err(self.shared.failure.lock().0.clone())
            }
        }
    }
}

impl Levels {
    pub fn unfinished(&self) -> i64 {
        self.waiting + self.replying + self.stranded
    }
}

impl Action {
    fn apply(&self, table: &Table, entry: &Entry) -> rusqlite::Result<bool> {
        match self {
            Action::Purge => table.remove(entry.id.number).map(|()| true),
            _ if entry.state == State::Delivered => Ok(false),
            Action::Retry(Some(present)) if present.of(entry.state) != entry.destination => Ok(false),
            Action::Retry(_) => table.revive(entry, &entry.destination, now()).map(|()| true),
            Action::Redirect(present) => table.revive(entry, present.of(entry.state), now()).map(|()| true),
        }
    }
}

fn find(table: &Table, id: Id) -> rusqlite::Result<Option<Entry>> {
    Ok(table.entry(id.number)?.filter(|entry| entry.id.secret.ct_eq(&id.secret).into()))
}
