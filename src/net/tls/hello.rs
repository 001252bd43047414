//! What a caller asks for in its ClientHello.

use rustls::server::Acceptor;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hello {
    pub name: Option<String>,
    /// What it offers by ALPN.
    pub protocols: Vec<Vec<u8>>,
}

impl Hello {
    /// `None` if more bytes are needed. A hello that rustls refuses asks for nothing.
    pub fn read(mut bytes: &[u8]) -> Option<Hello> {
        let mut acceptor = Acceptor::default();
        while !bytes.is_empty() {
            match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
                Some(Some(accepted)) => {
                    let hello = accepted.client_hello();
                    let protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
                    return Some(Hello { name: hello.server_name().map(str::to_ascii_lowercase), protocols });
                }
                Some(None) => {}
                None => return Some(Hello::default()),
            }
        }
        None
    }
}
