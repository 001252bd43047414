//! Which program a thread belongs to, and what that program is called.
//!
//! A program that listens, or that has a listening socket or a parent that does, is the service at that address. Any
//! other goes by the name of its executable.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::net::trap::processes;
use crate::net::{self, Caller, SocketState};

/// The kernel does not give a thread's number out again as soon as this.
const THREAD_MEMORY: Duration = Duration::from_secs(1);
/// A socket that the kernel has not listed by then was closed at once, as by a search for a free port.
const LISTING_TIME: Duration = Duration::from_secs(1);
/// With this many calls, a port has shown that it is the service's.
const ENOUGH_CALLS: usize = 20;
const MAX_ANCESTORS: usize = 64;

/// Gives the names of the service at an address.
pub type NameService<'a> = &'a dyn Fn(SocketAddr) -> Vec<String>;

pub struct Program {
    pub id: i32,
    pub executable: String,

    pub caller: Arc<Caller>,
    started: u64,
    parent: Option<Arc<Program>>,
    listeners: Mutex<Vec<Arc<Mutex<Listener>>>>,
}

#[derive(Clone)]
pub struct Thread {
    pub program: Arc<Program>,
    pub has_own_network: bool,
}

struct Listener {
    since: Instant,
    address: Option<SocketAddr>,
    is_open: bool,
    /// The most connections to it that were seen at once, with those that had just closed.
    calls: usize,
}

#[derive(Default)]
pub struct Programs(Mutex<State>);

#[derive(Default)]
struct State {
    threads: HashMap<i32, (Thread, Instant)>,
    programs: HashMap<i32, Arc<Program>>,
    size_after_sweep: usize,
    /// By inode, until they close.
    listeners: HashMap<u64, Arc<Mutex<Listener>>>,
    has_new_listener: bool,
    next_census: Option<Instant>,
}

impl Programs {
    pub fn thread(&self, id: i32, name_service: NameService) -> Option<Thread> {
        let mut state = self.0.lock();
        if let Some((thread, _)) = state.threads.get(&id).filter(|(_, seen)| seen.elapsed() < THREAD_MEMORY) {
            return Some(thread.clone());
        }
        let program = state.program(processes::process_of(id)?, MAX_ANCESTORS, name_service)?;
        let thread = Thread { program, has_own_network: processes::has_own_network(id) };
        state.threads.insert(id, (thread.clone(), Instant::now()));
        Some(thread)
    }

    pub fn note_listen(&self, program: &Program, inode: u64) {
        let mut state = self.0.lock();
        let new = || Arc::new(Mutex::new(Listener { since: Instant::now(), address: None, is_open: true, calls: 0 }));
        let listener = state.listeners.entry(inode).or_insert_with(new).clone();
        let mut own = program.listeners.lock();
        own.retain(|known| !Arc::ptr_eq(known, &listener) && known.lock().is_open);
        own.push(listener);
        (state.has_new_listener, state.next_census) = (true, None);
    }

    /// Makes sure that a program which has just begun to listen has its name.
    pub fn name_new_services(&self, name_service: NameService) {
        let mut state = self.0.lock();
        if std::mem::take(&mut state.has_new_listener) {
            state.list_listeners();
            state.rename(name_service);
        }
    }

    pub fn keep_house(&self, name_service: NameService) {
        let mut state = self.0.lock();
        state.threads.retain(|_, (_, seen)| seen.elapsed() < THREAD_MEMORY);
        if state.programs.len() > 2 * state.size_after_sweep + 256 {
            state
                .programs
                .retain(|id, program| processes::status(*id).is_some_and(|now| now.started == program.started));
            state.size_after_sweep = state.programs.len();
        }
        let is_unlisted = state.listeners.values().any(|listener| listener.lock().address.is_none());
        let undecided = state.programs.values().filter_map(|program| program.undecided_for()).min();
        let undecided = undecided.filter(|_| state.next_census.is_none_or(|due| due <= Instant::now()));
        if let Some(time) = undecided {
            state.next_census = Some(Instant::now() + (time / 20).min(Duration::from_secs(10)));
            // On a busy machine this takes long, and connects must not wait for it.
            let sockets = parking_lot::MutexGuard::unlocked(&mut state, || {
                net::list_sockets(&[SocketState::Open, SocketState::TimeWait])
            });
            state.count_calls(&sockets.unwrap_or_default());
        }
        if is_unlisted || undecided.is_some() {
            state.list_listeners();
            state.rename(name_service);
        }
    }
}

impl State {
    fn program(&mut self, id: i32, ancestors: usize, name_service: NameService) -> Option<Arc<Program>> {
        let status = processes::status(id)?;
        let is_same = |known: &&Arc<Program>| known.started == status.started && known.executable == status.name;
        if let Some(known) = self.programs.get(&id).filter(is_same) {
            return Some(known.clone());
        }
        let has_parent = ancestors > 0 && status.parent > 1 && status.parent as u32 != std::process::id();
        let sockets = (!self.listeners.is_empty()).then(|| processes::sockets(id)).into_iter().flatten();
        let program = Arc::new(Program {
            id,
            listeners: sockets.filter_map(|inode| self.listeners.get(&inode).cloned()).collect::<Vec<_>>().into(),
            parent: has_parent.then(|| self.program(status.parent, ancestors - 1, name_service)).flatten(),
            caller: Caller::new(Vec::new()),
            started: status.started,
            executable: status.name,
        });
        program.rename(name_service);
        self.programs.insert(id, program.clone());
        Some(program)
    }

    fn list_listeners(&mut self) {
        let rows = net::list_sockets(&[SocketState::Listening]).unwrap_or_default();
        let addresses: HashMap<_, _> = rows.iter().map(|row| (u64::from(row.inode), row.local)).collect();
        self.listeners.retain(|inode, listener| {
            let mut listener = listener.lock();
            listener.is_open = addresses.contains_key(inode)
                || (listener.address.is_none() && listener.since.elapsed() < LISTING_TIME);
            listener.address = addresses.get(inode).copied().or(listener.address);
            listener.is_open
        });
    }

    fn count_calls(&self, sockets: &[net::SocketRow]) {
        let mut by_port = HashMap::<u16, usize>::new();
        for row in sockets {
            let is_within_machine = row.local.ip() == row.remote.ip();
            let ports = [Some(row.local.port()), is_within_machine.then_some(row.remote.port())];
            ports.into_iter().flatten().for_each(|port| *by_port.entry(port).or_default() += 1);
        }
        for mut listener in self.listeners.values().map(|listener| listener.lock()) {
            let calls = listener.address.and_then(|address| by_port.get(&address.port()));
            listener.calls = listener.calls.max(calls.copied().unwrap_or(0));
        }
    }

    fn rename(&self, name_service: NameService) {
        self.programs.values().for_each(|program| program.rename(name_service));
    }
}

impl Program {
    fn rename(&self, name_service: NameService) {
        let address = std::iter::successors(Some(self), |program| program.parent.as_deref()).find_map(Program::address);
        self.caller.rename(address.into_iter().flat_map(name_service).chain([self.executable.clone()]).collect());
    }

    /// The address that gets the most calls, or else the first.
    fn address(&self) -> Option<SocketAddr> {
        let rank = |listener: &Arc<Mutex<Listener>>| {
            let Listener { since, address, is_open, calls } = *listener.lock();
            Some(((calls, is_open, Reverse(since)), address?))
        };
        self.listeners.lock().iter().filter_map(rank).max().map(|(_, address)| address)
    }

    /// How long it has had several ports, of which none has shown that it is the service's.
    fn undecided_for(&self) -> Option<Duration> {
        let listeners = self.listeners.lock();
        let open = listeners.iter().map(|listener| listener.lock()).filter(|listener| listener.is_open);
        let open: Vec<_> = open.map(|listener| (listener.calls, listener.since.elapsed())).collect();
        let is_undecided = open.len() > 1 && open.iter().all(|(calls, _)| *calls < ENOUGH_CALLS);
        open.iter().map(|(_, age)| *age).min().filter(|_| is_undecided)
    }
}
