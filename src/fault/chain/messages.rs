//! Finds where the messages of a stream end, and writes one more.

use bytes::Bytes;

use crate::spec::{Framing, LastEvent};

/// A flag byte and a 32-bit length stand before each gRPC message.
const GRPC_PREFIX: usize = 5;
/// A WebSocket frame that closes the connection with 1011, an internal error.
const WEBSOCKET_CLOSE: [u8; 4] = [0x88, 2, 0x03, 0xf3];

#[derive(Clone, Default)]
pub(super) struct Messages {
    /// The start of the current frame or line.
    head: [u8; 14],
    head_length: usize,
    payload_left: u64,
    /// The current frame ends a message, or the current event has data.
    is_counted: bool,
    follows_return: bool,
}

impl Messages {
    /// Takes bytes up to the end of the current message. Returns how many, and whether that end was reached.
    pub fn take(&mut self, framing: Framing, data: &[u8]) -> (usize, bool) {
        match framing {
            Framing::Grpc | Framing::WebSocket => self.take_frames(framing, data),
            Framing::ServerSentEvents | Framing::Lines => self.take_lines(framing, data),
        }
    }

    fn take_frames(&mut self, framing: Framing, data: &[u8]) -> (usize, bool) {
        let mut at = 0;
        while at < data.len() {
            if self.payload_left == 0 {
                (self.head[self.head_length], self.head_length, at) = (data[at], self.head_length + 1, at + 1);
                let Some(frame) = frame(framing, &self.head[..self.head_length]) else { continue };
                ((self.payload_left, self.is_counted), self.head_length) = (frame, 0);
            }
            let passing = self.payload_left.min((data.len() - at) as u64);
            (self.payload_left, at) = (self.payload_left - passing, at + passing as usize);
            if self.payload_left == 0 && self.is_counted {
                return (at, true);
            }
        }
        (at, false)
    }

    /// An event ends with an empty line, and counts only if it has data. So a comment that keeps the stream alive does not.
    fn take_lines(&mut self, framing: Framing, data: &[u8]) -> (usize, bool) {
        for (at, &byte) in data.iter().enumerate() {
            match (byte, std::mem::replace(&mut self.follows_return, byte == b'\r')) {
                (b'\n', true) => {}
                (b'\n' | b'\r', _) => {
                    let line = &self.head[..std::mem::take(&mut self.head_length)];
                    self.is_counted |= line == b"data" || line.starts_with(b"data:");
                    let ends = if framing == Framing::Lines {
                        !line.is_empty()
                    } else {
                        line.is_empty() && std::mem::take(&mut self.is_counted)
                    };
                    if ends {
                        let has_line_feed = byte == b'\r' && data.get(at + 1) == Some(&b'\n');
                        self.follows_return &= !has_line_feed;
                        return (at + 1 + usize::from(has_line_feed), true);
                    }
                }
                _ if self.head_length < self.head.len() => {
                    (self.head[self.head_length], self.head_length) = (byte, self.head_length + 1)
                }
                _ => {}
            }
        }
        (data.len(), false)
    }
}

/// The length of a frame's payload and whether it ends a message, once `head` is whole.
fn frame(framing: Framing, head: &[u8]) -> Option<(u64, bool)> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
    if framing == Framing::Grpc {
        return (head.len() == GRPC_PREFIX).then(|| (number(&head[1..]), true));
    }
    let [first, second, rest @ ..] = head else { return None };
    let (size, mask) =
        ([0, 2, 8][usize::from((second & 0x7f).saturating_sub(125))], if second & 0x80 == 0 { 0 } else { 4 });
    let (is_final, is_control) = (first & 0x80 != 0, first & 0x08 != 0);
    (rest.len() == size + mask)
        .then(|| (if size == 0 { u64::from(second & 0x7f) } else { number(&rest[..size]) }, is_final && !is_control))
}

pub(super) fn encode(LastEvent { name, data }: &LastEvent, framing: Framing) -> Bytes {
    match framing {
        Framing::ServerSentEvents if data.starts_with("data:") || data.starts_with("event:") => {
            format!("{}\n\n", data.trim_end()).into()
        }
        Framing::ServerSentEvents => {
            let lines = data.trim_end().split('\n').map(|line| format!("data: {}\n", line.trim_end_matches('\r')));
            (name.iter().map(|name| format!("event: {name}\n")).chain(lines).collect::<String>() + "\n").into()
        }
        Framing::WebSocket => {
            let length = match data.len() {
                short @ ..126 => vec![short as u8],
                medium @ ..65_536 => [&[126][..], &(medium as u16).to_be_bytes()].concat(),
                long => [&[127][..], &(long as u64).to_be_bytes()].concat(),
            };
            [&[0x81][..], &length, data.as_bytes(), &WEBSOCKET_CLOSE].concat().into()
        }
        Framing::Lines | Framing::Grpc => format!("{}\n", data.trim_end()).into(),
    }
}

#[test]
fn messages_end_in_the_same_places_however_the_stream_is_cut() {
    let long = [&[0x82, 0xfe, 1, 0, 9, 9, 9, 9][..], &[7; 256]].concat();
    let streams: [(Framing, [&[u8]; 2]); 4] = [
        (Framing::ServerSentEvents, [b": ping\n\nevent: a\ndata: 1\n\n", b"retry: 5\n\ndata\r\r"]),
        (Framing::Lines, [b"{}\n", b"\n{\"a\": 1}\n"]),
        (Framing::WebSocket, [b"\x01\x01a\x89\x00\x80\x01b", &long]),
        (Framing::Grpc, [b"\0\0\0\0\0", b"\0\0\0\0\x02ab"]),
    ];
    for (framing, [first, second]) in streams {
        for piece in 1..20 {
            let (mut messages, mut ends, mut offset) = (Messages::default(), Vec::new(), 0);
            for mut data in [first, second].concat().chunks(piece) {
                while !data.is_empty() {
                    let (taken, has_ended) = messages.take(framing, data);
                    (data, offset) = (&data[taken..], offset + taken);
                    ends.extend(has_ended.then_some(offset));
                }
            }
            assert_eq!(ends, [first.len(), first.len() + second.len()], "{framing:?} in pieces of {piece}");
        }
    }
}
