//! Answers the trapped calls. Nothing here waits for long, since every `connect` of the program queues behind it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::arrivals::Expected;
use super::dns;
use super::inlet::{Inlets, loopback_for};
use super::programs::{Program, Programs};
use super::steered::{Steered, Token};
use crate::intercept::interceptor::Interceptor;
use crate::intercept::obstacles::ABOUT_CONTAINERS;
use crate::intercept::table::target;
use crate::net::trap::{Address, Call, ProgramSocket, Syscall, Transport, processes};
use crate::net::{self, Acceptor, DialError, Dialling, Port, descriptors};
use crate::spec::{Outage, Traffic};

/// How long the result of a dial is awaited, which is enough for loopback and a local network.
const DIAL_WAIT: Duration = Duration::from_millis(2);
const MAX_NAME_SERVERS: usize = 32;

pub struct Steering {
    interceptor: Arc<Interceptor>,
    pub inlets: Inlets,
    programs: Programs,
    /// By transport, so that a flood of connections does not make a resolver's socket be forgotten.
    steered: [Mutex<Steered>; 2],
    forwarders: Mutex<HashMap<SocketAddr, SocketAddr>>,
    /// Ports on which nothing listens, by address.
    closed_ports: Mutex<HashMap<IpAddr, Acceptor>>,
}

/// A `connect` that has been looked at.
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
        let (inlets, programs, steered, forwarders, closed_ports) = Default::default();
        Steering { interceptor: interceptor.clone(), inlets, programs, steered, forwarders, closed_ports }
    }

    pub fn keep_house(&self) {
        self.inlets.expire_arrivals();
        self.programs.keep_house(&|address| self.service_names(address));
    }

    pub fn answer(&self, call: Call) {
        match call.syscall() {
            Syscall::Connect => self.connect(call),
            Syscall::Listen => self.listen(&call),
            Syscall::AskForPeer => self.tell_peer(call),
        };
    }

    fn listen(&self, call: &Call) -> Option<()> {
        self.programs.note_listen(&*self.program(call)?, call.inode().ok()?);
        Some(())
    }

    fn tell_peer(&self, call: Call) -> Option<()> {
        let inode = self.steered.iter().any(|steered| !steered.lock().is_empty()).then(|| call.inode().ok())??;
        call.answer_with_peer(self.steered.iter().find_map(|steered| steered.lock().real_peer(inode))?).ok()
    }

    fn connect(&self, call: Call) -> Option<()> {
        let written = self.address_in(&call)?;
        let given = net::from_here(canonical(written));
        let behind = self.inlets.target_behind(given);
        let wanted = behind.unwrap_or(given);
        let is_elsewhere = wanted.port() != 0 && !net::is_own(wanted);
        let may_take = is_elsewhere && self.interceptor.may_take(wanted);
        let is_news = is_elsewhere && !self.interceptor.has_seen_connect.load(Relaxed);
        if !(may_take || is_news || behind.is_some() || wanted.port() == dns::PORT) {
            return None;
        }
        let program = self.program(&call)?;
        let socket = call.socket(program.id)?;
        let (is_tcp, is_query) =
            (socket.transport == Transport::Tcp, socket.transport == Transport::Udp && wanted.port() == dns::PORT);
        if behind.is_some() && (socket.is_borrowed() || !(is_tcp || is_query)) {
            return None;
        }
        self.interceptor.has_seen_connect.fetch_or(is_tcp && is_elsewhere, Relaxed);
        if program.has_own_network {
            let miss = format!(
                "`{}` has a network namespace of its own, so its connections are not intercepted: start tarpit inside that",
                program.executable
            );
            return (is_tcp && may_take).then(|| self.interceptor.note_miss(miss));
        }
        let connect = Connect { call, socket, program, is_ipv6_form: written.is_ipv6(), target: wanted };
        match self.forwarder_for(&connect, is_query) {
            Some(forwarder) => self.steer(connect, forwarder, Weak::new()),
            None if is_tcp && may_take => self.intercept(connect),
            None => behind.and_then(|real| connect.send_to(real).ok()),
        }
    }

    fn address_in(&self, call: &Call) -> Option<SocketAddr> {
        match call.address() {
            Ok(Address::Internet(address)) => return Some(address),
            Ok(Address::Unix(path)) if path.ends_with(b"/docker.sock") || path.ends_with(b"/podman.sock") => {
                self.interceptor.note_doubt(format!("the command uses a container engine, but {ABOUT_CONTAINERS}"));
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => self.interceptor.note_miss(format!(
                "`{}` runs as another user or forbids debugging, so its connections are not intercepted: give tarpit CAP_SYS_PTRACE, or run both as one user",
                processes::status(call.thread())?.name
            )),
            _ => {}
        }
        None
    }

    fn forwarder_for(&self, connect: &Connect, is_query: bool) -> Option<SocketAddr> {
        // A resolver that binds its socket, as dig does, checks the sender of each answer where no trap can see it.
        if !is_query || processes::is_bound_udp_socket(connect.socket.inode) {
            return None;
        }
        let mut forwarders = self.forwarders.lock();
        if !forwarders.contains_key(&connect.target) && forwarders.len() < MAX_NAME_SERVERS {
            let forwarder = dns::start_forwarder(connect.target, &self.interceptor).ok()?;
            self.inlets.note_stand_in(forwarder, connect.target);
            forwarders.insert(connect.target, forwarder);
        }
        forwarders.get(&connect.target).copied()
    }

    fn intercept(&self, connect: Connect) -> Option<()> {
        let (inode, target) = (connect.socket.inode, connect.target);
        // Some clients call `connect` again to learn how it went, and a signal restarts the call.
        let earlier = self.steered[Transport::Tcp as usize].lock().open_toward(inode);
        if let Some(listener) = earlier {
            return connect.send_to(listener).ok();
        }
        self.programs.name_new_services(&|address| self.service_names(address));
        let claim = self.interceptor.block_on(self.interceptor.find_by_address(target));
        let (destination, caller) =
            (self.interceptor.destination_of(claim.as_deref()).clone(), connect.program.caller.clone());
        let outage = destination.outage();
        if outage == Some(Outage::Refuse) || claim.as_ref().is_some_and(|claim| !claim.is_enabled) {
            return self.fail(connect, io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        let known = self.inlets.known(target);
        let traffic = Traffic::connection(loopback_for(target.ip())).by(Some(&caller));
        let is_dialled_first =
            outage.is_none() && !destination.snapshot.load().rules.acts_at_accept(&traffic, net::Instant::now());
        let is_trusted = known.as_ref().is_some_and(|inlet| {
            inlet.stalls.is_stalling() || (!target.ip().is_loopback() && inlet.is_reachable.load(Relaxed))
        });
        let dial = || {
            let dialling = Dialling::begin(target, connect.socket.source(), &destination.descriptors)?;
            let outcome = dialling.outcome(if is_trusted { Duration::ZERO } else { DIAL_WAIT }).transpose()?;
            Ok((Some(dialling), outcome.is_none()))
        };
        let (dialling, is_pending) = match if is_dialled_first { dial() } else { Ok((None, false)) } {
            Ok(dialled) => dialled,
            // The connection waits for a descriptor later, as those of any proxy do.
            Err(error) if descriptors::are_exhausted(&error) => (None, false),
            Err(error) => {
                known.iter().for_each(|inlet| inlet.is_reachable.store(false, Relaxed));
                destination.meter.count_error(DialError::Connect(error.kind().into()).cause());
                destination.usage.lock().note_connection(&caller);
                return self.fail(connect, error);
            }
        };
        let token = Token::new(self.interceptor.open.clone());
        let (alive, since) = (Arc::downgrade(&token), Instant::now());
        let expected = Expected { inode, target, caller, claim, dialling, token, since };
        let listener = known.map_or_else(|| self.inlets.open(target, &self.interceptor), Ok).and_then(|inlet| {
            inlet.is_reachable.store(true, Relaxed);
            if outage.is_some() || (is_pending && target.ip().is_loopback()) {
                let stall = inlet.stalls.join(expected, inlet.address, &self.interceptor)?;
                self.inlets.note_stand_in(stall, target);
                return Ok(stall);
            }
            inlet.arrivals.expect(expected);
            Ok(inlet.address)
        });
        match listener {
            Ok(listener) => {
                if self.steer(connect, listener, alive).is_none() {
                    self.inlets.known(target)?.arrivals.cancel(inode);
                }
                Some(())
            }
            Err(error) => {
                destination
                    .report("listener", format_args!("a connect failed, since tarpit cannot listen for it: {error}"));
                self.fail(connect, error)
            }
        }
    }

    fn steer(&self, connect: Connect, to: SocketAddr, token: Weak<Arc<()>>) -> Option<()> {
        let real_peer = connect.in_own_form(connect.target);
        self.steered[connect.socket.transport as usize].lock().insert(connect.socket.inode, real_peer, to, token);
        let (program, is_borrowed) = (connect.program.clone(), connect.socket.is_borrowed());
        let sent = connect.send_to(to);
        if let Some(error) = sent.as_ref().err().filter(|_| !is_borrowed) {
            self.interceptor.note_miss(format!(
                "a connection of `{}` was not intercepted, since its memory cannot be written: {error}",
                program.executable
            ));
        }
        sent.ok()
    }

    /// A non-blocking socket learns of a refusal only after `connect` has returned, so a closed port gives that.
    fn fail(&self, connect: Connect, error: io::Error) -> Option<()> {
        let closed_port = |address| match self.closed_ports.lock().entry(address) {
            Entry::Occupied(known) => Some(known.get().address()),
            Entry::Vacant(new) => {
                Some(new.insert(Acceptor::refusing(Port::listen((address, 0).into()).ok()?).ok()?).address())
            }
        };
        let loopback =
            if connect.target.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { loopback_for(connect.target.ip()) };
        let is_refusal = error.kind() == io::ErrorKind::ConnectionRefused && connect.socket.is_borrowed();
        match is_refusal.then(|| closed_port(loopback)).flatten() {
            Some(closed) => connect.send_to(closed).ok(),
            None => {
                connect.call.fail(&error);
                Some(())
            }
        }
    }

    fn program(&self, call: &Call) -> Option<Arc<Program>> {
        self.programs.of_thread(call.thread(), &|address| self.service_names(address))
    }

    fn service_names(&self, address: SocketAddr) -> Vec<String> {
        let (address, names) = (canonical(address), self.interceptor.names.lock());
        self.interceptor.table.load().service_names(target(address, names.of(address.ip()).first()))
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
