//! MySQL's and MariaDB's protocol 4.1. An exchange is a command, but for those that only prepare or close a statement.

use std::collections::VecDeque;
use std::rc::Rc;

use super::dialect::{Dialect, Reply, ReplyRole, Request, RequestRole, Stop, take_string, view};
use super::prepared::{Prepared, Text};
use crate::metrics::Code;
use crate::spec::{Command, MAX_SQL, Protocol, ServerError, Sql};

/// Three bytes of length, and a sequence number.
pub const HEAD: usize = 4;
/// A packet of this length goes on in the next.
const FULL: usize = 0xff_ffff;

const CONNECT_WITH_DB: u32 = 1 << 3;
const COMPRESS: u32 = 1 << 5;
const PROTOCOL_41: u32 = 1 << 9;
pub const SSL: u32 = 1 << 11;
const DEPRECATE_EOF: u32 = 1 << 24;
const OPTIONAL_METADATA: u32 = 1 << 25;
const ZSTD: u32 = 1 << 26;
const QUERY_ATTRIBUTES: u32 = 1 << 27;

const MORE_RESULTS: u16 = 1 << 3;
const CURSOR_EXISTS: u16 = 1 << 6;

const QUIT: u8 = 0x01;
const INIT_DB: u8 = 0x02;
const QUERY: u8 = 0x03;
const FIELD_LIST: u8 = 0x04;
const PING: u8 = 0x0e;
const CHANGE_USER: u8 = 0x11;
const PREPARE: u8 = 0x16;
const EXECUTE: u8 = 0x17;
const SEND_LONG_DATA: u8 = 0x18;
const CLOSE: u8 = 0x19;
const FETCH: u8 = 0x1c;
const RESET_CONNECTION: u8 = 0x1f;
const BULK_EXECUTE: u8 = 0xfa;
/// Refresh, shutdown, statistics, kill, debug, reset a statement and set an option each get one packet.
const WITH_ONE_REPLY: [u8; 7] = [0x07, 0x08, 0x09, 0x0c, 0x0d, 0x1a, 0x1b];

/// After these errors, the server has rolled back the whole transaction: a deadlock, and failures at commit.
const ROLL_BACK: [u16; 3] = [1213, 1180, 3101];
/// After these, it closes the connection.
const FATAL: [u16; 6] = [1040, 1053, 1152, 1153, 1927, 4031];

#[derive(Default)]
pub struct Mysql {
    /// The server's, and from the login on those that both sides have.
    capabilities: u32,
    has_logged_in: bool,
    database: Vec<u8>,
    user: Vec<u8>,
    statements: Prepared<u32>,
    /// MariaDB lets an execute follow its prepare without waiting for the id.
    last_prepared: Option<Text>,
    executed: Option<Text>,
    expected: VecDeque<Expected>,
    /// The role of the caller's next packet, if that goes on with this one.
    continued: Option<RequestRole>,
    is_sending_file: bool,
    /// Whether the server's next packet goes on with this one.
    is_reply_continued: bool,
}

enum Expected {
    /// It ends with an OK or an error.
    Login,
    OnePacket,
    /// With the database that is the current one if it succeeds.
    Results(Option<Vec<u8>>),
    /// So many EOF packets are to come in this result.
    Rows(u8),
    Prepare(Text),
    /// So many more packets describe a prepared statement.
    Definitions(u32),
    /// The code, the packet, and whether the connection then closes.
    Injected(Box<(Code, Vec<u8>, bool)>),
}

impl Mysql {
    /// `greeting` is the payload of the server's first packet.
    pub fn new(greeting: &[u8]) -> Option<Mysql> {
        let mut rest = greeting.strip_prefix(&[10])?;
        take_string(&mut rest);
        let [.., a, b, _, _, _, c, d] = *rest.first_chunk::<20>()?;
        Some(Mysql { capabilities: u32::from_le_bytes([a, b, c, d]), ..Mysql::default() })
    }

    fn read_login(&mut self, payload: &[u8]) -> Result<(), Stop> {
        let (wanted, mut rest) =
            payload.first_chunk().zip(payload.get(32..)).ok_or(Stop::Unknown("its login is too short"))?;
        let capabilities = self.capabilities & u32::from_le_bytes(*wanted);
        if capabilities & (COMPRESS | ZSTD) != 0 {
            return Err(Stop::Unknown("it is compressed"));
        }
        if capabilities & (PROTOCOL_41 | OPTIONAL_METADATA) != PROTOCOL_41 {
            return Err(Stop::Unknown("it uses a form of the protocol that tarpit does not know"));
        }
        (self.capabilities, self.has_logged_in) = (capabilities, true);
        self.read_user(&mut rest, capabilities & CONNECT_WITH_DB != 0);
        Ok(())
    }

    fn read_user(&mut self, rest: &mut &[u8], has_database: bool) {
        self.user = take_string(rest).into();
        let password = take_number(rest).and_then(|length| rest.split_off(..usize::try_from(length).ok()?));
        self.database = password.filter(|_| has_database).map(|_| take_string(rest).into()).unwrap_or_default();
        self.expected.push_back(Expected::Login);
    }

    fn read_command(&mut self, command: u8, mut rest: &[u8]) -> Result<RequestRole, Stop> {
        let id = rest.first_chunk().copied().map(u32::from_le_bytes);
        self.executed = None;
        let expected = match command {
            QUERY => {
                let text = self.text_of_query(rest).ok_or(Stop::Unknown("a query has attributes"))?;
                let used = text.split_at_checked(4).filter(|(start, _)| start.eq_ignore_ascii_case(b"use "));
                let is_in_name = |byte: &u8| !b"`; \t\r\n".contains(byte);
                Expected::Results(used.map(|(_, name)| name.iter().copied().filter(is_in_name).collect()))
            }
            INIT_DB => Expected::Results(Some(rest.into())),
            EXECUTE | BULK_EXECUTE | FETCH => {
                self.executed = if id == Some(u32::MAX) {
                    self.last_prepared.clone()
                } else {
                    id.and_then(|id| self.statements.get(&id))
                };
                if command == FETCH { Expected::Rows(1) } else { Expected::Results(None) }
            }
            FIELD_LIST => Expected::Rows(1),
            PING => Expected::OnePacket,
            RESET_CONNECTION => {
                self.statements.clear();
                Expected::OnePacket
            }
            _ if WITH_ONE_REPLY.contains(&command) => Expected::OnePacket,
            _ => {
                match command {
                    PREPARE => {
                        self.statements.check_room()?;
                        let text = self.last_prepared.insert(Rc::new(Sql::new(rest, true).into_owned()));
                        self.expected.push_back(Expected::Prepare(text.clone()));
                    }
                    CLOSE => id.iter().for_each(|id| self.statements.remove(id)),
                    CHANGE_USER => {
                        self.statements.clear();
                        self.read_user(&mut rest, true);
                    }
                    QUIT | SEND_LONG_DATA => {}
                    _ => return Err(Stop::Unknown("the caller sent a command that tarpit does not know")),
                }
                return Ok(RequestRole::Aside);
            }
        };
        self.expected.push_back(expected);
        Ok(RequestRole::Begins { waits: false })
    }

    fn text_of_query<'a>(&self, rest: &'a [u8]) -> Option<&'a [u8]> {
        if self.capabilities & QUERY_ATTRIBUTES == 0 { Some(rest) } else { rest.strip_prefix(&[0, 1]) }
    }

    /// Returns the role of a packet, and what is expected after it.
    fn read_packet(
        &mut self,
        expected: Expected,
        payload: &[u8],
        is_full: bool,
    ) -> Result<(ReplyRole, Option<Expected>), Stop> {
        let has_eof = self.capabilities & DEPRECATE_EOF == 0;
        let number_at =
            |at: usize| payload.get(at..).and_then(<[u8]>::first_chunk).copied().map_or(0, u16::from_le_bytes);
        let status_of_ok = || {
            let mut rest = &payload[1..];
            take_number(&mut rest)
                .and_then(|_| take_number(&mut rest))
                .and(rest.first_chunk().copied())
                .map_or(0, u16::from_le_bytes)
        };
        let after_result = |status: u16| match status & MORE_RESULTS {
            0 => (ReplyRole::Ends(Code::Ok), None),
            _ => (ReplyRole::Part, Some(Expected::Results(None))),
        };
        Ok(match (expected, payload.first()) {
            // MariaDB reports progress in the form of an error.
            (expected, Some(0xff)) if number_at(1) == u16::MAX => (ReplyRole::Aside, Some(expected)),
            (Expected::Login, Some(0x00 | 0xff)) | (Expected::Prepare(_), Some(0xff)) => (ReplyRole::Aside, None),
            (Expected::Login, _) => (ReplyRole::Aside, Some(Expected::Login)),
            (Expected::Prepare(text), _) => {
                self.statements.insert(u32::from(number_at(1)) | u32::from(number_at(3)) << 16, text);
                let packets =
                    [number_at(5), number_at(7)].map(|count| u32::from(count) + u32::from(has_eof && count > 0));
                (ReplyRole::Aside, Some(packets[0] + packets[1]).filter(|left| *left > 0).map(Expected::Definitions))
            }
            (Expected::Definitions(left), _) => (ReplyRole::Aside, (left > 1).then(|| Expected::Definitions(left - 1))),
            (_, Some(0xff)) => (ReplyRole::Ends(Code::Mysql(number_at(1))), None),
            (Expected::Results(database), Some(0x00)) => {
                self.database = database.unwrap_or(std::mem::take(&mut self.database));
                after_result(status_of_ok())
            }
            (Expected::Results(_), Some(0xfb)) => {
                self.is_sending_file = true;
                (ReplyRole::Pauses, Some(Expected::Results(None)))
            }
            (Expected::Results(_), Some(_)) => (ReplyRole::Part, Some(Expected::Rows(1 + u8::from(has_eof)))),
            (Expected::Rows(2), Some(0xfe)) if !is_full && number_at(3) & CURSOR_EXISTS == 0 => {
                (ReplyRole::Part, Some(Expected::Rows(1)))
            }
            (Expected::Rows(_), Some(0xfe)) if !is_full => {
                after_result(if has_eof { number_at(3) } else { status_of_ok() })
            }
            (rows @ Expected::Rows(_), Some(_)) => (ReplyRole::Part, Some(rows)),
            (Expected::OnePacket, _) => (ReplyRole::Ends(Code::Ok), None),
            _ => return Err(Stop::Unknown("the server sent an empty packet")),
        })
    }
}

impl Dialect for Mysql {
    const PROTOCOL: Protocol = Protocol::Mysql;

    fn read_request(&mut self, bytes: &[u8]) -> Result<Request, Stop> {
        let length = payload_length(bytes)?;
        let payload = || view(bytes, HEAD + length.min(MAX_SQL + 8)).map(|packet| &packet[HEAD..]);
        let role = match self.continued {
            Some(role) => role,
            None if !self.has_logged_in => self.read_login(payload()?).map(|()| RequestRole::Aside)?,
            None if self.is_sending_file => {
                self.is_sending_file = length > 0;
                RequestRole::Continues
            }
            // A command begins its sequence, and these are the later steps of a login.
            None if bytes[3] != 0 && matches!(self.expected.front(), Some(Expected::Login)) => RequestRole::Aside,
            None => match payload()?.split_first() {
                Some((command, rest)) => self.read_command(*command, rest)?,
                None => return Err(Stop::Unknown("the caller sent an empty packet")),
            },
        };
        let later = if let RequestRole::Begins { .. } = role { RequestRole::Continues } else { role };
        self.continued = (length == FULL).then_some(later);
        Ok(Request { length: (HEAD + length) as u64, role })
    }

    fn describe<T>(&self, bytes: &[u8], look: impl FnOnce(&Command) -> T) -> T {
        let packet = &bytes[..bytes.len().min(HEAD + payload_length(bytes).unwrap_or(0))];
        let text = packet.get(HEAD..).and_then(|payload| self.text_of_query(payload.strip_prefix(&[QUERY])?));
        let simple = text.map(|text| Sql::new(text, true));
        let sql = simple.as_ref().or(self.executed.as_deref());
        look(&Command { sql, database: &self.database, user: &self.user, ..Command::default() })
    }

    /// Most errors undo only their own statement, and then the server just gets a ping.
    fn inject(&mut self, error: &ServerError, commits: bool) -> Vec<u8> {
        let Code::Mysql(number) = error.code else { return Vec::new() };
        let payload =
            [&[0xff][..], &number.to_le_bytes(), b"#", error.state.as_bytes(), error.text.as_bytes()].concat();
        let sequence = 1 + u8::from(self.continued.is_some());
        self.continued = self.continued.and(Some(RequestRole::Dropped));
        if let Some(latest) = self.expected.back_mut() {
            *latest = Expected::Injected(Box::new((error.code, packet(sequence, &payload), FATAL.contains(&number))));
        }
        let attributes: &[u8] = if self.capabilities & QUERY_ATTRIBUTES == 0 { &[] } else { &[0, 1] };
        match commits || ROLL_BACK.contains(&number) {
            true => packet(0, &[&[QUERY], attributes, b"ROLLBACK"].concat()),
            false => packet(0, &[PING]),
        }
    }

    fn read_reply(&mut self, bytes: &[u8]) -> Result<Reply, Stop> {
        let length = payload_length(bytes)?;
        // Every field that matters lies within the first bytes.
        let payload = &view(bytes, HEAD + length.min(32))?[HEAD..];
        if std::mem::replace(&mut self.is_reply_continued, length == FULL) {
            return Ok(Reply::passed(
                HEAD + length,
                if self.expected.is_empty() { ReplyRole::Aside } else { ReplyRole::Part },
            ));
        }
        let (role, next) = match self.expected.pop_front() {
            Some(Expected::Injected(injected)) => {
                let (code, packet, closes) = *injected;
                return Ok(Reply::rewritten(
                    HEAD + length,
                    if closes { ReplyRole::Closes(code) } else { ReplyRole::Ends(code) },
                    packet,
                ));
            }
            Some(expected) => self.read_packet(expected, payload, length == FULL)?,
            // The server says why it closes an idle connection.
            None if payload.first() == Some(&0xff) => (ReplyRole::Aside, None),
            None => return Err(Stop::Unknown("the server sent a packet that answers nothing")),
        };
        next.into_iter().for_each(|next| self.expected.push_front(next));
        Ok(Reply::passed(HEAD + length, role))
    }
}

pub fn payload_length(bytes: &[u8]) -> Result<usize, Stop> {
    let [a, b, c, _] = *bytes.first_chunk().ok_or(Stop::Incomplete)?;
    Ok(u32::from_le_bytes([a, b, c, 0]) as usize)
}

/// Takes a length-encoded integer.
fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let size = match *bytes.split_off_first()? {
        small @ ..0xfc => return Some(small.into()),
        0xfc => 2,
        0xfd => 3,
        _ => 8,
    };
    Some(bytes.split_off(..size)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}

fn packet(sequence: u8, payload: &[u8]) -> Vec<u8> {
    let payload = &payload[..payload.len().min(FULL - 1)];
    [&(payload.len() as u32).to_le_bytes()[..3], &[sequence], payload].concat()
}
