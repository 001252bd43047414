//! The HTTP/1.1 client of loads, stand-ins, probes and the command line. Like a synchronous caller, it uses one connection for each
//! call in flight, closes it on giving up, and never retries.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::Full;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::TokioIo;

use super::tls::UpstreamTls;
use super::{DialError, Dialer, Endpoint, Instant, Socket};

/// Servers keep an idle connection for two seconds or more, so within this time none closes as it is reused.
const SAFE_IDLE_TIME: Duration = Duration::from_millis(1_500);
const MAX_COLLECTED: usize = 64 << 20;

pub struct Client {
    dialer: Dialer,
    tls: Option<Arc<UpstreamTls>>,
    host: Option<HeaderValue>,
    /// Oldest first, each with when it became idle.
    idle: RefCell<VecDeque<(Instant, Box<Connection>)>>,
}

#[derive(Debug)]
pub enum ClientError {
    /// This machine ran out of ports, which says nothing about the service.
    NoPorts,
    Other(String),
}

/// Driven by whichever task is using it.
struct Connection {
    sender: SendRequest<Full<Bytes>>,
    /// `None` once it has ended.
    driver: Option<http1::Connection<TokioIo<Socket>, Full<Bytes>>>,
}

pub struct Reply<'a> {
    pub status: StatusCode,
    pub headers: http::HeaderMap,
    body: Incoming,
    connection: Option<Box<Connection>>,
    client: &'a Client,
}

impl Client {
    pub fn new(endpoint: Endpoint, tls: Option<Arc<UpstreamTls>>) -> Client {
        let (host, default_port) = (endpoint.to_string(), if tls.is_some() { ":443" } else { ":80" });
        let host = HeaderValue::from_str(host.strip_suffix(default_port).unwrap_or(&host)).ok();
        Client { dialer: Dialer::new(endpoint, Default::default()), tls, host, idle: RefCell::default() }
    }

    pub async fn get(&self, path: &str) -> Result<Reply<'_>, ClientError> {
        self.send(Request::get(path).body(Bytes::new()).map_err(other)?).await
    }

    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Reply<'_>, ClientError> {
        if let Some(host) = &self.host {
            request.headers_mut().entry(HOST).or_insert_with(|| host.clone());
        }
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => Box::pin(self.connect()).await?,
        };
        let mut answer = pin!(connection.sender.send_request(request.map(Full::new)));
        let response = poll_fn(|cx| {
            connection.drive(cx);
            answer.as_mut().poll(cx)
        });
        let (head, body) = response.await.map_err(other)?.into_parts();
        Ok(Reply { status: head.status, headers: head.headers, body, connection: Some(connection), client: self })
    }

    fn take_idle(&self) -> Option<Box<Connection>> {
        let (mut idle, now) = (self.idle.borrow_mut(), Instant::now());
        while idle.pop_front_if(|(since, _)| now - *since > SAFE_IDLE_TIME).is_some() {}
        loop {
            let (_, mut connection) = idle.pop_back()?;
            // Notices whether the server has closed it meanwhile.
            connection.drive(&mut Context::from_waker(Waker::noop()));
            if connection.sender.is_ready() {
                return Some(connection);
            }
        }
    }

    async fn connect(&self) -> Result<Box<Connection>, ClientError> {
        let socket = self.dialer.connect(None).await.map_err(|error| match error {
            DialError::Connect(error) if error.kind() == io::ErrorKind::AddrNotAvailable => ClientError::NoPorts,
            DialError::Connect(error) => other(error),
            error => other(error),
        })?;
        if let Some(tls) = &self.tls {
            tls.secure(&socket, &[b"http/1.1"]).await.map_err(|error| other(super::tls::explain(&error)))?;
        }
        let (sender, driver) = http1::handshake(TokioIo::new(socket)).await.map_err(other)?;
        Ok(Box::new(Connection { sender, driver: Some(driver) }))
    }
}

impl Connection {
    /// hyper reports a failure through the call that it hits.
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.driver.take_if(|driver| Pin::new(driver).poll(cx).is_ready());
    }
}

impl Reply<'_> {
    /// The next bytes of the body, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, ClientError> {
        while !self.body.is_end_stream() {
            let frame = poll_fn(|cx| match Pin::new(&mut self.body).poll_frame(cx) {
                Poll::Pending => {
                    self.connection.iter_mut().for_each(|connection| connection.drive(cx));
                    Pin::new(&mut self.body).poll_frame(cx)
                }
                frame => frame,
            });
            match frame.await.transpose().map_err(other)?.map(Frame::into_data) {
                Some(Ok(data)) => return Ok(Some(data)),
                Some(Err(_trailers)) => {}
                None => break,
            }
        }
        self.client.idle.borrow_mut().extend(self.connection.take().map(|connection| (Instant::now(), connection)));
        Ok(None)
    }

    /// The whole body.
    pub async fn collect(&mut self) -> Result<Vec<u8>, ClientError> {
        let mut body = Vec::new();
        while let Some(data) = self.next().await? {
            body.extend(data);
            if body.len() > MAX_COLLECTED {
                return Err(other(format_args!("its answer is over the limit of {} MiB", MAX_COLLECTED >> 20)));
            }
        }
        Ok(body)
    }

    /// Reads the body to its end, and returns the status.
    pub async fn finish(mut self) -> Result<StatusCode, ClientError> {
        while self.next().await?.is_some() {}
        Ok(self.status)
    }
}

fn other(error: impl std::fmt::Display) -> ClientError {
    ClientError::Other(error.to_string())
}

impl std::fmt::Display for ClientError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            ClientError::NoPorts => "this machine has no free port left",
            ClientError::Other(cause) => cause,
        })
    }
}
