//! PostgreSQL's protocol, version 3. An exchange is a Query, or an Execute.

use std::collections::VecDeque;
use std::rc::Rc;

use super::dialect::{Dialect, Reply, ReplyRole, Request, RequestRole, Stop, take_string, view};
use super::prepared::{Prepared, Text};
use crate::metrics::Code;
use crate::spec::{Command, MAX_SQL, Protocol, ServerError, Sql};

/// A type byte, and a length that counts itself.
const HEAD: usize = 5;
/// The server cuts names to 63 bytes.
const MAX_NAME: usize = 63;
/// The name of tarpit's own statement and portal.
const OWN: &[u8] = b"tarpit injected error";
/// The statements after a failed one, which the server skips up to the next Sync.
const SKIPPED: Code = Code::Named("skipped");

#[derive(Default)]
pub struct Postgres {
    /// The caller's leg and the server's have different certificates, or only one has any.
    hides_channel_binding: bool,
    has_started: bool,
    database: Vec<u8>,
    user: Vec<u8>,
    cancel_key: Option<Vec<u8>>,
    statements: Prepared<Vec<u8>>,
    portals: Prepared<Vec<u8>>,
    /// The text of the latest Execute's portal.
    executed: Option<Text>,
    /// The caller's messages that have yet to be answered.
    expected: VecDeque<Expected>,
    /// The error of the Query under way, or the one after which the server skips messages.
    error: Option<Code>,
    is_skipping: bool,
    /// During a COPY from the caller, the server ignores Sync.
    is_copying: bool,
    /// Of the latest exchange.
    is_extended: bool,
}

enum Expected {
    /// A Parse, Bind, Describe or Close. The reply to one of tarpit's own is dropped.
    Step {
        is_own: bool,
    },
    Execute,
    Query,
    /// An Execute or a Query of tarpit's own, with the error that takes the place of its reply.
    Injected {
        is_extended: bool,
        error: Box<Injected>,
    },
    /// ReadyForQuery, after a Sync or a function call.
    Ready,
    /// Marks where a COPY's data ended, and has no reply.
    CopyEnd,
}

struct Injected {
    code: Code,
    message: Vec<u8>,
    is_fatal: bool,
}

impl Postgres {
    pub fn new(hides_channel_binding: bool) -> Postgres {
        Postgres { hides_channel_binding, ..Postgres::default() }
    }

    fn read_startup(&mut self, bytes: &[u8]) -> Result<Request, Stop> {
        let length = u32::from_be_bytes(*bytes.first_chunk().ok_or(Stop::Incomplete)?) as usize;
        let mut parameters = view(bytes, length)?.get(8..).ok_or(Stop::Unknown("its first message is too short"))?;
        while let name @ [_, ..] = take_string(&mut parameters) {
            match (name, take_string(&mut parameters)) {
                (b"user", value) => self.user = value.into(),
                (b"database", value) => self.database = value.into(),
                _ => {}
            }
        }
        if self.database.is_empty() {
            self.database = self.user.clone();
        }
        self.has_started = true;
        self.expected.push_back(Expected::Ready);
        Ok(Request { length: length as u64, role: RequestRole::Aside })
    }

    fn read_step(&mut self, kind: u8, mut body: &[u8]) -> Result<(), Stop> {
        match kind {
            b'P' => {
                self.statements.check_room()?;
                let name = take_name(&mut body).to_vec();
                self.statements.insert(name, Rc::new(Sql::new(take_string(&mut body), false).into_owned()));
            }
            b'B' => {
                self.portals.check_room()?;
                match (take_name(&mut body), self.statements.get(take_name(&mut body))) {
                    (portal, Some(text)) => self.portals.insert(portal.to_vec(), text),
                    (portal, None) => self.portals.remove(portal),
                }
            }
            b'C' => match body.split_off_first() {
                Some(b'S') => self.statements.remove(take_name(&mut body)),
                _ => self.portals.remove(take_name(&mut body)),
            },
            _ => {}
        }
        self.expected.push_back(Expected::Step { is_own: false });
        Ok(())
    }

    fn read_error(&mut self, length: usize, body: &[u8]) -> Reply {
        let state = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"C"));
        let code = state.and_then(Code::sql_state).unwrap_or(Code::Named("other"));
        let is_fatal = body.split(|byte| *byte == 0).any(|field| field == b"VFATAL" || field == b"VPANIC");
        self.is_copying = false;
        if is_fatal {
            let is_open =
                matches!(self.expected.front(), Some(Expected::Query | Expected::Execute | Expected::Injected { .. }));
            self.expected.clear();
            return Reply::passed(length, if is_open { ReplyRole::Ends(code) } else { ReplyRole::Aside });
        }
        match self.expected.front() {
            Some(Expected::Query) => {
                self.error = Some(code);
                Reply::passed(length, ReplyRole::Part)
            }
            Some(Expected::Execute) => {
                (self.is_skipping, _) = (true, self.expected.pop_front());
                Reply::passed(length, ReplyRole::Ends(code))
            }
            Some(Expected::Step { .. }) => {
                (self.is_skipping, self.error) = (true, Some(code));
                Reply::passed(length, ReplyRole::Aside)
            }
            Some(Expected::Injected { .. }) => self.give_injected(length),
            _ => Reply::passed(length, ReplyRole::Aside),
        }
    }

    fn give_injected(&mut self, length: usize) -> Reply {
        let Some(Expected::Injected { is_extended, error }) = self.expected.pop_front() else {
            return Reply::passed(length, ReplyRole::Aside);
        };
        self.is_skipping = is_extended;
        if !is_extended {
            self.expected.push_front(Expected::Ready);
        }
        let role = if error.is_fatal { ReplyRole::Closes(error.code) } else { ReplyRole::Ends(error.code) };
        Reply::rewritten(length, role, error.message)
    }

    /// A ReadyForQuery. After an error, it first ends each exchange that the server has skipped.
    fn read_ready(&mut self, length: usize, body: &[u8]) -> Reply {
        while let Some(expected) = self.expected.pop_front() {
            match expected {
                Expected::Query if !self.is_skipping => {
                    return Reply::passed(length, ReplyRole::Ends(self.error.take().unwrap_or(Code::Ok)));
                }
                Expected::Query | Expected::Execute | Expected::Injected { .. } => {
                    return Reply::passed(0, ReplyRole::Ends(self.error.take().unwrap_or(SKIPPED)));
                }
                Expected::Ready => break,
                Expected::Step { .. } | Expected::CopyEnd => {}
            }
        }
        (self.is_skipping, self.error) = (false, None);
        // Portals end with their transaction.
        if body == b"I" && self.expected.is_empty() {
            self.portals.clear();
        }
        Reply::passed(length, ReplyRole::Aside)
    }

    fn begin_copy(&mut self) {
        let end = self.expected.iter().position(|expected| matches!(expected, Expected::CopyEnd));
        let mut at = 0..;
        self.expected.retain(|expected| at.next() > end.or(Some(usize::MAX)) || !matches!(expected, Expected::Ready));
        self.is_copying = end.is_none();
    }
}

impl Dialect for Postgres {
    const PROTOCOL: Protocol = Protocol::Postgres;
    const FLUSH: &[u8] = b"H\0\0\0\x04";

    fn read_request(&mut self, bytes: &[u8]) -> Result<Request, Stop> {
        if !self.has_started {
            return self.read_startup(bytes);
        }
        let (kind, length) = head(bytes)?;
        let body = || view(bytes, length.min(HEAD + 2 * MAX_SQL)).map(|message| &message[HEAD..]);
        let role = match kind {
            b'Q' | b'E' => {
                let mut body = body()?;
                self.is_extended = kind == b'E';
                self.executed = self.is_extended.then(|| self.portals.get(take_name(&mut body))).flatten();
                self.expected.push_back(if self.is_extended { Expected::Execute } else { Expected::Query });
                RequestRole::Begins { waits: false }
            }
            b'P' | b'B' | b'D' | b'C' => self.read_step(kind, body()?).map(|()| RequestRole::Prelude)?,
            b'S' | b'F' => {
                self.expected.extend((!self.is_copying).then_some(Expected::Ready));
                RequestRole::Aside
            }
            b'c' | b'f' => {
                self.expected.extend(
                    (!std::mem::take(&mut self.is_copying) && !self.expected.is_empty()).then_some(Expected::CopyEnd),
                );
                RequestRole::Continues
            }
            b'd' => RequestRole::Continues,
            b'H' | b'X' | b'p' => RequestRole::Aside,
            _ => return Err(Stop::Unknown("the caller sent a message of an unknown type")),
        };
        Ok(Request { length: length as u64, role })
    }

    fn describe<T>(&self, bytes: &[u8], look: impl FnOnce(&Command) -> T) -> T {
        let mut body = &bytes[HEAD..bytes.len().min(HEAD + MAX_SQL)];
        let simple = (!self.is_extended).then(|| Sql::new(take_string(&mut body), false));
        let sql = simple.as_ref().or(self.executed.as_deref());
        look(&Command { sql, database: &self.database, user: &self.user, ..Command::default() })
    }

    /// The server is given something that fails, so that it aborts the transaction and skips what follows, as after a
    /// real error. A failed COMMIT leaves no transaction, so there it also gets a ROLLBACK.
    fn inject(&mut self, error: &ServerError, commits: bool) -> Vec<u8> {
        let state = error.code.to_string();
        let is_fatal = ["08", "57P", "53300", "25P03"].iter().any(|start| state.starts_with(start));
        let severity = if is_fatal { "FATAL" } else { "ERROR" };
        let fields = format!("S{severity}\0V{severity}\0C{state}\0M{}\0\0", error.text);
        let error = Box::new(Injected { code: error.code, message: message(b'E', &[fields.as_bytes()]), is_fatal });
        let is_open = |expected: &mut Expected| matches!(expected, Expected::Query | Expected::Execute);
        if self.expected.pop_back_if(is_open).is_none() {
            return Vec::new();
        }
        let mut sent = Vec::new();
        if self.is_extended && commits {
            sent.extend(message(b'P', &[OWN, b"\0ROLLBACK\0\0\0"]));
            sent.extend(message(b'B', &[OWN, b"\0", OWN, b"\0\0\0\0\0\0\0"]));
            sent.extend(message(b'E', &[OWN, b"\0\0\0\0\0"]));
            sent.extend(message(b'C', &[b"S", OWN, b"\0"]));
            self.expected.extend([(); 4].map(|()| Expected::Step { is_own: true }));
        }
        sent.extend(match (self.is_extended, commits) {
            (true, _) => message(b'E', &[OWN, b", not a portal\0\0\0\0\0"]),
            (false, true) => message(b'Q', &[b"ROLLBACK\0"]),
            (false, false) => message(b'Q', &[OWN, b"\0"]),
        });
        self.expected.push_back(Expected::Injected { is_extended: self.is_extended, error });
        sent
    }

    fn read_reply(&mut self, bytes: &[u8]) -> Result<Reply, Stop> {
        let (kind, length) = head(bytes)?;
        let body = || view(bytes, length).map(|message| &message[HEAD..]);
        while self.expected.pop_front_if(|expected| matches!(expected, Expected::CopyEnd)).is_some() {}
        let role = match (kind, self.expected.front()) {
            (b'D' | b'd', Some(Expected::Query | Expected::Execute)) => ReplyRole::Part,
            (b'E', _) => return Ok(self.read_error(length, body()?)),
            (b'Z', _) => return Ok(self.read_ready(length, body()?)),
            (b'R', _) if self.hides_channel_binding && body()?.starts_with(&10_u32.to_be_bytes()) => {
                let mechanisms =
                    body()?[4..].split_inclusive(|byte| *byte == 0).filter(|name| !name.ends_with(b"-PLUS\0"));
                let offer: Vec<_> = [&body()?[..4]].into_iter().chain(mechanisms).collect();
                return Ok(Reply::rewritten(length, ReplyRole::Aside, message(b'R', &offer)));
            }
            (b'K', _) => {
                self.cancel_key = Some(body()?.into());
                ReplyRole::Aside
            }
            (b'W', _) => return Err(Stop::Unknown("it streams replication")),
            (b'N', Some(Expected::Injected { .. } | Expected::Step { is_own: true })) => {
                return Ok(Reply::rewritten(length, ReplyRole::Aside, Vec::new()));
            }
            (b'A' | b'N' | b'S' | b'R' | b'v' | b't' | b'V', _) => ReplyRole::Aside,
            (b'1' | b'2' | b'3' | b'T' | b'n' | b'C', Some(&Expected::Step { is_own })) => {
                self.expected.pop_front();
                return Ok(Reply { rewritten: is_own.then(Vec::new), ..Reply::passed(length, ReplyRole::Aside) });
            }
            (b'C', Some(Expected::Injected { is_extended: false, .. })) => return Ok(self.give_injected(length)),
            (b'C' | b'I' | b's', Some(Expected::Execute)) => {
                self.expected.pop_front();
                ReplyRole::Ends(Code::Ok)
            }
            (b'G', Some(Expected::Query | Expected::Execute)) => {
                self.begin_copy();
                ReplyRole::Pauses
            }
            (b'T' | b'C' | b'I' | b'H' | b'c', Some(Expected::Query | Expected::Execute)) => ReplyRole::Part,
            _ => return Err(Stop::Unknown("the server sent a message that answers nothing")),
        };
        Ok(Reply::passed(length, role))
    }

    fn cancel_key(&self) -> Option<&[u8]> {
        self.cancel_key.as_deref()
    }
}

/// The type, and the length of the whole message.
fn head(bytes: &[u8]) -> Result<(u8, usize), Stop> {
    let [kind, length @ ..] = *bytes.first_chunk::<HEAD>().ok_or(Stop::Incomplete)?;
    match i32::from_be_bytes(length) {
        length @ 4.. => Ok((kind, 1 + length as usize)),
        _ => Err(Stop::Unknown("a message has an impossible length")),
    }
}

fn take_name<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let name = take_string(bytes);
    &name[..name.len().min(MAX_NAME)]
}

fn message(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat()
}
