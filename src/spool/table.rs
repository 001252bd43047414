//! Every statement. None takes longer as the store grows, except where it says so.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Params, Result, Row, ToSql, params};

use super::message::{Content, Entry, Id, Millis, State, checksum};

/// About what a message takes on disk beside its head and body.
const OVERHEAD: usize = 200;

pub struct Table<'a>(pub &'a Connection);

/// The messages that are in one state and for one upstream.
#[derive(Clone)]
pub struct Group {
    pub state: State,
    pub upstream: String,
    pub count: i64,
    pub size: i64,
    /// When the first of them was accepted.
    pub oldest: Millis,
}

/// How a message is to be after a try.
#[derive(Clone)]
pub struct Change {
    pub state: State,
    pub since: Millis,
    pub due: Millis,
    pub tries: u32,
    pub failure: Option<String>,
    /// Takes the request's place.
    pub reply: Option<Content>,
}

impl Table<'_> {
    pub fn groups(&self) -> Result<Vec<Group>> {
        let mut statement = self.0.prepare_cached(
            "SELECT state, upstream, count, size, (SELECT accepted FROM messages m
                 WHERE m.state = t.state AND m.upstream = t.upstream ORDER BY number LIMIT 1)
             FROM totals t WHERE count > 0",
        )?;
        let group = |row: &Row| {
            let (state, upstream, count, size, oldest) = row.try_into()?;
            Ok(Group { state, upstream, count, size, oldest })
        };
        statement.query_map([], group)?.collect()
    }

    /// `None` if the store would then be larger than `max_size`.
    pub fn add(
        &self,
        upstream: &str,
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
        let values = params![secret, State::Waiting, upstream, now, request, size];
        self.run("INSERT INTO messages VALUES (NULL, ?1, ?2, ?3, ?4, ?4, ?4, 0, ?5, NULL, ?6)", values)?;
        let id = Id { number: self.0.last_insert_rowid(), secret };
        self.put_content(id, &head, &content.body).map(|()| Some(id))
    }

    pub fn entry(&self, number: i64) -> Result<Option<Entry>> {
        self.0.prepare_cached("SELECT * FROM messages WHERE number = ?")?.query_row([number], entry).optional()
    }

    /// `None` if it is damaged.
    pub fn content(&self, id: Id) -> Result<Option<Content>> {
        let mut statement = self.0.prepare_cached("SELECT checksum, head, body FROM contents WHERE number = ?")?;
        let stored = statement.query_row([id.number], |row| <(i64, Vec<u8>, Vec<u8>)>::try_from(row)).optional()?;
        let whole = stored.filter(|(sum, head, body)| *sum == checksum(id, head, body));
        Ok(whole
            .and_then(|(_, head, body)| Some(Content { head: serde_json::from_slice(&head).ok()?, body: body.into() })))
    }

    /// Shows `look` each message's number and due time, in order of one or the other, until it returns false.
    pub fn scan(
        &self,
        state: State,
        upstream: &str,
        in_order: bool,
        mut look: impl FnMut(i64, Millis) -> bool,
    ) -> Result<()> {
        let mut statement = self.0.prepare_cached(match in_order {
            true => {
                "SELECT number, due FROM messages INDEXED BY in_order WHERE state = ? AND upstream = ? ORDER BY number"
            }
            false => "SELECT number, due FROM messages INDEXED BY by_due WHERE state = ? AND upstream = ? ORDER BY due",
        })?;
        let mut rows = statement.query(params![state, upstream])?;
        while rows.next()?.map(|row| row.try_into()).transpose()?.is_some_and(|(number, due)| look(number, due)) {}
        Ok(())
    }

    pub fn page(&self, group: &Group, after: i64, limit: usize) -> Result<Vec<Entry>> {
        let mut statement = self.0.prepare_cached(
            "SELECT * FROM messages INDEXED BY in_order WHERE state = ? AND upstream = ? AND number > ? ORDER BY number LIMIT ?",
        )?;
        statement.query_map(params![group.state, group.upstream, after, limit as i64], entry)?.collect()
    }

    /// Does nothing if the message has been purged.
    pub fn change(&self, id: Id, change: &Change) -> Result<()> {
        let Some(old) = self.entry(id.number)?.filter(|old| old.id == id) else { return Ok(()) };
        let (mut upstream, mut size) = (old.upstream, old.size);
        if let Some(reply) = &change.reply {
            let head;
            (upstream, (head, size)) = (String::new(), encode(reply, &old.request));
            self.put_content(id, &head, &reply.body)?;
        }
        let Change { state, since, due, tries, failure, .. } = change;
        self.run(
            "UPDATE messages SET (state, upstream, since, due, tries, failure, size) = (?, ?, ?, ?, ?, ?, ?) WHERE number = ?",
            params![state, upstream, since, due, tries, failure, size, id.number],
        )
    }

    /// Starts its tries afresh, for another upstream if one is given.
    pub fn revive(&self, entry: &Entry, upstream: Option<&str>, now: Millis) -> Result<()> {
        let (state, upstream) = match entry.state.has_reply() {
            true => (State::Replying, ""),
            false => (State::Waiting, upstream.unwrap_or(&entry.upstream)),
        };
        let values = params![state, upstream, now, entry.id.number];
        self.run(
            "UPDATE messages SET (state, upstream, since, due, tries) = (?1, ?2, ?3, ?3, 0) WHERE number = ?4",
            values,
        )
    }

    pub fn remove(&self, number: i64) -> Result<()> {
        self.run("DELETE FROM messages WHERE number = ?", [number])
    }

    /// Reads the whole store.
    pub fn first_damaged(&self) -> Result<Option<i64>> {
        for found in self.0.prepare("SELECT * FROM messages")?.query_map([], entry)? {
            let id = found?.id;
            if self.content(id)?.is_none() {
                return Ok(Some(id.number));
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
    let (number, secret, state, upstream, accepted, since, due, tries, request, failure, size) = row.try_into()?;
    Ok(Entry { id: Id { number, secret }, state, upstream, accepted, since, due, tries, request, failure, size })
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
