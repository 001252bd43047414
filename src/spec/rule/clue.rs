//! What a matcher needs of the traffic, in a form that an index can look up.

use std::net::IpAddr;

use http::HeaderName;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Field {
    Path,
    Host,
    Method,
    Route,
    Sql,
    /// A Redis command, or a DNS record's type.
    Name,
    Key,
    /// The client's address, as octets.
    Client,
    Header(HeaderName),
    Query(String),
}

/// Something that a field must have for a condition to hold.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Clue {
    Beginning(Vec<u8>),
    /// A substring of the field.
    Piece(Vec<u8>),
    Regex(String),
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
