//! What PostgreSQL and MySQL exchange before their first real message: mostly, whether to go on in TLS.
//!
//! tarpit cannot tell a client that prefers TLS from one that requires it. So it never turns TLS down by itself, and
//! opens it only where the proxy has `tls`.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::cancel::cancel;
use super::mysql::{self, Mysql};
use super::postgres::Postgres;
use crate::net::tls::UpstreamTls;
use crate::net::{DialError, End, Socket};
use crate::relay::Connection;

const CANCEL: u32 = 80_877_102;
const ASK_FOR_TLS: u32 = 80_877_103;
const ASK_FOR_GSS: u32 = 80_877_104;
const MAX_OPENING: usize = 10_000;
const ENCRYPTED: &str =
    "it is encrypted; to read it, give the proxy `tls: auto` or --tls, or turn TLS off in the client";

pub enum Opening<D> {
    Readable(D),
    Unread(&'static str),
    /// It has no statements, and meets no rule.
    Other,
}

/// The two legs' TLS settings.
struct Tls {
    toward_caller: Option<Arc<rustls::ServerConfig>>,
    toward_upstream: Option<Arc<UpstreamTls>>,
}

impl Tls {
    fn of(Connection { downstream, .. }: &Connection) -> Tls {
        let toward_caller = match &downstream.original {
            Some(original) => original.inner_tls.take(),
            None => downstream.frontend.tls.clone(),
        };
        Tls { toward_caller, toward_upstream: downstream.upstream().config.inner_tls.clone() }
    }
}

pub async fn postgres(connection: &Connection, upstream: &Socket) -> Result<Opening<Postgres>, End> {
    let (caller, tls) = (&connection.socket, Tls::of(connection));
    let is_opened = tls.toward_caller.is_some() || tls.toward_upstream.is_some();
    loop {
        let whole = |bytes: &[u8]| match u32::from_be_bytes(*bytes.first_chunk()?) as usize {
            length @ 8..MAX_OPENING => bytes.get(..length).map(<[u8]>::to_vec),
            _ => Some(Vec::new()),
        };
        let Some(message) = from_caller(connection, upstream, whole).await else { return Ok(Opening::Other) };
        let Some(code) = message.get(4..).and_then(<[u8]>::first_chunk).copied().map(u32::from_be_bytes) else {
            return Ok(Opening::Unread("it does not begin as PostgreSQL's protocol does"));
        };
        match code {
            CANCEL => {
                cancel(&message[8..]);
                return Ok(Opening::Other);
            }
            ASK_FOR_TLS | ASK_FOR_GSS if !caller.has_tls() => {
                take(caller, message.len()).await?;
                let is_offered = match code {
                    _ if !is_opened => ask(upstream, &message).await? != b'N',
                    ASK_FOR_GSS => false,
                    // An intercepted caller is to learn if the real server has no TLS.
                    _ => tls.toward_caller.is_some() && secure(connection, upstream, &tls).await?,
                };
                let yes = if code == ASK_FOR_TLS { b"S" } else { b"G" };
                send(caller, if is_offered { yes } else { b"N" }).await?;
                match (is_offered, &tls.toward_caller) {
                    (true, Some(config)) => connection.accept_tls(config.clone()).await?,
                    (true, None) => return Ok(Opening::Unread(ENCRYPTED)),
                    (false, _) => {}
                }
            }
            0x3_0000..0x4_0000 => {
                if connection.downstream.original.is_none() && !secure(connection, upstream, &tls).await? {
                    return Err(fail(connection, std::io::Error::other("the server offers no TLS")));
                }
                return Ok(Opening::Readable(Postgres::new(upstream.has_tls())));
            }
            _ => return Ok(Opening::Unread("it asks for a version of the protocol that tarpit does not know")),
        }
    }
}

/// Begins TLS with a PostgreSQL server, if that is wanted. Returns false if the server has none.
async fn secure(connection: &Connection, upstream: &Socket, tls: &Tls) -> Result<bool, End> {
    let Some(settings) = tls.toward_upstream.as_ref().filter(|_| !upstream.has_tls()) else { return Ok(true) };
    let is_offered = ask(upstream, &[8, ASK_FOR_TLS].map(u32::to_be_bytes).concat()).await? == b'S';
    if is_offered {
        settings.secure(upstream, &[]).await.map_err(|error| fail(connection, error))?;
    }
    Ok(is_offered)
}

pub async fn mysql(connection: &Connection, upstream: &Socket) -> Result<Opening<Mysql>, End> {
    let (caller, tls) = (&connection.socket, Tls::of(connection));
    let whole = |bytes: &[u8]| match mysql::HEAD + mysql::payload_length(bytes).ok()? {
        length @ ..MAX_OPENING => bytes.get(..length).map(<[u8]>::to_vec),
        _ => Some(Vec::new()),
    };
    let greeting = tokio::select! {
        biased;
        greeting = poll_fn(|cx| upstream.poll_peek(cx, whole)) => greeting.unwrap_or_default(),
        _ = poll_fn(|cx| caller.poll_gone(cx)) => Vec::new(),
    };
    let dialect = match greeting.get(mysql::HEAD..) {
        // The server turns the caller away, or one of them has left.
        None | Some([0xff, ..]) if !greeting.is_empty() || !upstream.has_unread() => return Ok(Opening::Other),
        payload => payload.and_then(Mysql::new),
    };
    let Some(dialect) = dialect else { return Ok(Opening::Unread("it does not begin as MySQL's protocol does")) };
    take(upstream, greeting.len()).await?;
    send(caller, &greeting).await?;
    let Some(login) = from_caller(connection, upstream, whole).await else { return Ok(Opening::Other) };
    let capabilities = login.get(mysql::HEAD..).and_then(<[u8]>::first_chunk).copied().map_or(0, u32::from_le_bytes);
    if capabilities & mysql::SSL != 0 {
        let Some((config, settings)) = tls.toward_caller.zip(tls.toward_upstream) else {
            return Ok(Opening::Unread(ENCRYPTED));
        };
        take(caller, login.len()).await?;
        send(upstream, &login).await?;
        settings.secure(upstream, &[]).await.map_err(|error| fail(connection, error))?;
        connection.accept_tls(config).await?;
    }
    Ok(Opening::Readable(dialect))
}

/// Waits for the caller's next message, and consumes nothing. `None` if either side ends or speaks out of turn first.
async fn from_caller(
    connection: &Connection,
    upstream: &Socket,
    whole: impl Fn(&[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    poll_fn(|cx| match connection.socket.poll_peek(cx, &whole) {
        std::task::Poll::Pending if connection.downstream.is_draining() => std::task::Poll::Ready(None),
        std::task::Poll::Pending => upstream.poll_peek(cx, |bytes| bytes.first().map(drop)).map(|_| None),
        message => message,
    })
    .await
}

/// Sends a request for encryption, and returns the one byte of the answer.
async fn ask(upstream: &Socket, request: &[u8]) -> Result<u8, End> {
    send(upstream, request).await?;
    upstream.clone().read_u8().await.map_err(|_| End::Reset)
}

async fn take(from: &Socket, length: usize) -> Result<(), End> {
    from.clone().read_exact(&mut vec![0; length]).await.map(drop).map_err(|_| End::Reset)
}

async fn send(to: &Socket, bytes: &[u8]) -> Result<(), End> {
    to.clone().write_all(bytes).await.map_err(|_| End::Reset)
}

fn fail(connection: &Connection, error: std::io::Error) -> End {
    let advice = "; `upstream_tls` can name its CA, or set `verify: false`";
    connection.downstream.destination.report("upstream_tls", format_args!("{}{advice}", DialError::Tls(error)));
    End::Reset
}
