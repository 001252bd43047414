//! Which messages are being tried. That is kept only in memory, so after a crash each is simply tried again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Change, Content, Entry, Millis, Order, State, Store, Table, UNTRIED, now};

/// By number, with whether its try is over and only the record of that is missing.
pub(super) type Claims = Mutex<HashMap<i64, bool>>;

/// Messages that go the same way.
#[derive(Clone)]
pub struct Queue {
    pub state: State,
    pub destination: String,
    /// One at a time, and none before the one ahead is finished.
    pub in_order: bool,
    /// A message that is due later than this was put off before the clock went back.
    pub max_backoff: Duration,
}

/// The sole right to try a message, until it is dropped.
pub struct Claim {
    pub entry: Entry,
    /// `None` if it is damaged.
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
    /// Up to `most` messages that are due, of which `most_repeats` may have been tried before. Also says when the next
    /// repeat is due.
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
                // One that cannot be read stays claimed, so that it does not hold up the rest.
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

    /// How many messages are being tried, or wait for the record of a try.
    pub fn claimed(&self) -> usize {
        self.claims.lock().len()
    }
}

impl Claim {
    pub async fn record(&self, change: Change) -> Result<(), String> {
        let id = self.entry.id;
        self.store.write(Order::Write, move |table| table.change(id, &change)).await
    }

    /// The next in order may go, although this one's end could not be recorded yet.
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
