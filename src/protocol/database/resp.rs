//! The elements of Redis's wire format, RESP2 and RESP3.

use super::dialect::{MAX_VIEW, Stop};

/// The start of a value.
pub struct Element {
    /// The bytes of the element itself, with a string's content.
    pub length: usize,

    /// How many values follow that belong to it.
    pub children: u64,
}

const MALFORMED: Stop = Stop::Unknown("it is not RESP that tarpit knows");
/// Far above what Redis takes, and far below what could overflow.
const MAX_DIGITS: usize = 12;

#[inline]
pub fn element(bytes: &[u8]) -> Result<Element, Stop> {
    let kind = *bytes.first().ok_or(Stop::Incomplete)?;
    if matches!(kind, b'+' | b'-' | b':' | b'_' | b'#' | b',' | b'(') {
        return line(bytes).map(|line| Element { length: line.len(), children: 0 });
    }
    let (count, head) = count(bytes)?;
    let (content, children) = match (kind, count) {
        (b'$' | b'*', None) => (0, 0),
        (b'$' | b'!' | b'=', Some(size)) => (size as usize + 2, 0),
        (b'*' | b'~' | b'>', Some(count)) => (0, count),
        (b'%', Some(count)) => (0, 2 * count),
        // An attribute stands before the value that it is about.
        (b'|', Some(count)) => (0, 2 * count + 1),
        _ => return Err(MALFORMED),
    };
    Ok(Element { length: head + content, children })
}

/// Takes a whole bulk string from the front.
#[inline]
pub fn take_bulk<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let (b'$', (Some(size), head)) = (*bytes.first().ok_or(Stop::Incomplete)?, count(bytes)?) else {
        return Err(MALFORMED);
    };
    let whole = bytes.split_off(..head + size as usize + 2).ok_or(Stop::Incomplete)?;
    Ok(&whole[head..head + size as usize])
}

/// With its line feed.
pub fn line(bytes: &[u8]) -> Result<&[u8], Stop> {
    let too_long = if bytes.len() < MAX_VIEW { Stop::Incomplete } else { MALFORMED };
    memchr::memchr(b'\n', bytes).map(|at| &bytes[..=at]).ok_or(too_long)
}

/// The number after the type, or `None` for -1, and the length of its line.
#[inline]
fn count(bytes: &[u8]) -> Result<(Option<u64>, usize), Stop> {
    let (mut number, mut at) = (0, 1);
    while let Some(digit @ b'0'..=b'9') = bytes.get(at).filter(|_| at <= MAX_DIGITS) {
        (number, at) = (number * 10 + u64::from(digit - b'0'), at + 1);
    }
    match &bytes[at..] {
        [b'\r', b'\n', ..] if at > 1 => Ok((Some(number), at + 2)),
        [b'-', b'1', b'\r', b'\n', ..] if at == 1 => Ok((None, 5)),
        rest if b"\r\n".starts_with(rest) || b"-1\r\n".starts_with(rest) => Err(Stop::Incomplete),
        _ => Err(MALFORMED),
    }
}
