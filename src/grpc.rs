//! What tarpit knows of gRPC: which requests are calls, and their statuses.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, StatusCode};

pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// gRPC's status names, by number.
pub const STATUSES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub const CANCELLED: u8 = 1;
pub const UNKNOWN: u8 = 2;
pub const DEADLINE_EXCEEDED: u8 = 4;
const PERMISSION_DENIED: u8 = 7;
pub const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
pub const INTERNAL: u8 = 13;
pub const UNAVAILABLE: u8 = 14;
pub const DATA_LOSS: u8 = 15;
const UNAUTHENTICATED: u8 = 16;

/// gRPC-Web is left out: it frames its status differently.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    subtype.is_some_and(|rest| matches!(rest.first(), None | Some(b'+' | b';')))
}

/// A number without a name counts as UNKNOWN, as it does for a client, so traffic cannot invent series.
pub fn status_in(fields: &HeaderMap) -> Option<u8> {
    let number = fields.get(STATUS)?.to_str().ok()?.parse::<u8>().ok();
    Some(number.filter(|number| usize::from(*number) < STATUSES.len()).unwrap_or(UNKNOWN))
}

/// What a client makes of an HTTP status, by gRPC's own table. After a 200, the trailers will tell.
pub fn status_for(status: StatusCode) -> Option<u8> {
    Some(match status.as_u16() {
        200 => return None,
        400 => INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 => UNIMPLEMENTED,
        429 | 502..=504 => UNAVAILABLE,
        _ => UNKNOWN,
    })
}
