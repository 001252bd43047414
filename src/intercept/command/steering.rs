//! Answers the trapped calls. Nothing here waits for long, since every `connect` of the program queues behind it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::arrivals::Expected;
use super::dns::{self, Forwarders};
use super::inlet::{Inlet, Inlets, loopback_for};
use super::programs::{Program, Programs, Thread};
use super::steered::{Steered, Token};
use crate::intercept::interceptor::Interceptor;
use crate::intercept::obstacles::ABOUT_CONTAINERS;
use crate::intercept::table::{Admission, target};
use crate::net::trap::{Address, Call, ProgramSocket, Syscall, Transport, processes};
use crate::net::{self, DialError, Dialling, descriptors};
use crate::relay::Destination;
use crate::spec::Traffic;

/// How long the result of a dial is awaited: on a local network, and on loopback, where it is as a rule immediate.
const DIAL_WAIT: Duration = Duration::from_millis(2);
const LOOPBACK_DIAL_WAIT: Duration = Duration::from_micros(500);

pub struct Steering {
    interceptor: Arc<Interceptor>,
    pub inlets: Inlets,
    programs: Programs,
    /// By transport, so that a flood of connections does not make a resolver's socket be forgotten.
    steered: [Mutex<Steered>; 2],
    forwarders: Forwarders,
}

/// A `connect` that has been looked at. Dropping it lets it go on untouched.
struct Connect<'a> {
    call: Call<'a>,
    socket: ProgramSocket,
    program: Arc<Program>,
    /// An IPv6 socket writes even an IPv4 address in IPv6's form.
    is_ipv6_form: bool,
    target: SocketAddr,
}

impl Steering {
    pub fn new(interceptor: &Arc<Interceptor>) -> Steering {
        let (inlets, programs, steered, forwarders) = Default::default();
        Steering { interceptor: interceptor.clone(), inlets, programs, steered, forwarders }
    }

    pub fn keep_house(&self) {
        self.inlets.expire_arrivals();
        self.programs.keep_house(&|address| self.service_names(address));
    }

    /// Each step gives `None` where the call is of no interest, which lets it go on untouched.
    pub fn answer(&self, call: Call) {
        match call.syscall() {
            Syscall::Connect => self.connect(call),
            Syscall::Listen => self.listen(&call),
            Syscall::AskForPeer => self.tell_peer(call),
        };
    }

    fn listen(&self, call: &Call) -> Option<()> {
        self.programs.note_listen(&self.thread(call)?.program, call.inode().ok()?);
        Some(())
    }

    fn tell_peer(&self, call: Call) -> Option<()> {
        let inode = self.steered.iter().any(|steered| !steered.lock().is_empty()).then(|| call.inode().ok())??;
        call.answer_with_peer(self.steered.iter().find_map(|steered| steered.lock().real_peer(inode))?).ok()
    }

    fn connect(&self, call: Call) -> Option<()> {
        let (written, misses) = (self.address_in(&call)?, &self.interceptor.misses);
        let given = net::from_here(canonical(written));
        let behind = self.inlets.target_behind(given);
        let wanted = behind.unwrap_or(given);
        let is_elsewhere = wanted.port() != 0 && !net::is_own(wanted);
        let may_take = is_elsewhere && self.interceptor.may_take(wanted);
        if !may_take && behind.is_none() && wanted.port() != dns::PORT && misses.has_seen_connect() {
            return None;
        }
        let Thread { program, has_own_network } = self.thread(&call)?;
        let socket = call.socket(program.id)?;
        let is_tcp = socket.transport == Transport::Tcp;
        let is_query = !is_tcp && wanted.port() == dns::PORT;
        if behind.is_some() && (socket.is_borrowed() || !(is_tcp || is_query)) {
            return None;
        }
        if is_tcp && is_elsewhere {
            misses.note_connect();
        }
        if has_own_network {
            let miss = format!(
                "`{}` has a network namespace of its own, so its connections are not intercepted: start tarpit inside that",
                program.executable
            );
            return (is_tcp && may_take).then(|| misses.note(miss));
        }
        // A resolver that binds its socket, as dig does, checks the sender of each answer where no trap can see it.
        let is_forwarded = is_query && processes::udp_sockets().all(|(inode, _)| inode != socket.inode);
        let owner = (socket.inode, program.caller.clone());
        let connect = Connect { call, socket, program, is_ipv6_form: written.is_ipv6(), target: wanted };
        match is_forwarded.then(|| self.forwarders.toward(wanted, owner, &self.interceptor)).flatten() {
            Some(forwarder) => {
                self.inlets.note_stand_in(forwarder, wanted);
                self.steer(connect, forwarder, Weak::new())
            }
            None if is_tcp && may_take => self.intercept(connect),
            None => behind.and_then(|real| connect.send_to(real).ok()),
        }
    }

    fn address_in(&self, call: &Call) -> Option<SocketAddr> {
        static WARNING: Once = Once::new();
        match call.address() {
            Ok(Address::Internet(address)) => return Some(address),
            Ok(Address::Unix(path)) if path.ends_with(b"/docker.sock") || path.ends_with(b"/podman.sock") => {
                WARNING.call_once(|| tracing::warn!("the command uses a container engine, but {ABOUT_CONTAINERS}"));
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.interceptor.misses.note(format!(
                "`{}` runs as another user or forbids debugging, so its connections are not intercepted: give tarpit CAP_SYS_PTRACE, or run both as one user",
                processes::status(call.thread())?.name
            )),
            _ => {}
        }
        None
    }

    fn intercept(&self, connect: Connect) -> Option<()> {
        let (inode, target, source) = (connect.socket.inode, connect.target, connect.socket.source());
        // Some clients call `connect` again to learn how it went, and a signal restarts the call.
        let earlier = self.steered[Transport::Tcp as usize].lock().open_toward(inode, connect.in_own_form(target));
        if let Some(listener) = earlier {
            return connect.send_to(listener).ok();
        }
        if connect.socket.is_connected() {
            return None;
        }
        self.programs.name_new_services(&|address| self.service_names(address));
        let claim = self.interceptor.block_on(self.interceptor.find_by_address(target));
        let (destination, caller) =
            (self.interceptor.destination_of(claim.as_deref()).clone(), connect.program.caller.clone());
        let traffic = Traffic::connection(source.unwrap_or(loopback_for(target.ip()))).by(Some(&caller));
        let (admission, known) =
            (Admission::of(claim.as_deref(), &traffic, net::Instant::now()), self.inlets.known(target));
        let dialled = match admission {
            Admission::Refuse => Err(io::Error::from_raw_os_error(libc::ECONNREFUSED)),
            Admission::DialFirst => dial(&connect, known.as_deref(), &destination),
            Admission::Accept | Admission::Ignore => Ok((None, admission == Admission::Ignore)),
        };
        let (dialling, must_stall) = match dialled {
            Ok(dialled) => dialled,
            Err(error) => {
                destination.usage.lock().note_connection(&caller);
                return self.fail(connect, &error);
            }
        };
        let inlet = match known.map_or_else(|| self.inlets.open(target, &self.interceptor), Ok) {
            Ok(inlet) => inlet,
            Err(error) => return self.give_up(connect, &destination, &error),
        };
        let (token, has_failed) = (Token::new(self.interceptor.open.clone()), inlet.has_failed.clone());
        let (alive, since) = (Arc::downgrade(&token), Instant::now());
        let expected = Expected { inode, target, source, caller, claim, dialling, token, has_failed, since };
        if !must_stall {
            inlet.arrivals.expect(expected);
            return self.steer(connect, inlet.address, alive).or_else(|| inlet.arrivals.cancel(inode));
        }
        match inlet.stalls.join(expected, inlet.address, &self.interceptor) {
            Ok(stall) => {
                self.inlets.note_stand_in(stall, target);
                self.steer(connect, stall, alive)
            }
            Err(error) => self.give_up(connect, &destination, &error),
        }
    }

    fn steer(&self, connect: Connect, to: SocketAddr, token: Weak<Arc<()>>) -> Option<()> {
        let real_peer = connect.in_own_form(connect.target);
        self.steered[connect.socket.transport as usize].lock().insert(connect.socket.inode, real_peer, to, token);
        let (program, is_borrowed) = (connect.program.clone(), connect.socket.is_borrowed());
        let sent = connect.send_to(to);
        if let Some(error) = sent.as_ref().err().filter(|_| !is_borrowed) {
            self.interceptor.misses.note(format!(
                "a connection of `{}` was not intercepted, since its memory cannot be written: {error}",
                program.executable
            ));
        }
        sent.ok()
    }

    /// A non-blocking socket learns of a refusal only after `connect` has returned, so a closed port gives that.
    fn fail(&self, connect: Connect, error: &io::Error) -> Option<()> {
        let is_refusal = error.kind() == io::ErrorKind::ConnectionRefused && connect.socket.is_borrowed();
        match is_refusal.then(|| self.inlets.closed_port(connect.target.is_ipv4())).flatten() {
            Some(closed) => drop(connect.send_to(closed)),
            None => connect.call.fail(error),
        }
        Some(())
    }

    fn give_up(&self, connect: Connect, destination: &Destination, error: &io::Error) -> Option<()> {
        destination.report("listener", format_args!("a connect failed, since tarpit cannot listen for it: {error}"));
        self.fail(connect, error)
    }

    fn thread(&self, call: &Call) -> Option<Thread> {
        let thread = self.programs.thread(call.thread(), &|address| self.service_names(address));
        if thread.is_none() && call.is_waiting() {
            self.interceptor.misses.note(
                "a connection was not intercepted, since tarpit could not read about its program in /proc".into(),
            );
        }
        thread
    }

    fn service_names(&self, address: SocketAddr) -> Vec<String> {
        let (address, names) = (canonical(address), self.interceptor.names.lock());
        self.interceptor.table.load().service_names(target(address, names.of(address.ip()).first()))
    }
}

/// Dials the real address. Also returns whether the program has to wait, because the server's queue is full.
fn dial(connect: &Connect, inlet: Option<&Inlet>, destination: &Destination) -> io::Result<(Option<Dialling>, bool)> {
    let is_loopback = connect.target.ip().is_loopback();
    let wait = match inlet {
        Some(inlet) if inlet.stalls.is_stalling() => Duration::ZERO,
        _ if is_loopback => LOOPBACK_DIAL_WAIT,
        // Waiting each time would limit the program to one connect for each round trip.
        Some(inlet) if !inlet.has_failed.swap(false, Relaxed) => Duration::ZERO,
        _ => DIAL_WAIT,
    };
    let dialled =
        Dialling::begin(connect.target, connect.socket.source(), &destination.descriptors).and_then(|dialling| {
            let is_pending = dialling.outcome(wait).transpose()?.is_none();
            Ok((Some(dialling), is_pending && is_loopback))
        });
    match dialled {
        // The connection waits for a descriptor later, as those of any proxy do.
        Err(error) if descriptors::are_exhausted(&error) => Ok((None, false)),
        dialled => dialled.inspect_err(|error| {
            inlet.iter().for_each(|inlet| inlet.has_failed.store(true, Relaxed));
            destination.meter.count_error(DialError::Connect(error.kind().into()).cause());
        }),
    }
}

impl Connect<'_> {
    fn send_to(self, address: SocketAddr) -> io::Result<()> {
        let address = self.in_own_form(address);
        self.call.steer(self.socket, address)
    }

    fn in_own_form(&self, address: SocketAddr) -> SocketAddr {
        match address {
            SocketAddr::V4(address) if self.is_ipv6_form => (address.ip().to_ipv6_mapped(), address.port()).into(),
            address => address,
        }
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
