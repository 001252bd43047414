//! One try at a request: the draw, the request's faults, the upstream, and the response's faults.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use http::header::{EXPECT, UPGRADE};
use http::request::Parts;
use http::{Method, Response, StatusCode};

use super::Interim;
use super::faulted::Faulted;
use super::upstreams::Upstreams;
use crate::fault::{Body, Hold};
use crate::guard::{ActiveGuard, CallResult, Chain, Next, Waiter};
use crate::net::Instant;
use crate::relay::{Exchange, Holder, Side};
use crate::rule::Plan;
use crate::spec::{SpoolConfig, Traffic};
use crate::spool::{Received, asks_for_reply, fetch_reply};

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

    async fn make(&self, head: Box<Parts>, mut body: Body) -> CallResult {
        let mut plan = self.draw(&head);
        self.exchange.is_intervened.update(|so_far| so_far || !plan.is_empty());
        let chain = std::mem::take(&mut plan.request);
        let may_upgrade = head.method == Method::CONNECT || head.headers.contains_key(UPGRADE);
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
        let response = Box::pin(self.upstreams.send(head, body, self.interim)).await?;

        let chain = plan.response(response.status().as_u16());
        if chain.is_clear() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let (head, mut faulted) =
            (Box::new(head), Faulted::new(self.exchange, Side::Response, chain, body, may_upgrade));
        faulted.pass_head().await.inspect_err(|_| faulted.discard_what_has_arrived())?;
        Ok(Response::from_parts(*head, Body::boxed(faulted)))
    }

    fn draw(&self, head: &Parts) -> Plan {
        match &self.exchange.downstream.destination.snapshot.load().rules {
            rules if rules.all().is_empty() => Plan::default(),
            rules => rules.for_request(&self.traffic(head), Instant::now()),
        }
    }

    pub fn traffic<'a>(&'a self, head: &'a Parts) -> Traffic<'a> {
        Traffic::request(self.client, head).by(self.exchange.downstream.caller()).on_route(self.exchange.route())
    }
}
