//! Connects that must not complete yet: during a blackhole, or while the real server's queue is full.
//!
//! They are steered to a listener that ignores them. The program's kernel repeats them, so they get through or are
//! refused later, and the program's own connect timeout works as it does alone.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::arrivals::{Arrivals, Expected};
use crate::intercept::interceptor::Interceptor;
use crate::net::{self, Acceptor, Dialling, Mode, Port, SocketState};
use crate::relay::Destination;
use crate::spec::Outage;

const LOOK_INTERVAL: Duration = Duration::from_millis(20);
/// How often the kernel is asked whether any connect is still waiting.
const CENSUS_INTERVAL: Duration = Duration::from_millis(250);
/// Where the kernel does not say, a connect is taken to last this long, as it does by Linux's defaults.
const LONGEST_CONNECT: Duration = Duration::from_secs(135);

/// The stalls of one real address.
#[derive(Default)]
pub struct Stalls(Mutex<State>);

#[derive(Default)]
struct State {
    /// The one that ignores connects now.
    current: Option<(SocketAddr, Arc<Arrivals>)>,
    /// Ports stay ours, since a program may have their addresses in its memory.
    spare: Vec<Acceptor>,
}

struct Stall {
    stalls: Arc<Stalls>,
    interceptor: Arc<Interceptor>,
    destination: Arc<Destination>,
    acceptor: Acceptor,
    arrivals: Arc<Arrivals>,
    /// The dial that is waiting for room at the real server.
    probe: Option<Dialling>,
}

impl Stalls {
    pub fn is_stalling(&self) -> bool {
        self.0.lock().current.is_some()
    }

    /// Returns where to steer the connect. `near` is an address at which to listen.
    pub fn join(
        self: &Arc<Self>,
        mut expected: Expected,
        near: SocketAddr,
        interceptor: &Arc<Interceptor>,
    ) -> io::Result<SocketAddr> {
        let (mut state, probe) = (self.0.lock(), expected.dialling.take());
        if let Some((address, arrivals)) = &state.current {
            arrivals.expect(expected);
            return Ok(*address);
        }
        let mut acceptor =
            state.spare.pop().map_or_else(|| Acceptor::refusing(Port::listen((near.ip(), 0).into())?), Ok)?;
        acceptor.set_mode(Mode::Ignore)?;
        let (address, arrivals) = (acceptor.address(), Arc::new(Arrivals::default()));
        let destination = interceptor.destination_of(expected.claim.as_deref()).clone();
        arrivals.expect(expected);
        state.current = Some((address, arrivals.clone()));
        let stall =
            Stall { stalls: self.clone(), interceptor: interceptor.clone(), destination, acceptor, arrivals, probe };
        interceptor.workers.on_next(move || drop(tokio::task::spawn_local(stall.run())));
        Ok(address)
    }
}

impl Stall {
    async fn run(mut self) {
        let served = self.serve().await.and_then(|()| self.acceptor.set_mode(Mode::Refuse));
        self.stop_taking_connects(Duration::ZERO);
        self.stalls.0.lock().spare.extend(served.map(|()| self.acceptor));
    }

    /// Resolves once no connect is waiting any more.
    async fn serve(&mut self) -> io::Result<()> {
        let (mut is_refused, mut last_census) = (false, Instant::now());
        loop {
            let dialled = self.probe.as_ref().map_or(Some(Ok(())), |probe| probe.outcome(Duration::ZERO));
            is_refused |= matches!(dialled, Some(Err(_)));
            let mode = match (self.destination.outage(), dialled) {
                (Some(Outage::Blackhole), _) => Mode::Ignore,
                (Some(Outage::Refuse), _) => Mode::Refuse,
                _ if is_refused => Mode::Refuse,
                (_, None) => Mode::Ignore,
                (_, Some(_)) => Mode::Accept,
            };
            if mode != Mode::Ignore {
                self.stop_taking_connects(Duration::ZERO);
            }
            let is_over = last_census.elapsed() >= CENSUS_INTERVAL && {
                last_census = Instant::now();
                !self.is_awaited() && self.stop_taking_connects(CENSUS_INTERVAL)
            };
            self.acceptor.set_mode(mode)?;
            // This comes after the census, so that a connect which has just got through is not left in the queue.
            while let Ok(Ok(accepted)) =
                tokio::time::timeout(LOOK_INTERVAL, self.acceptor.accept(&self.destination.descriptors)).await
            {
                if let Some(expected) = self.arrivals.take(&accepted) {
                    Expected { dialling: self.probe.take(), ..expected }.serve(accepted, &self.interceptor);
                }
            }
            if is_over {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn is_awaited(&self) -> bool {
        net::sockets_toward(self.acceptor.address(), SocketState::Connecting)
            .map_or_else(|_| self.arrivals.quiet_time() < LONGEST_CONNECT, |sockets| !sockets.is_empty())
    }

    /// Does nothing, and returns false, if a connect was steered here within `quiet`. That one may not have begun yet.
    fn stop_taking_connects(&self, quiet: Duration) -> bool {
        let mut state = self.stalls.0.lock();
        let is_quiet = self.arrivals.quiet_time() >= quiet;
        state.current.take_if(|(address, _)| is_quiet && *address == self.acceptor.address());
        is_quiet
    }
}
