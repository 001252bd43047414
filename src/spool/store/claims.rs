//! Which messages are being tried. That is kept only in memory, so after a crash each is simply tried again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Change, Content, Entry, Millis, Order, State, Store, Table, UNTRIED, now};

/// The claimed messages, by number. The flag is set once a try is over and only its result is still to be stored.
pub(super) type Claims = Mutex<HashMap<i64, bool>>;

/// The messages that share a state and a destination.
#[derive(Clone)]
pub struct Queue {
    pub state: State,
    pub destination: String,
    /// Whether each message waits until the one before it has finished.
    pub in_order: bool,
    /// A due time further ahead than this means that the clock went back, so the message is due now.
    pub max_backoff: Duration,
}

/// The sole right to try a message, until it is dropped.
pub struct Claim {
    pub entry: Entry,
    /// `None` if the message is damaged.
    pub content: Option<Content>,
    store: Arc<Store>,
}

impl Queue {
    fn choose(
        &self,
        table: &Table,
        claims: &HashMap<i64, bool>,
        most: usize,
        most_repeats: usize,
    ) -> rusqlite::Result<(Vec<i64>, Option<Millis>)> {
        let (now, mut chosen, mut next) = (now(), Vec::new(), None);
        let is_later = |due| now < due && due <= now + self.max_backoff.as_millis() as Millis;
        let passes: &[_] = if self.in_order { &[None] } else { &[Some(UNTRIED + 1), Some(UNTRIED)] };
        for from in passes {
            table.scan(self.state, &self.destination, *from, |number, due| {
                let limit = if due == UNTRIED { most } else { most.min(most_repeats) };
                match claims.get(&number) {
                    _ if chosen.len() >= limit || (*from == Some(UNTRIED) && due != UNTRIED) => return false,
                    Some(is_over) => return *is_over || !self.in_order,
                    None if is_later(due) => next = Some(due),
                    None => chosen.push(number),
                }
                !self.in_order && !is_later(due)
            })?;
        }
        Ok((chosen, next))
    }
}

impl Store {
    /// Claims up to `most` due messages, of which up to `most_repeats` are retries. Also returns when the next retry is
    /// due.
    pub async fn claim(
        self: &Arc<Self>,
        queue: Queue,
        most: usize,
        most_repeats: usize,
    ) -> Result<(Vec<Claim>, Option<Millis>), String> {
        let store = self.clone();
        self.read(move |table| {
            let (chosen, next) = queue.choose(table, &store.claims.lock(), most, most_repeats)?;
            let claim = |number| {
                // An unreadable message stays claimed, so that it does not hold up the rest.
                let entry =
                    table.entry(number).inspect_err(|error| tracing::error!("message {number} is damaged: {error}"));
                store.claims.lock().insert(number, entry.is_err());
                let entry = entry.ok()??;
                Some(Claim { content: table.content(entry.id).unwrap_or(None), entry, store: store.clone() })
            };
            let claims: Vec<_> = chosen.iter().copied().filter_map(claim).collect();
            let next = if claims.len() < chosen.len() { Some(now()) } else { next };
            Ok((claims, next))
        })
        .await
    }

    /// How many messages are being tried, or are waiting for a try's result to be stored.
    pub fn claimed(&self) -> usize {
        self.claims.lock().len()
    }
}

impl Claim {
    pub async fn record(&self, change: Change) -> Result<(), String> {
        let id = self.entry.id;
        self.store.write(Order::Write, move |table| table.change(id, &change)).await
    }

    /// Lets the next message in order go, although this one's result could not be stored yet.
    pub fn step_aside(&mut self) {
        self.content = None;
        self.store.claims.lock().insert(self.entry.id.number, true);
        self.store.shared.news.send_replace(());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.store.claims.lock().remove(&self.entry.id.number);
        self.store.shared.news.send_replace(());
    }
}
