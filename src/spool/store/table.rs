//! All SQL statements. None slows down as the store grows, except where it says so.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Params, Result, Row, ToSql, params};

use super::message::{Content, Entry, Id, Millis, State, UNTRIED, checksum};

/// About what a message takes on disk beside its head and body.
const OVERHEAD: usize = 200;

pub struct Table<'a>(pub &'a Connection);

/// The messages that are in one state and for one destination.
#[derive(Clone)]
pub struct Group {
    pub state: State,
    pub destination: String,
    pub count: i64,
    pub size: i64,
    /// When the first of them was accepted.
    pub oldest: Millis,
}

/// A message's new state after a try.
#[derive(Clone)]
pub struct Change {
    pub state: State,
    pub destination: String,
    pub since: Millis,
    pub due: Millis,
    pub tries: u32,
    pub failure: Option<String>,
    /// The reply, which replaces the stored request.
    pub reply: Option<Content>,
}

impl Table<'_> {
    pub fn groups(&self) -> Result<Vec<Group>> {
        let mut statement = self.0.prepare_cached(
            "SELECT state, destination, count, size, (SELECT accepted FROM messages m
                 WHERE m.state = t.state AND m.destination = t.destination ORDER BY number LIMIT 1)
             FROM totals t WHERE count > 0",
        )?;
        let group = |row: &Row| {
            let (state, destination, count, size, oldest) = row.try_into()?;
            Ok(Group { state, destination, count, size, oldest })
        };
        statement.query_map([], group)?.collect()
    }

    /// `None` if the store would then be larger than `max_size`.
    pub fn add(
        &self,
        destination: &str,
        request: &str,
        content: &Content,
        max_size: u64,
        now: Millis,
    ) -> Result<Option<Id>> {
        let (head, size) = encode(content, request);
        let used: i64 =
            self.0.prepare_cached("SELECT coalesce(sum(size), 0) FROM totals")?.query_row([], |row| row.get(0))?;
        if (used + size) as u64 > max_size {
            return Ok(None);
        }
        // The thread's generator is cryptographic, and has nothing to do with the run's seed.
        let secret: [u8; 16] = rand::random();
        let values = params![secret, State::Waiting, destination, now, request, size, UNTRIED];
        self.run("INSERT INTO messages VALUES (NULL, ?1, ?2, ?3, ?4, ?4, ?7, 0, ?5, NULL, ?6)", values)?;
        let id = Id { number: self.0.last_insert_rowid(), secret };
        self.put_content(id, &head, &content.body).map(|()| Some(id))
    }

    pub fn entry(&self, number: i64) -> Result<Option<Entry>> {
        self.0.prepare_cached("SELECT * FROM messages WHERE number = ?")?.query_row([number], entry).optional()
    }

    /// `None` if the content is damaged.
    pub fn content(&self, id: Id) -> Result<Option<Content>> {
        let mut statement = self.0.prepare_cached("SELECT checksum, head, body FROM contents WHERE number = ?")?;
        let stored = statement.query_row([id.number], |row| <(i64, Vec<u8>, Vec<u8>)>::try_from(row)).optional()?;
        let whole = stored.filter(|(sum, head, body)| *sum == checksum(id, head, body));
        Ok(whole
            .and_then(|(_, head, body)| Some(Content { head: serde_json::from_slice(&head).ok()?, body: body.into() })))
    }

    /// Calls `look` with each message's number and due time until it returns false. With `from`, it visits those due
    /// then or later, by due time. Without, it visits all, by number.
    pub fn scan(
        &self,
        state: State,
        destination: &str,
        from: Option<Millis>,
        mut look: impl FnMut(i64, Millis) -> bool,
    ) -> Result<()> {
        let mut statement = self.0.prepare_cached(match from {
            Some(_) => "SELECT number, due FROM messages INDEXED BY by_due WHERE state = ? AND destination = ? AND due >= ? ORDER BY due, number",
            None => "SELECT number, due FROM messages INDEXED BY in_order WHERE state = ? AND destination = ? AND number > ? ORDER BY number",
        })?;
        let mut rows = statement.query(params![state, destination, from.unwrap_or(0)])?;
        while rows.next()?.map(|row| row.try_into()).transpose()?.is_some_and(|(number, due)| look(number, due)) {}
        Ok(())
    }

    pub fn last_number(&self) -> Result<i64> {
        self.0.query_row("SELECT coalesce(max(number), 0) FROM messages", [], |row| row.get(0))
    }

    pub fn page(&self, group: &Group, after: i64, limit: usize) -> Result<Vec<Entry>> {
        let mut statement = self.0.prepare_cached(
            "SELECT * FROM messages INDEXED BY in_order WHERE state = ? AND destination = ? AND number > ? ORDER BY number LIMIT ?",
        )?;
        statement.query_map(params![group.state, group.destination, after, limit as i64], entry)?.collect()
    }

    /// Ignores a message that has been purged, and a failure from before the message's tries were reset.
    pub fn change(&self, id: Id, change: &Change) -> Result<()> {
        let Change { state, destination, since, due, tries, failure, reply } = change;
        let Some(old) = self.entry(id.number)?.filter(|old| failure.is_none() || old.since == *since) else {
            return Ok(());
        };
        let mut size = old.size;
        if let Some(reply) = reply {
            let head;
            (head, size) = encode(reply, &old.request);
            self.put_content(id, &head, &reply.body)?;
        }
        self.run(
            "UPDATE messages SET (state, destination, since, due, tries, failure, size) = (?, ?, ?, ?, ?, ?, ?) WHERE number = ?",
            params![state, destination, since, due, tries, failure, size, id.number],
        )
    }

    /// Resets a message's tries. A reply with no destination is marked as delivered.
    pub fn revive(&self, entry: &Entry, destination: &str, now: Millis) -> Result<()> {
        let (state, due) = match (entry.state.has_reply(), destination) {
            (true, "") => (State::Delivered, now),
            (true, _) => (State::Replying, UNTRIED),
            (false, _) => (State::Waiting, UNTRIED),
        };
        self.run(
            "UPDATE messages SET (state, destination, since, due, tries) = (?, ?, ?, ?, 0) WHERE number = ?",
            params![state, destination, now, due, entry.id.number],
        )
    }

    pub fn remove(&self, number: i64) -> Result<()> {
        self.run("DELETE FROM messages WHERE number = ?", [number])
    }

    /// Reads the whole store.
    pub fn first_damaged(&self) -> Result<Option<Id>> {
        for found in self.0.prepare("SELECT * FROM messages")?.query_map([], entry)? {
            let id = found?.id;
            if self.content(id)?.is_none() {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn put_content(&self, id: Id, head: &[u8], body: &[u8]) -> Result<()> {
        self.run("REPLACE INTO contents VALUES (?, ?, ?, ?)", params![id.number, checksum(id, head, body), head, body])
    }

    fn run(&self, sql: &str, values: impl Params) -> Result<()> {
        self.0.prepare_cached(sql)?.execute(values).map(drop)
    }
}

/// The head as it is stored, and the size of the whole message.
fn encode(content: &Content, request: &str) -> (Vec<u8>, i64) {
    let head = serde_json::to_vec(&content.head).unwrap_or_default();
    let size = OVERHEAD + request.len() + head.len() + content.body.len();
    (head, size as i64)
}

fn entry(row: &Row) -> Result<Entry> {
    let (number, secret, state, destination, accepted, since, due, tries, request, failure, size) = row.try_into()?;
    Ok(Entry { id: Id { number, secret }, state, destination, accepted, since, due, tries, request, failure, size })
}

impl ToSql for State {
    fn to_sql(&self, assign: Assign) -> Result<()> {
        (*self as i64).to_sql(assign)
    }
}

impl FromSql for State {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<State> {
        let number = value.as_i64()?;
        State::ALL.into_iter().find(|state| *state as i64 == number).ok_or(FromSqlError::OutOfRange(number))
    }
}
