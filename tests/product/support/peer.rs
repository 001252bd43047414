//! A blocking TCP peer that shows exactly which bytes came, and how the connection ended.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use super::{PATIENCE, ms};

pub struct Peer(BufReader<TcpStream>);

#[derive(Debug, PartialEq)]
pub enum Ended {
    Fin,
    Reset,
}

#[derive(Debug)]
pub struct Message {
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    /// A request's target or a response's status.
    pub fn word(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        fields.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

impl Peer {
    pub fn connect(address: SocketAddr) -> Peer {
        Peer::new(TcpStream::connect_timeout(&address, PATIENCE).unwrap())
    }

    pub fn new(stream: TcpStream) -> Peer {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Peer(BufReader::new(stream))
    }

    pub fn stream(&self) -> TcpStream {
        self.0.get_ref().try_clone().unwrap()
    }

    /// A failure shows at the next read.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Peer {
        let _ = self.0.get_mut().write_all(bytes.as_ref());
        self
    }

    pub fn ask(&mut self, path: &str) -> &mut Peer {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"))
    }

    pub fn post(&mut self, path: &str, body: &[u8]) -> &mut Peer {
        self.send(format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len()))
            .send(body)
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Message {
        self.ask(path).message()
    }

    pub fn half_close(&mut self) -> &mut Peer {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
        self
    }

    pub fn reset(self) {
        socket2::SockRef::from(self.0.get_ref()).set_linger(Some(Duration::ZERO)).unwrap();
    }

    #[track_caller]
    pub fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) -> &mut Peer {
        assert_eq!(String::from_utf8_lossy(&self.take(text.len())), text);
        self
    }

    /// Sends `text` to an echo server and waits for it to come back.
    #[track_caller]
    pub fn echo(&mut self, text: &str) -> &mut Peer {
        self.send(text).expect(text)
    }

    pub fn head(&mut self) -> Option<Message> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            self.0.read_line(&mut head).ok().filter(|read| *read > 0)?;
        }
        Some(Message { head, body: Vec::new() })
    }

    /// `None` if the connection ends first.
    pub fn try_message(&mut self) -> Option<Message> {
        let mut message = self.head()?;
        let is_chunked = message.header("transfer-encoding").is_some();
        let mut length = message.header("content-length").map_or(0, |length| length.parse().unwrap());
        loop {
            if is_chunked {
                length = u64::from_str_radix(self.line()?.trim(), 16).unwrap();
            }
            (&mut self.0).take(length).read_to_end(&mut message.body).ok().filter(|read| *read as u64 == length)?;
            while is_chunked && self.line()? != "\r\n" {}
            if !is_chunked || length == 0 {
                return Some(message);
            }
        }
    }

    #[track_caller]
    pub fn message(&mut self) -> Message {
        self.try_message().expect("a whole message")
    }

    /// All that is still to come.
    #[track_caller]
    pub fn rest(&mut self) -> (Vec<u8>, Ended) {
        let mut bytes = Vec::new();
        let end = self.0.read_to_end(&mut bytes).map_err(|error| error.kind());
        match end {
            Ok(_) => (bytes, Ended::Fin),
            Err(ErrorKind::ConnectionReset) => (bytes, Ended::Reset),
            Err(other) => panic!("{other} after {} bytes", bytes.len()),
        }
    }

    /// Whether nothing arrives for a while, not even the end.
    pub fn is_silent(&mut self) -> bool {
        self.0.get_ref().set_read_timeout(Some(ms(150))).unwrap();
        let is_silent = self.0.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.0.get_ref().set_read_timeout(Some(PATIENCE)).unwrap();
        is_silent
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok().filter(|read| *read > 0).map(|_| line)
    }
}
