//! The connects that were steered to one listener and have yet to arrive there.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::steered::Token;
use crate::intercept::connection::Intercepted;
use crate::intercept::interceptor::Interceptor;
use crate::intercept::table::Claim;
use crate::net::{Accepted, Caller, DialError, Dialling, Endpoint, Socket};
use crate::relay::Dial;

/// As many as a listener's queue can hold.
const MAX_EXPECTED: usize = 65_536;

pub struct Expected {
    pub inode: u64,
    pub target: SocketAddr,
    pub source: Option<IpAddr>,
    pub caller: Arc<Caller>,
    pub claim: Option<Arc<Claim>>,
    /// The upstream connection, unless a fault comes before that.
    pub dialling: Option<Dialling>,
    pub token: Token,
    /// To be set if the dial fails.
    pub has_failed: Arc<AtomicBool>,
    pub since: Instant,
}

#[derive(Default)]
pub struct Arrivals(Mutex<VecDeque<Expected>>);

impl Arrivals {
    pub fn expect(&self, expected: Expected) {
        let mut queue = self.0.lock();
        if queue.len() == MAX_EXPECTED {
            queue.pop_front();
        }
        queue.push_back(expected);
    }

    pub fn cancel(&self, inode: u64) -> Option<()> {
        let mut queue = self.0.lock();
        let at = queue.iter().rposition(|expected| expected.inode == inode)?;
        queue.remove(at).map(drop)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// How long ago the latest was steered.
    pub fn quiet_time(&self) -> Duration {
        self.0.lock().back().map_or(Duration::MAX, |latest| latest.since.elapsed())
    }

    pub fn expire(&self, age: Duration) {
        self.0.lock().retain(|expected| expected.since.elapsed() < age);
    }

    /// `None` for a connection that nobody steered here. The kernel is asked whose it is only if that matters.
    pub fn take(&self, accepted: &Accepted) -> Option<Expected> {
        let mut queue = self.0.lock();
        let likeness = |one: &Expected| {
            (Arc::as_ptr(&one.caller), one.claim.as_ref().map(Arc::as_ptr), one.source, one.dialling.is_some())
        };
        let first = likeness(queue.front()?);
        let inode =
            queue.iter().take(64).any(|other| likeness(other) != first).then(|| accepted.inode_of_peer()).flatten();
        let at = inode.and_then(|inode| queue.iter().position(|expected| expected.inode == inode));
        queue.remove(at.unwrap_or(0))
    }
}

impl Expected {
    /// Runs the connection on the next worker.
    pub fn serve(self, accepted: Accepted, interceptor: &Arc<Interceptor>) {
        let for_worker = interceptor.clone();
        interceptor.workers.on_next(move || {
            let (Expected { target, source, caller, claim, dialling, token, has_failed, .. }, peer) =
                (self, accepted.peer);
            let Ok(socket) = accepted.into_socket() else { return };
            let (endpoint, addresses) = (Endpoint::from(target), Ok(vec![target]));
            let intercepted = Intercepted {
                interceptor: for_worker,
                socket,
                peer,
                caller,
                endpoint,
                addresses,
                claim,
                source,
                address_to_name: Some(target),
            };
            let dial: Dial = match dialling {
                Some(dialling) => Box::pin(async move {
                    Socket::dialled(dialling)
                        .await
                        .inspect_err(|_| has_failed.store(true, Relaxed))
                        .map_err(DialError::Connect)
                }),
                None => intercepted.dial(),
            };
            tokio::task::spawn_local(async move {
                intercepted.serve(Some(dial)).await;
                drop(token);
            });
        });
    }
}
