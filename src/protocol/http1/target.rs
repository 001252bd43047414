//! Escapes the few bytes of a request's target that clients send as they are, and that hyper would refuse.

/// Where in a request the next bytes from the caller lie.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Position {
    Start,
    Path,
    Query,
    #[default]
    Elsewhere,
}

/// Moves `position` past `bytes`. Returns what has to take their place, if anything.
pub fn escape(position: &mut Position, bytes: &[u8]) -> Option<Vec<u8>> {
    let start = match position {
        Position::Elsewhere => return None,
        Position::Start => {
            let method = bytes.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
            *position = Position::Elsewhere;
            bytes[method..]
                .strip_prefix(b" ")
                .filter(|rest| method > 0 && (rest.starts_with(b"/") || rest.starts_with(b"http")))?;
            *position = Position::Path;
            method + 1
        }
        Position::Path | Position::Query => 0,
    };
    let end = bytes[start..].iter().position(|byte| *byte <= b' ').map_or(bytes.len(), |length| start + length);
    let (target, mut escaped, mut copied) = (&bytes[start..end], Vec::new(), 0);
    let is_utf8 = str::from_utf8(target).is_ok();
    for (at, byte) in (start..).zip(target) {
        match (byte, *position) {
            (b'?', _) => *position = Position::Query,
            (0x80.., _) if is_utf8 => {}
            (b'<' | b'>' | 0x80.., _) | (b'`', Position::Path) | (b'"', Position::Query) => {
                escaped.extend([&bytes[copied..at], percent_encoding::percent_encode_byte(*byte).as_bytes()].concat());
                copied = at + 1;
            }
            _ => {}
        }
    }
    if end < bytes.len() {
        *position = Position::Elsewhere;
    }
    (copied > 0).then(|| [&escaped, &bytes[copied..]].concat())
}

#[test]
fn only_the_target_is_escaped_however_the_reads_fall() {
    let request = b"GET /\"`<?q=\"`>\xe9 HTTP/1.1\r\nA: \"<\"\r\n\r\nGET /< ";
    for cut in 5..request.len() {
        let mut position = Position::Start;
        let pieces =
            <[&[u8]; 2]>::from(request.split_at(cut)).map(|piece| escape(&mut position, piece).unwrap_or(piece.into()));
        assert_eq!(pieces.concat(), b"GET /\"%60%3C?q=%22`%3E%E9 HTTP/1.1\r\nA: \"<\"\r\n\r\nGET /< ");
    }
    assert_eq!(escape(&mut Position::Start, "GET /é?é HTTP/1.1".as_bytes()), None);
}
