//! The ports on which this process listens. A connection to one of them is never intercepted or relayed.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use parking_lot::Mutex;

use super::address::reaches;

static OWN: Mutex<BTreeMap<u16, Vec<SocketAddr>>> = Mutex::new(BTreeMap::new());

/// Keeps an address on the list.
pub struct OwnPort(SocketAddr);

impl OwnPort {
    pub fn new(address: SocketAddr) -> OwnPort {
        OWN.lock().entry(address.port()).or_default().push(address);
        OwnPort(address)
    }
}

impl Drop for OwnPort {
    fn drop(&mut self) {
        let mut own = OWN.lock();
        let on_port = own.entry(self.0.port()).or_default();
        on_port.extract_if(.., |address| *address == self.0).next();
        if on_port.is_empty() {
            own.remove(&self.0.port());
        }
    }
}

pub fn is_own(target: SocketAddr) -> bool {
    OWN.lock().get(&target.port()).is_some_and(|own| own.iter().any(|listener| reaches(target, *listener)))
}
