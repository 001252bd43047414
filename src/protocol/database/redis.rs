//! Redis's commands. An exchange is a command and its one reply.

use std::collections::VecDeque;

use super::dialect::{Dialect, MAX_VIEW, Reply, ReplyRole, Request, RequestRole, Stop};
use super::resp::{element, line, take_bulk};
use crate::metrics::Code;
use crate::spec::{Command, Protocol, REDIS_ERRORS, ServerError};

const MAX_NAME: usize = 32;

#[derive(Default)]
pub struct Redis {
    /// Of the latest command, in upper case.
    name: Vec<u8>,
    /// Where the latest command's arguments lie, as far as they were seen.
    arguments: Vec<(usize, usize)>,
    /// How many more arguments a command has that was too large to see whole, and their role.
    rest: Option<(u64, RequestRole)>,
    expected: VecDeque<Expected>,
    /// The values that are still to come in the current reply, and the role of its last.
    values_left: u64,
    closing_role: Option<ReplyRole>,
    is_subscribed: bool,
    /// A command that names several channels is confirmed once for each.
    confirmations_left: u64,
}

enum Expected {
    /// So many commands in a row, each with one reply.
    Plain(u64),
    /// With its number of channels, and the command's name, which each confirmation repeats.
    Subscription(u64, Box<[u8]>),
    Injected(Box<(Code, Vec<u8>)>),
}

impl Redis {
    /// Notes the arguments, and returns the command's length and how many arguments lie beyond that.
    fn read_array(&mut self, bytes: &[u8]) -> Result<(usize, u64), Stop> {
        let array = element(bytes)?;
        let mut rest = &bytes[array.length..];
        for left in (1..=array.children).rev() {
            match take_bulk(&mut rest) {
                Ok(argument) => self.arguments.push((bytes.len() - rest.len() - 2 - argument.len(), argument.len())),
                Err(Stop::Incomplete) if bytes.len() >= MAX_VIEW => return Ok((bytes.len() - rest.len(), left)),
                Err(stop) => return Err(stop),
            }
        }
        Ok((bytes.len() - rest.len(), 0))
    }

    fn read_inline(&mut self, bytes: &[u8]) -> Result<(usize, u64), Stop> {
        let (line, mut at) = (line(bytes)?, 0);
        for word in line.split(u8::is_ascii_whitespace) {
            let quotes = usize::from(matches!(word, [b'"', .., b'"'] | [b'\'', .., b'\'']));
            self.arguments.extend((!word.is_empty()).then_some((at + quotes, word.len() - 2 * quotes)));
            at += word.len() + 1;
        }
        Ok((line.len(), 0))
    }

    fn arguments<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.arguments.iter().skip(1).map(|(at, length)| &bytes[*at..at + length])
    }

    /// The arguments that are keys or channels: which ones are skipped, how many are taken, and at what step.
    fn key_places(&self, bytes: &[u8]) -> (usize, usize, usize) {
        let counted = |at: usize| {
            let count = self.arguments(bytes).nth(at).and_then(|count| str::from_utf8(count).ok()?.parse().ok());
            (at + 1, count.unwrap_or(0), 1)
        };
        match &self.name[..] {
            b"GET" | b"SET" => (0, 1, 1),
            b"AUTH" | b"HELLO" | b"PING" | b"ECHO" | b"SELECT" | b"CLIENT" | b"CONFIG" | b"INFO" | b"SCAN"
            | b"SCRIPT" | b"CLUSTER" | b"COMMAND" | b"WAIT" => (0, 0, 1),
            b"DEL" | b"UNLINK" | b"EXISTS" | b"TOUCH" | b"WATCH" | b"MGET" | b"SINTER" | b"SUNION" | b"SDIFF"
            | b"SINTERSTORE" | b"SUNIONSTORE" | b"SDIFFSTORE" | b"PFCOUNT" | b"PFMERGE" | b"SUBSCRIBE" | b"RENAME"
            | b"RENAMENX" | b"RPOPLPUSH" => (0, usize::MAX, 1),
            b"MSET" | b"MSETNX" => (0, usize::MAX, 2),
            b"COPY" | b"SMOVE" | b"LMOVE" | b"BLMOVE" | b"BRPOPLPUSH" => (0, 2, 1),
            b"BLPOP" | b"BRPOP" | b"BZPOPMIN" | b"BZPOPMAX" => (0, self.arguments.len().saturating_sub(2), 1),
            b"EVAL" | b"EVALSHA" | b"EVAL_RO" | b"EVALSHA_RO" | b"FCALL" | b"FCALL_RO" | b"BLMPOP" | b"BZMPOP" => {
                counted(1)
            }
            b"LMPOP" | b"ZMPOP" | b"ZUNION" | b"ZINTER" | b"ZDIFF" | b"SINTERCARD" => counted(0),
            b"XGROUP" | b"XINFO" | b"OBJECT" | b"MEMORY" => (1, 1, 1),
            b"XREAD" | b"XREADGROUP" => {
                let first = self.arguments(bytes).take_while(|word| !word.eq_ignore_ascii_case(b"streams")).count() + 1;
                (first, self.arguments.len().saturating_sub(first + 1) / 2, 1)
            }
            _ => (0, 1, 1),
        }
    }

    /// The role of a reply that begins at `bytes`.
    fn role_of(&mut self, bytes: &[u8]) -> Result<ReplyRole, Stop> {
        let is_awaited = matches!(self.expected.front(), Some(Expected::Subscription(..)));
        let may_be_pushed =
            bytes[0] == b'>' || (bytes[0] == b'*' && (self.is_subscribed || is_awaited || self.confirmations_left > 0));
        if may_be_pushed {
            let array = element(bytes)?;
            let mut rest = &bytes[array.length..];
            let kind = if array.children >= 2 && element(rest)?.length < 32 && rest[0] == b'$' {
                take_bulk(&mut rest)?
            } else {
                b""
            };
            if kind.ends_with(b"subscribe") {
                let channel = element(rest)?.length;
                let count = rest.get(channel..).ok_or(if channel < MAX_VIEW / 2 {
                    Stop::Incomplete
                } else {
                    Stop::Unknown("a channel's name is huge")
                })?;
                self.is_subscribed = line(count)? != b":0\r\n" && bytes[0] == b'*';
                return Ok(self.confirm(kind));
            }
            if kind.ends_with(b"message") || bytes[0] == b'>' {
                return Ok(ReplyRole::Aside);
            }
        }
        let word = if bytes[0] == b'-' { Some(line(bytes)?[1..].split(u8::is_ascii_whitespace).next()) } else { None };
        let known = |word| REDIS_ERRORS.into_iter().find(|known| Some(known.as_bytes()) == word).unwrap_or("other");
        let code = word.map(known).or((bytes[0] == b'!').then_some("other")).map_or(Code::Ok, Code::Named);
        match self.expected.front_mut() {
            Some(Expected::Plain(count @ 2..)) => *count -= 1,
            Some(_) => drop(self.expected.pop_front()),
            // The server says why it turns a connection away.
            None if code != Code::Ok => return Ok(ReplyRole::Aside),
            None => return Err(Stop::Unknown("the server sent a reply that answers nothing")),
        }
        Ok(ReplyRole::Ends(code))
    }

    /// The first confirmation is the command's reply.
    fn confirm(&mut self, kind: &[u8]) -> ReplyRole {
        match (self.confirmations_left, self.expected.front()) {
            (0, Some(&Expected::Subscription(channels, ref name))) if name.eq_ignore_ascii_case(kind) => {
                (self.confirmations_left, _) = (channels.saturating_sub(1), self.expected.pop_front());
                ReplyRole::Ends(Code::Ok)
            }
            (left, _) => {
                self.confirmations_left = left.saturating_sub(1);
                ReplyRole::Aside
            }
        }
    }
}

impl Dialect for Redis {
    const PROTOCOL: Protocol = Protocol::Redis;

    fn read_request(&mut self, bytes: &[u8]) -> Result<Request, Stop> {
        if let Some((left, role)) = self.rest {
            let length = element(bytes)?.length as u64;
            self.rest = (left > 1).then_some((left - 1, role));
            return Ok(Request { length, role });
        }
        self.arguments.clear();
        let (length, unseen) = if bytes[0] == b'*' { self.read_array(bytes)? } else { self.read_inline(bytes)? };
        let Some(&(at, size)) = self.arguments.first() else {
            return if unseen == 0 {
                Ok(Request { length: length as u64, role: RequestRole::Aside })
            } else {
                Err(Stop::Unknown("a command's name is huge"))
            };
        };
        self.name.clear();
        self.name.extend(bytes[at..at + size.min(MAX_NAME)].iter().map(u8::to_ascii_uppercase));
        let has = |wanted: &[u8]| self.arguments(bytes).any(|word| word.eq_ignore_ascii_case(wanted));
        let waits = match &self.name[..] {
            b"MONITOR" | b"SYNC" | b"PSYNC" => return Err(Stop::Unknown("it monitors or replicates the server")),
            b"CLIENT" if has(b"reply") => return Err(Stop::Unknown("it has switched replies off")),
            b"BLPOP" | b"BRPOP" | b"BLMOVE" | b"BRPOPLPUSH" | b"BLMPOP" | b"BZPOPMIN" | b"BZPOPMAX" | b"BZMPOP"
            | b"WAIT" | b"WAITAOF" => true,
            b"XREAD" | b"XREADGROUP" => has(b"block"),
            _ => false,
        };
        match self.expected.back_mut() {
            _ if self.name.ends_with(b"SUBSCRIBE") => {
                let channels = self.arguments.len() as u64 - 1 + unseen;
                self.expected.push_back(Expected::Subscription(channels, self.name[..].into()))
            }
            Some(Expected::Plain(count)) => *count += 1,
            _ => self.expected.push_back(Expected::Plain(1)),
        }
        self.rest = (unseen > 0).then_some((unseen, RequestRole::Continues));
        Ok(Request { length: length as u64, role: RequestRole::Begins { waits } })
    }

    fn describe<T>(&self, bytes: &[u8], look: impl FnOnce(&Command) -> T) -> T {
        let (skipped, count, step) = self.key_places(bytes);
        let mut keys = self.arguments(bytes).skip(skipped);
        // One key is the usual case, and needs no allocation.
        let (first, all);
        let keys = match count {
            1 => {
                first = keys.next();
                first.as_slice()
            }
            _ => {
                all = Vec::from_iter(keys.step_by(step).take(count));
                &all[..]
            }
        };
        look(&Command { name: &self.name, keys, ..Command::default() })
    }

    /// The server is given a command that it refuses, so that an open MULTI fails as after a real error. A failed EXEC
    /// leaves no MULTI.
    fn inject(&mut self, error: &ServerError, _: bool) -> Vec<u8> {
        match self.expected.back_mut() {
            Some(Expected::Plain(count @ 2..)) => *count -= 1,
            _ => drop(self.expected.pop_back()),
        }
        self.expected.push_back(Expected::Injected(Box::new((
            error.code,
            format!("-{} {}\r\n", error.code, error.text).into(),
        ))));
        self.rest = self.rest.map(|(left, _)| (left, RequestRole::Dropped));
        if self.name == b"EXEC" {
            b"*1\r\n$7\r\nDISCARD\r\n".into()
        } else {
            b"*1\r\n$21\r\ntarpit-injected-error\r\n".into()
        }
    }

    fn read_reply(&mut self, bytes: &[u8]) -> Result<Reply, Stop> {
        let first = element(bytes)?;
        if self.values_left == 0 {
            let is_injected =
                |expected: &mut Expected| matches!((expected, bytes[0]), (Expected::Injected(_), b'+' | b'-'));
            if let Some(Expected::Injected(injected)) = self.expected.pop_front_if(is_injected) {
                return Ok(Reply::rewritten(first.length, ReplyRole::Ends(injected.0), injected.1));
            }
            (self.closing_role, self.values_left) = (Some(self.role_of(bytes)?), 1);
        }
        let (mut length, mut next) = (0, Some(first));
        while let Some(value) = next {
            (length, self.values_left) = (length + value.length, (self.values_left - 1).saturating_add(value.children));
            next = bytes.get(length..).filter(|_| self.values_left > 0).and_then(|rest| element(rest).ok());
        }
        let role = match self.closing_role {
            Some(ReplyRole::Ends(_)) if self.values_left > 0 => ReplyRole::Part,
            role => role.unwrap_or(ReplyRole::Aside),
        };
        Ok(Reply::passed(length, role))
    }
}
