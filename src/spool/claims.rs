//! Which messages are being tried. That is kept only in memory, so after a crash each is simply tried again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Change, Content, Entry, Millis, State, Store, now};

/// By number, with whether its try is over and only the record of that is missing.
pub(super) type Claims = Mutex<HashMap<i64, bool>>;

/// Messages that go the same way.
#[derive(Clone)]
pub struct Queue {
    pub state: State,
    pub upstream: String,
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

impl Store {
    /// Up to `most` messages that are due, and when the next will be.
    pub async fn claim(self: &Arc<Self>, queue: Queue, most: usize) -> Result<(Vec<Claim>, Option<Millis>), String> {
        let store = self.clone();
        self.read(move |table| {
            let (now, mut chosen, mut next) = (now(), Vec::new(), None);
            table.scan(queue.state, &queue.upstream, queue.in_order, |number, due| {
                match store.claims.lock().get(&number) {
                    Some(is_over) => return *is_over || !queue.in_order,
                    None if now < due && due <= now + queue.max_backoff.as_millis() as i64 => next = Some(due),
                    None => chosen.push(number),
                }
                !queue.in_order && next.is_none() && chosen.len() < most
            })?;
            let mut claims = Vec::new();
            for number in chosen {
                let Some(entry) = table.entry(number)? else { continue };
                // One unreadable message must not hold up the rest.
                let content = table.content(entry.id).unwrap_or(None);
                store.claims.lock().insert(number, false);
                claims.push(Claim { entry, content, store: store.clone() });
            }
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
        self.store.write(move |table| table.change(id, &change)).await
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
