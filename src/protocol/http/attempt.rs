//! One try at a request: the draw, the request's faults, the upstream, and the response's faults.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::edit;
use super::peek::read_start;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::header::{EXPECT, UPGRADE};
use http::request::Parts;
use http::{Method, Response, StatusCode};

use super::Interim;
use super::faulted::Faulted;
use super::upstreams::Upstreams;
use crate::fault::Source;
use crate::fault::{Body, Hold};
use crate::guard::{ActiveGuard, CallResult, Chain, Next, Waiter};
use crate::net::Instant;
use crate::relay::{Exchange, Holder, Side};
use crate::rule::Plan;
use crate::spec::{Framing, MAX_BODY_START};
use crate::spec::{SpoolConfig, Traffic};
use crate::spool::{Received, asks_for_reply, fetch_reply};

/// A body without a length may be a stream that waits for an answer, so a matcher takes what has come by such a pause.
const STREAM_PAUSE: Duration = Duration::from_millis(100);

pub struct Attempts<'a> {
    pub upstreams: &'a Rc<Upstreams>,
    pub exchange: &'a Rc<Exchange>,
    pub interim: Interim<'a>,
    pub client: IpAddr,
}

impl Next for Attempts<'_> {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = CallResult> {
        self.exchange.begin_attempt();
        self.make(head, body)
    }

    fn waiter(&self) -> &impl Waiter {
        self
    }
}

impl Waiter for Attempts<'_> {
    fn queued(&self) -> impl Sized {
        self.exchange.downstream.close_unused_upstream();
        let mut holder = Holder::new(self.exchange);
        holder.set(Hold::Queued, Waker::noop());
        holder
    }

    fn end_attempt(&self) {
        self.exchange.end_attempt();
    }

    fn set_deadline(&self, deadline: Instant, guard: &Arc<ActiveGuard>) {
        self.exchange.set_deadline(deadline, guard);
    }

    fn note_timeout(&self) {
        self.exchange.note_timeout();
    }

    async fn spool(&self, guard: (&ActiveGuard, &SpoolConfig), head: Box<Parts>, body: Body) -> CallResult {
        let ask_for_body =
            || Response::builder().status(StatusCode::CONTINUE).body(()).into_iter().for_each(self.interim);
        let received = Received::read(guard, self.client, head, body, ask_for_body).await?;
        let _queued = self.queued();
        Err(received.store(&self.exchange.downstream.destination.snapshot().spools).await)
    }
}

impl Attempts<'_> {
    /// One attempt, or as many as the guards make.
    pub async fn guarded(&self, head: Box<Parts>, body: Body) -> CallResult {
        let downstream = &self.exchange.downstream;
        let guards = Some(&downstream.destination.snapshot.load().guards).filter(|guards| !guards.is_empty()).cloned();
        let Some(guards) = guards else {
            return self.make(head, body).await;
        };
        if asks_for_reply(&head)
            && let Some(reply) = Box::pin(fetch_reply(&downstream.destination.snapshot().spools, &head)).await
        {
            return Err(reply);
        }
        self.exchange.is_intervened.set(true);
        let chain = Chain::new(&guards, &self.traffic(&head), self);
        chain.call(head, body).await
    }

    async fn make(&self, mut head: Box<Parts>, mut body: Body) -> CallResult {
        let mut plan = match self.draw(&head) {
            Some(plan) => plan,
            None => Box::pin(self.draw_by_body(&mut head, &mut body)).await,
        };
        if plan.may_edit_body() {
            head.headers.remove(ACCEPT_ENCODING);
        }
        self.exchange.is_intervened.update(|so_far| so_far || !plan.is_empty());
        let mut chain = std::mem::take(&mut plan.request);
        let may_upgrade = head.method == Method::CONNECT || head.headers.contains_key(UPGRADE);
        if may_upgrade {
            chain.set_framing(Framing::WebSocket);
        }
        if !chain.is_clear() {
            self.exchange.downstream.close_unused_upstream();
            let mut faulted = Faulted::new(self.exchange, Side::Request, chain, body, may_upgrade);
            faulted.pass_head().await?;
            if head.headers.contains_key(EXPECT) {
                // The body has waited for the head's answer, so it is late by the delay already.
                faulted.chain.end_head_delays();
            }
            body = Body::boxed(faulted);
        }

        self.exchange.reach_upstream();
        // Boxed, so that a held request does not pay for it.
        let mut response = Box::pin(self.upstreams.send(head, body, self.interim)).await?;
        if plan.is_empty() {
            return Ok(response);
        }
        let framing = if self.exchange.is_grpc { Some(Framing::Grpc) } else { framing_of(&response) };
        plan.decide(response.status().as_u16(), framing);
        if !plan.edits.is_empty() {
            Box::pin(edit::apply(plan.edits, &mut response, framing.is_some(), self.exchange)).await;
        }
        let mut chain = plan.response;
        if chain.may_end_with_own_message() {
            // The upstream's length no longer holds.
            if response.headers_mut().remove(CONTENT_LENGTH).is_some() && response.version() == http::Version::HTTP_11 {
                response
                    .headers_mut()
                    .insert(http::header::TRANSFER_ENCODING, http::HeaderValue::from_static("chunked"));
            }
        }
        framing.into_iter().for_each(|framing| chain.set_framing(framing));
        if chain.is_clear() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let (head, mut faulted) =
            (Box::new(head), Faulted::new(self.exchange, Side::Response, chain, body, may_upgrade));
        faulted.pass_head().await.inspect_err(|_| faulted.discard_what_has_arrived())?;
        Ok(Response::from_parts(*head, Body::boxed(faulted)))
    }

    /// `None` if a rule needs the start of the body first.
    fn draw(&self, head: &Parts) -> Option<Plan> {
        let (downstream, rules) =
            (&self.exchange.downstream, &self.exchange.downstream.destination.snapshot.load().rules);
        let keeps_head = rules.acts_on_open_connections() || head.headers.contains_key(UPGRADE);
        downstream.stream_head.replace(keeps_head.then(|| Box::new(head.clone())));
        if rules.all().is_empty() {
            return Some(Plan::default());
        }
        let (traffic, now) = (self.traffic(head), Instant::now());
        (!rules.needs_body(&traffic, now)).then(|| rules.for_exchange(&traffic, now))
    }

    async fn draw_by_body(&self, head: &mut Parts, body: &mut Body) -> Plan {
        // The caller may wait for this before it sends the body, and the upstream has not been asked yet.
        if !body.is_end() && head.headers.remove(EXPECT).is_some() {
            Response::builder().status(StatusCode::CONTINUE).body(()).into_iter().for_each(self.interim);
        }
        let patience = (!head.headers.contains_key(CONTENT_LENGTH)).then_some(STREAM_PAUSE);
        let start = if body.is_end() { Vec::new() } else { read_start(body, MAX_BODY_START, patience).await.0 };
        let traffic = Traffic { body: Some(&start[..start.len().min(MAX_BODY_START)]), ..self.traffic(head) };
        self.exchange.downstream.destination.snapshot.load().rules.for_exchange(&traffic, Instant::now())
    }

    pub fn traffic<'a>(&'a self, head: &'a Parts) -> Traffic<'a> {
        Traffic { client: self.client, ..self.exchange.downstream.traffic() }
            .with_request(head)
            .on_route(self.exchange.route())
    }
}

/// How an answer that is not gRPC divides into messages. A compressed stream does not show that.
fn framing_of(response: &Response<Body>) -> Option<Framing> {
    let has = |name, wanted: &str| {
        let start = response.headers().get(name).and_then(|value| value.as_bytes().get(..wanted.len()));
        start.is_some_and(|start| start.eq_ignore_ascii_case(wanted.as_bytes()))
    };
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS => has(UPGRADE, "websocket").then_some(Framing::WebSocket),
        _ if response.headers().contains_key(CONTENT_ENCODING) && !has(CONTENT_ENCODING, "identity") => None,
        _ if has(CONTENT_TYPE, "text/event-stream") => Some(Framing::ServerSentEvents),
        _ => has(CONTENT_TYPE, "application/x-ndjson").then_some(Framing::Lines),
    }
}
