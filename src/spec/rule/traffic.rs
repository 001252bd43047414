//! What a rule can see of an exchange.

use std::net::IpAddr;

use http::request::Parts;

use super::sql::Sql;
use crate::net::{Caller, Instant};
use crate::spec::protocol::Protocol;

/// A matcher sees this much of the start of a body.
pub const MAX_BODY_START: usize = 64 << 10;

pub struct Traffic<'a> {
    pub protocol: Protocol,
    pub client: IpAddr,
    /// The program behind an intercepted connection.
    pub caller: Option<&'a Caller>,
    /// When the connection was opened, if there is one.
    pub opened: Option<Instant>,
    /// `None` except on HTTP, and at `accept`.
    pub request: Option<&'a Parts>,
    pub command: Option<&'a Command<'a>>,
    pub route: &'a str,
    pub path: &'a [u8],
    /// The path with its percent escapes decoded, where it has any.
    pub decoded_path: Option<Vec<u8>>,
    /// The start of a request's body or of a TCP turn, where a rule has needed it.
    pub body: Option<&'a [u8]>,
}

/// What a database or a name server is asked.
#[derive(Default)]
pub struct Command<'a> {
    pub sql: Option<&'a Sql<'a>>,
    pub database: &'a [u8],
    pub user: &'a [u8],
    /// A Redis command or a DNS record's type, in upper case.
    pub name: &'a [u8],
    pub keys: &'a [&'a [u8]],
    /// The name in a DNS query, in lower case.
    pub host: &'a [u8],
}

impl<'a> Traffic<'a> {
    pub fn connection(client: IpAddr) -> Self {
        let (caller, opened, request, command, route, path, decoded_path, body) = Default::default();
        Traffic { protocol: Protocol::Tcp, client, caller, opened, request, command, route, path, decoded_path, body }
    }

    pub fn request(client: IpAddr, request: &'a Parts) -> Self {
        Traffic::connection(client).with_request(request)
    }

    pub fn with_request(self, request: &'a Parts) -> Self {
        let path = request.uri.path().as_bytes();
        let decoded_path = path.contains(&b'%').then(|| percent_encoding::percent_decode(path).collect());
        Traffic { protocol: Protocol::Http, request: Some(request), path, decoded_path, ..self }
    }

    pub fn with_command(self, protocol: Protocol, command: &'a Command<'a>) -> Self {
        Traffic { protocol, command: Some(command), ..self }
    }

    pub fn by(self, caller: Option<&'a Caller>) -> Self {
        Traffic { caller, ..self }
    }

    pub fn on_route(self, route: &'a str) -> Self {
        Traffic { route, ..self }
    }
}

impl Command<'_> {
    /// What may be shown of it, which is no literal, key or value.
    pub fn describe(&self) -> String {
        let words = [self.name, self.host].map(String::from_utf8_lossy).join(" ");
        self.sql.map_or_else(|| words.trim().to_owned(), Sql::masked)
    }
}
