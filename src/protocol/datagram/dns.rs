//! DNS, over UDP and TCP. An exchange is a query.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use simple_dns::{Packet, PacketFlag, QTYPE, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::faulted::pass;
use crate::fault::{Abort, Blame};
use crate::metrics::{Code, Outcome};
use crate::net::udp::MAX_DATAGRAM;
use crate::net::{DialError, End, Instant, Socket};
use crate::protocol::tcp;
use crate::relay::downstream::Downstream;
use crate::relay::{Connection, ExchangeGuard, outcome_of};
use crate::spec::{Command, DNS_ERRORS, Ending, Protocol, ServerError};

/// Over UDP, a resolver that gives up says nothing. None waits for longer than this.
const PATIENCE: Duration = Duration::from_secs(30);
/// So many queries of one TCP connection are under way at once.
const MAX_PIPELINED: usize = 100;

/// `None` if the caller is to get no answer.
pub async fn answer_datagram(downstream: &Rc<Downstream>, query: Bytes) -> Option<Bytes> {
    let ask = async |query: Bytes| {
        let (upstream, mut answer) = (downstream.connect_udp().await?, Vec::with_capacity(MAX_DATAGRAM));
        let asked = async {
            upstream.socket.send(&query).await?;
            upstream.socket.recv_buf(&mut answer).await
        };
        asked
            .await
            .map_err(DialError::Connect)
            .map_err(|error| downstream.destination.upstream_failed(error.cause(), error))?;
        Ok(Bytes::copy_from_slice(&answer))
    };
    tokio::time::timeout(PATIENCE, answer(downstream, query, ask)).await.ok()?
}

pub async fn serve(connection: &Connection) -> End {
    let Connection { downstream, socket } = connection;
    let ask = async |query: Bytes| {
        let mut upstream = downstream.connect(&downstream.upstream(), &[]).await?;
        let answer = async { send(&mut upstream, &query).await.ok().and(receive(&mut upstream).await) }.await;
        answer.ok_or_else(|| downstream.destination.upstream_closed(&upstream, crate::spec::Scope::Connection))
    };
    let (mut waiting, mut is_open) = (FuturesUnordered::new(), true);
    while is_open || !waiting.is_empty() {
        let next_query = poll_fn(|cx| match socket.poll_peek(cx, first_message) {
            std::task::Poll::Pending if downstream.is_draining() => std::task::Poll::Ready(None),
            polled => polled,
        });
        tokio::select! {
            Some(answered) = waiting.next() => match answered {
                Some::<Bytes>(answer) if send(&mut socket.clone(), &answer).await.is_err() => return End::Reset,
                _ => {}
            },
            query = next_query, if is_open && waiting.len() < MAX_PIPELINED => match query {
                Some(query) if waiting.is_empty() && is_transfer(&query) => return transfer(connection).await.unwrap_or_else(|end| end),
                Some(_) => waiting.extend(receive(&mut socket.clone()).await.map(|query| answer(downstream, query, &ask))),
                None => is_open = false,
            },
            // A caller who has half-closed still reads, but not for ever.
            () = tokio::time::sleep(crate::relay::PARTING_TIME), if !is_open => break,
        }
    }
    End::Fin
}

/// A zone's transfer has many answers, so it passes as it is.
async fn transfer(connection: &Connection) -> Result<End, End> {
    Ok(tcp::take_over(connection, tcp::connect(connection).await?, false).await)
}

async fn answer(
    downstream: &Rc<Downstream>,
    query: Bytes,
    ask: impl AsyncFnOnce(Bytes) -> Result<Bytes, Abort>,
) -> Option<Bytes> {
    let (exchange, plan) = {
        let question = Packet::parse(&query).ok().and_then(|packet| packet.questions.into_iter().next());
        let (host, kind) = question
            .map(|question| (question.qname.to_string().to_ascii_lowercase(), name_of(question.qtype)))
            .unwrap_or_default();
        let command =
            Command { name: kind.as_bytes(), host: host.trim_end_matches('.').as_bytes(), ..Command::default() };
        let (snapshot, now) = (downstream.destination.snapshot.load(), Instant::now());
        let traffic = downstream.traffic().with_command(Protocol::Dns, &command);
        let exchange = ExchangeGuard::new(downstream, &snapshot, &traffic, now);
        let plan = snapshot.rules.for_exchange(&traffic.on_route(exchange.route()), now);
        (exchange, plan)
    };
    let answered = async {
        if !plan.request.is_clear() {
            downstream.close_unused_upstream();
        }
        let Some(query) = pass(plan.request, query.clone(), &exchange).await? else { return Ok(None) };
        exchange.reach_upstream();
        pass(plan.response, ask(query).await?, &exchange).await
    };
    let (answer, outcome) = match answered.await {
        Ok(Some(answer)) if downstream.destination.outage().is_none() => (Some(answer), Outcome::Forwarded),
        Ok(_) => (None, Outcome::Injected),
        Err(Abort { ending: Ending::Respond(reply), blame: blame @ Blame::Rule(_) }) => {
            let error = reply.error.as_ref().and_then(|error| ServerError::read(error, Protocol::Dns).ok());
            let code =
                DNS_ERRORS.iter().position(|name| error.as_ref().is_some_and(|error| error.code == Code::Named(name)));
            (own_answer(&query, code.map_or(RCODE::ServerFailure, |code| (code as u16).into())), outcome_of(&blame))
        }
        Err(Abort { blame: blame @ Blame::Upstream(_), .. }) => {
            (own_answer(&query, RCODE::ServerFailure), outcome_of(&blame))
        }
        Err(abort) => (None, outcome_of(&abort.blame)),
    };
    let code = answer.as_ref().and_then(|answer| answer.get(3)).map(|flags| usize::from(flags & 0x0f));
    exchange.code.set(code.map_or(Code::None, |code| {
        if code == 0 { Code::Ok } else { Code::Named(DNS_ERRORS.get(code).unwrap_or(&"other")) }
    }));
    exchange.settle(outcome);
    answer
}

/// An answer without records.
pub fn own_answer(query: &[u8], code: RCODE) -> Option<Bytes> {
    let query = Packet::parse(query).ok()?;
    let mut answer = Packet::new_reply(query.id());
    answer.set_flags(PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        answer.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    (*answer.rcode_mut(), answer.questions) = (code, query.questions);
    answer.build_bytes_vec().ok().map(Bytes::from)
}

fn name_of(kind: QTYPE) -> String {
    match kind {
        QTYPE::TYPE(TYPE::Unknown(number)) => format!("TYPE{number}"),
        QTYPE::TYPE(kind) => format!("{kind:?}").to_ascii_uppercase(),
        other => format!("{other:?}").to_ascii_uppercase(),
    }
}

fn is_transfer(query: &[u8]) -> bool {
    Packet::parse(query)
        .is_ok_and(|query| query.questions.iter().any(|question| matches!(question.qtype, QTYPE::AXFR | QTYPE::IXFR)))
}

/// On TCP, two bytes of length stand before each message.
fn first_message(bytes: &[u8]) -> Option<Vec<u8>> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.get(..u16::from_be_bytes(*length).into()).map(<[u8]>::to_vec)
}

async fn receive(from: &mut Socket) -> Option<Bytes> {
    let mut message = vec![0; from.read_u16().await.ok()?.into()];
    from.read_exact(&mut message).await.ok().map(|_| message.into())
}

async fn send(to: &mut Socket, message: &[u8]) -> std::io::Result<()> {
    to.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
