//! Cancel requests, which come on a connection of their own. The server cannot cancel a statement that a `delay` is
//! keeping from it, so tarpit does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

/// The statements that are being held, by their connection's key.
static HELD: Mutex<BTreeMap<Vec<u8>, Arc<Signal>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Signal {
    is_set: AtomicBool,
    waker: AtomicWaker,
}

/// A statement can be cancelled for as long as this lives.
pub struct Cancellable(Vec<u8>, Arc<Signal>);

impl Cancellable {
    pub fn new(key: &[u8]) -> Cancellable {
        let signal = Arc::<Signal>::default();
        HELD.lock().insert(key.into(), signal.clone());
        Cancellable(key.into(), signal)
    }

    pub fn is_cancelled(&self, waker: &Waker) -> bool {
        self.1.waker.register(waker);
        self.1.is_set.load(SeqCst)
    }
}

impl Drop for Cancellable {
    fn drop(&mut self) {
        HELD.lock().remove(&self.0);
    }
}

pub fn cancel(key: &[u8]) {
    if let Some(signal) = HELD.lock().get(key) {
        signal.is_set.store(true, SeqCst);
        signal.waker.wake();
    }
}
