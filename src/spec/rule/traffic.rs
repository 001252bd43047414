//! What a rule can see of an exchange.

use crate::net::Caller;
use std::net::IpAddr;

use http::request::Parts;

pub struct Traffic<'a> {
    pub client: IpAddr,
    /// The program behind an intercepted connection.
    pub caller: Option<&'a Caller>,
    /// `None` on TCP, and at `accept`.
    pub request: Option<&'a Parts>,
    pub route: &'a str,
    pub path: &'a [u8],
    /// The path with its percent escapes decoded, where it has any.
    pub decoded_path: Option<Vec<u8>>,
}

impl<'a> Traffic<'a> {
    pub fn connection(client: IpAddr) -> Self {
        Traffic { client, caller: None, request: None, route: "", path: b"", decoded_path: None }
    }

    pub fn request(client: IpAddr, request: &'a Parts) -> Self {
        let path = request.uri.path().as_bytes();
        let decoded_path = path.contains(&b'%').then(|| percent_encoding::percent_decode(path).collect());
        Traffic { client, caller: None, request: Some(request), route: "", path, decoded_path }
    }

    pub fn by(self, caller: Option<&'a Caller>) -> Self {
        Traffic { caller, ..self }
    }

    pub fn on_route(self, route: &'a str) -> Self {
        Traffic { route, ..self }
    }
}
