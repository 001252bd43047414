//! The program's sockets that were steered, so that it can be told their real peers.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

/// A program may ask about a socket after tarpit has closed its own end, so this many are remembered beyond that.
const REMEMBERED: u64 = 8_192;

/// Lives for as long as tarpit has the connection. It holds a clone of the count of open connections.
pub type Token = Arc<Arc<()>>;

#[derive(Default)]
pub struct Steered {
    by_inode: HashMap<u64, Socket>,
    clock: u64,
    size_after_sweep: usize,
}

struct Socket {
    real_peer: SocketAddr,
    steered_to: SocketAddr,
    token: Weak<Arc<()>>,
    last_used: u64,
}

impl Steered {
    pub fn insert(&mut self, inode: u64, real_peer: SocketAddr, steered_to: SocketAddr, token: Weak<Arc<()>>) {
        self.clock += 1;
        self.by_inode.insert(inode, Socket { real_peer, steered_to, token, last_used: self.clock });
        if self.by_inode.len() > self.size_after_sweep + REMEMBERED as usize {
            let oldest = self.clock.saturating_sub(REMEMBERED);
            self.by_inode.retain(|_, socket| socket.last_used > oldest || socket.token.strong_count() > 0);
            self.size_after_sweep = self.by_inode.len();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_inode.is_empty()
    }

    pub fn real_peer(&mut self, inode: u64) -> Option<SocketAddr> {
        let socket = self.by_inode.get_mut(&inode)?;
        socket.last_used = self.clock;
        Some(socket.real_peer)
    }

    /// Where a socket was sent whose connection to `real_peer` is under way or open.
    pub fn open_toward(&self, inode: u64, real_peer: SocketAddr) -> Option<SocketAddr> {
        let is_open = |socket: &&Socket| socket.real_peer == real_peer && socket.token.strong_count() > 0;
        self.by_inode.get(&inode).filter(is_open).map(|socket| socket.steered_to)
    }
}

#[test]
fn an_open_connection_is_never_forgotten_and_closed_ones_are() {
    let (mut steered, address, token) = (Steered::default(), "10.0.0.1:1".parse().unwrap(), Token::default());
    steered.insert(0, address, address, Arc::downgrade(&token));
    (1..100_000).for_each(|inode| steered.insert(inode, address, address, Weak::new()));
    assert_eq!(
        (steered.real_peer(0), steered.real_peer(1), steered.open_toward(99_999, address)),
        (Some(address), None, None)
    );
    assert!(steered.by_inode.len() < 20_000);
}
