//! Drives each dialect with any bytes, as the relay would.

use super::dialect::{Dialect, MAX_VIEW, ReplyRole, RequestRole, Stop};
use super::{mysql, postgres, redis};
use crate::spec::{ServerError, Sql};

/// Each piece of `script` is a byte that says who sends it and whether an error is injected, a length, and the bytes.
pub fn run(script: &[u8]) {
    let greeting =
        [&b"\x0a8\0"[..], &[0xff; 13], &[0x0f, 0xff], &[0; 3], &[0xff, script.first().map_or(0, |byte| byte & 0x09)]]
            .concat();
    drive(postgres::Postgres::new(true), "40001", script);
    mysql::Mysql::new(&greeting).into_iter().for_each(|dialect| drive(dialect, "1213", script));
    drive(redis::Redis::default(), "OOM", script);
}

fn drive<D: Dialect>(mut dialect: D, error: &str, mut script: &[u8]) {
    let (mut inputs, mut skipped, mut open) = ([Vec::new(), Vec::new()], [0_u64; 2], 0_u64);
    while let Some(&[flags, length]) = script.split_off(..2) {
        let side = usize::from(flags & 1);
        let input = &mut inputs[side];
        input.extend(script.split_off(..script.len().min(length.into())).unwrap_or_default());
        loop {
            let passing = skipped[side].min(input.len() as u64);
            input.drain(..passing as usize);
            skipped[side] -= passing;
            if input.is_empty() {
                break;
            }
            let read = match side {
                0 => dialect.read_request(input).map(|request| {
                    if let RequestRole::Begins { .. } = request.role {
                        open += 1;
                        let commits = dialect
                            .describe(input, |command| (command.describe(), command.sql.is_some_and(Sql::commits)).1);
                        ServerError::read(error, D::PROTOCOL)
                            .iter()
                            .filter(|_| flags & 6 == 6)
                            .for_each(|error| drop(dialect.inject(error, commits)));
                    }
                    assert!(request.length > 0);
                    request.length
                }),
                _ => dialect.read_reply(input).map(|reply| {
                    let ends = matches!(reply.role, ReplyRole::Ends(_) | ReplyRole::Closes(_));
                    assert!(reply.length > 0 || ends);
                    open = open.checked_sub(ends.into()).expect("no more exchanges end than began");
                    reply.length
                }),
            };
            match read {
                Ok(length) => skipped[side] = length,
                Err(Stop::Incomplete) => break assert!(input.len() < MAX_VIEW),
                Err(Stop::Unknown(_)) => return,
            }
        }
    }
}

#[test]
fn damaged_conversations_never_panic_or_end_an_exchange_twice() {
    use rand::prelude::*;
    let login = [&b"\x25\0\0\x01\x08\x02\0\0"[..], &[0; 28], b"u\0\0d\0"].concat();
    let openings: [&[u8]; 3] = [b"\0\0\0\x10\0\x03\0\0user\0u\0\0", &login, b"PING\r\n"];
    let pieces: [[&[&[u8]]; 2]; 3] = [
        [
            &[
                b"Q\0\0\0\x0bCOMMIT\0",
                b"P\0\0\0\x0dend\0end\0\0",
                b"B\0\0\0\x09\0end\0",
                b"E\0\0\0\x09\0\0\0\0\0",
                b"S\0\0\0\x04",
                b"c\0\0\0\x04",
            ],
            &[
                b"Z\0\0\0\x05I",
                b"1\0\0\0\x04",
                b"C\0\0\0\x04",
                b"E\0\0\0\x0cC40001\0\0",
                b"G\0\0\0\x04",
                b"R\0\0\0\x08\0\0\0\x0a",
            ],
        ],
        [
            &[
                b"\x07\0\0\0\x03commit",
                b"\x02\0\0\0\x16?",
                b"\x05\0\0\0\x17\x01\0\0\0",
                b"\x01\0\0\0\x0e",
                b"\0\0\0\x02",
            ],
            &[
                b"\x07\0\0\x01\0\0\0\x02\0\0\0",
                b"\x01\0\0\x01\x01",
                b"\x05\0\0\x02\xfe\0\0\x08\0",
                b"\x03\0\0\x01\xff\xbd\x04",
                b"\x01\0\0\x01\xfb",
            ],
        ],
        [
            &[
                b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n",
                b"subscribe a 'b'\n",
                b"EXEC\r\n",
                b"XREAD BLOCK 0 STREAMS\n",
                b"EVAL x 9\n",
            ],
            &[
                b"+OK\r\n",
                b"-ERR\r\n",
                b"*3\r\n$9\r\nsubscribe\r\n$1\r\na\r\n:1\r\n",
                b">2\r\n$7\r\nmessage\r\n_\r\n",
                b"%1\r\n",
                b"$-1\r\n",
            ],
        ],
    ];
    let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1);
    for round in 0..30_000 {
        let mut script = [&[rng.random::<u8>() & !1, openings[round % 3].len() as u8], openings[round % 3]].concat();
        for _ in 0..rng.random_range(1..20) {
            let flags: u8 = rng.random();
            let piece = pieces[round % 3][usize::from(flags & 1)].choose(&mut rng).unwrap();
            script.extend([&[flags, piece.len() as u8], *piece].concat());
        }
        if rng.random() {
            *script.choose_mut(&mut rng).unwrap() = rng.random();
        }
        run(&script);
    }
}
