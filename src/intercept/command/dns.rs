//! Takes a program's DNS queries, lets them meet the rules, and learns from the answers what each address is called.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{Packet, RCODE};
use tokio::net::UdpSocket;

use crate::intercept::interceptor::Interceptor;
use crate::intercept::names::Source;
use crate::net::trap::processes;
use crate::net::udp::{self, MAX_DATAGRAM};
use crate::net::{Acceptor, Caller, Dialer, Instant, Listen, Port};
use crate::protocol::dns;
use crate::relay::downstream::Downstream;
use crate::relay::{Frontend, Original, Upstream};
use crate::spec::{Outage, Protocol, Scheme, UpstreamConfig};

pub const PORT: u16 = 53;
const MAX_NAME_SERVERS: usize = 32;
/// Further queries are dropped, and the program's resolver repeats them.
const MAX_WAITING: usize = 4_096;
/// The callers of so many of the latest resolvers' sockets are remembered.
const MAX_SOCKETS: usize = 1_024;

type Callers = Arc<Mutex<VecDeque<(u64, Arc<Caller>)>>>;

/// The forwarders, by the name server that each stands for.
#[derive(Default)]
pub struct Forwarders {
    addresses: Mutex<HashMap<SocketAddr, SocketAddr>>,
    /// By the inode of the socket.
    callers: Callers,
}

struct Forwarder {
    socket: UdpSocket,
    server: SocketAddr,
    callers: Callers,
    interceptor: Arc<Interceptor>,
}

impl Forwarders {
    /// The address to which a socket's queries for `server` are to be steered, if they can be.
    pub fn toward(
        &self,
        server: SocketAddr,
        socket: (u64, Arc<Caller>),
        interceptor: &Arc<Interceptor>,
    ) -> Option<SocketAddr> {
        let (mut addresses, mut callers) = (self.addresses.lock(), self.callers.lock());
        callers.truncate(MAX_SOCKETS - 1);
        callers.push_front(socket);
        if !addresses.contains_key(&server) && addresses.len() < MAX_NAME_SERVERS {
            addresses.insert(server, self.start(server, interceptor).ok()?);
        }
        addresses.get(&server).copied()
    }

    fn start(&self, server: SocketAddr, interceptor: &Arc<Interceptor>) -> io::Result<SocketAddr> {
        // Programs also connect to a name server only to learn their own address. They get the same one from this.
        let here = udp::toward(server)?.local_addr()?.ip();
        // The TCP port stays ours too, so that the address means only one thing.
        let mut port = Port::open(&Listen::TcpAndUdp((here, 0).into()))?;
        let (socket, reserved) = (port.udp.take().ok_or(io::ErrorKind::Unsupported)?, Acceptor::refusing(port)?);
        let (address, callers, for_task) = (reserved.address(), self.callers.clone(), interceptor.clone());
        interceptor.workers.on_next(move || {
            if let Ok(socket) = UdpSocket::from_std(socket) {
                tokio::task::spawn_local(
                    Rc::new(Forwarder { socket, server, callers, interceptor: for_task }).serve(reserved),
                );
            }
        });
        Ok(address)
    }
}

impl Forwarder {
    async fn serve(self: Rc<Self>, reserved: Acceptor) {
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            let Ok((length, program)) = self.socket.recv_from(&mut buffer).await else { continue };
            if program.ip() == reserved.address().ip() && Rc::strong_count(&self) <= MAX_WAITING {
                tokio::task::spawn_local(self.clone().answer(Bytes::copy_from_slice(&buffer[..length]), program));
            }
        }
    }

    async fn answer(self: Rc<Self>, query: Bytes, program: SocketAddr) -> Option<usize> {
        let destination = self.interceptor.name_server(self.server).await;
        let inode = processes::udp_sockets().find(|(_, port)| *port == program.port()).map(|(inode, _)| inode);
        let caller =
            self.callers.lock().iter().find(|(known, _)| Some(*known) == inode).map(|(_, caller)| caller.clone());
        let caller = caller.unwrap_or_else(|| Caller::new(vec!["unknown".into()]));
        destination.usage.lock().note_protocol("dns", Protocol::Dns);
        destination.usage.lock().note_connection(&caller);
        let dialer = Dialer::among(Ok(vec![self.server]), None, self.server.into(), destination.descriptors.clone());
        let upstream = Upstream::through(dialer, UpstreamConfig::plain(Scheme::Dns, self.server.into(), ""));
        let frontend = Arc::new(Frontend { address: Listen::TcpAndUdp(self.server), tls: None });
        let answer = match destination.outage() {
            // Alone, the resolver would hear by ICMP that the server is gone. This makes it move on just as quickly.
            Some(Outage::Refuse) => dns::own_answer(&query, RCODE::ServerFailure)?,
            Some(Outage::Blackhole) => return None,
            None => {
                let original = Rc::new(Original::new(caller, upstream, None));
                dns::answer_datagram(&Downstream::new(frontend, destination, program, Some(original)), query).await?
            }
        };
        for (address, name) in addresses_in(&answer) {
            self.interceptor.names.lock().add(address, &name, Source::Answer(Instant::now()));
        }
        self.socket.send_to(&answer, program).await.ok()
    }
}

/// Each address goes by the name in the question, whatever aliases led to it.
fn addresses_in(answer: &[u8]) -> Vec<(IpAddr, String)> {
    let Ok(answer) = Packet::parse(answer) else { return Vec::new() };
    let addresses = answer.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(record) => Some(Ipv4Addr::from_bits(record.address).into()),
        RData::AAAA(record) => Some(Ipv6Addr::from_bits(record.address).into()),
        _ => None,
    });
    addresses.filter_map(|address| Some((address, answer.questions.first()?.qname.to_string()))).collect()
}
