//! Passes a program's DNS queries on to its name server, and learns from the answers what each address is called.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{Packet, RCODE};
use tokio::net::UdpSocket;

use crate::intercept::interceptor::Interceptor;
use crate::intercept::names::Source;
use crate::net::Instant;
use crate::net::{Acceptor, Port};

pub const PORT: u16 = 53;
const MAX_NAME_SERVERS: usize = 32;
const MAX_DATAGRAM: usize = 65_535;
/// Further queries are dropped, and the program's resolver repeats them.
const MAX_WAITING: usize = 256;
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// The forwarders, by the name server that each stands for.
#[derive(Default)]
pub struct Forwarders(Mutex<HashMap<SocketAddr, SocketAddr>>);

impl Forwarders {
    /// The address to which queries for `server` are to be steered, if they can be.
    pub fn toward(&self, server: SocketAddr, interceptor: &Arc<Interceptor>) -> Option<SocketAddr> {
        let mut forwarders = self.0.lock();
        if !forwarders.contains_key(&server) && forwarders.len() < MAX_NAME_SERVERS {
            forwarders.insert(server, start_forwarder(server, interceptor).ok()?);
        }
        forwarders.get(&server).copied()
    }
}

fn start_forwarder(server: SocketAddr, interceptor: &Arc<Interceptor>) -> io::Result<SocketAddr> {
    // Programs also connect to a name server only to learn their own address. They get the same one from this.
    let here = toward(server)?.local_addr()?.ip();
    // The TCP port stays ours too, so that the address means only one thing.
    let bind = || {
        let reserved = Acceptor::refusing(Port::listen((here, 0).into())?)?;
        Ok::<_, io::Error>((std::net::UdpSocket::bind(reserved.address())?, reserved))
    };
    let (socket, reserved) = bind().or_else(|_| bind())?;
    socket.set_nonblocking(true)?;
    let (address, for_task) = (reserved.address(), interceptor.clone());
    interceptor.workers.on_next(move || drop(tokio::task::spawn_local(forward(socket, reserved, server, for_task))));
    Ok(address)
}

async fn forward(
    socket: std::net::UdpSocket,
    reserved: Acceptor,
    server: SocketAddr,
    interceptor: Arc<Interceptor>,
) -> io::Result<()> {
    let (socket, mut buffer) = (Rc::new(UdpSocket::from_std(socket)?), vec![0; MAX_DATAGRAM]);
    loop {
        let Ok((length, program)) = socket.recv_from(&mut buffer).await else { continue };
        let is_from_here = program.ip() == reserved.address().ip();
        if !is_from_here || Rc::strong_count(&socket) > MAX_WAITING {
            continue;
        }
        let (query, socket, interceptor) = (buffer[..length].to_vec(), socket.clone(), interceptor.clone());
        tokio::task::spawn_local(tokio::time::timeout(ANSWER_TIME, async move {
            let answer = ask(server, &query).await.ok().or_else(|| failure(&query))?;
            addresses_in(&answer).iter().for_each(|(address, name)| {
                interceptor.names.lock().add(*address, name, Source::Answer(Instant::now()))
            });
            socket.send_to(&answer, program).await.ok()
        }));
    }
}

async fn ask(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = toward(server)?;
    socket.set_nonblocking(true)?;
    let (socket, mut answer) = (UdpSocket::from_std(socket)?, Vec::with_capacity(MAX_DATAGRAM));
    socket.send(query).await?;
    socket.recv_buf(&mut answer).await.map(|_| answer)
}

fn toward(server: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.connect(server).map(|()| socket)
}

/// Alone, the resolver would have heard by ICMP that the server is gone. This makes it move on just as quickly.
fn failure(query: &[u8]) -> Option<Vec<u8>> {
    let mut answer = Packet::parse(query).ok()?.into_reply();
    *answer.rcode_mut() = RCODE::ServerFailure;
    answer.build_bytes_vec().ok()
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
