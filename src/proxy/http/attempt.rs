//! One try at a request: the draw, the request's faults, the upstream, and the response's faults.

use std::net::IpAddr;
use std::path::Path;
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
use crate::guard::{self, Answered, Chain, Next, Posted, Waiter};
use crate::net::Instant;
use crate::proxy::exchange::{Exchange, Side};
use crate::proxy::hold::Holder;
use crate::rule::{Plan, Traffic};

pub struct Attempts<'a> {
    pub upstreams: &'a Rc<Upstreams>,
    pub exchange: &'a Rc<Exchange>,
    pub interim: Interim<'a>,
    pub client: IpAddr,
}

impl Next for Attempts<'_> {
    fn call(&self, head: Box<Parts>, body: Body) -> impl Future<Output = Answered> {
        self.exchange.begin_attempt();
        self.make(head, body)
    }

    fn waiter(&self) -> &impl Waiter {
        self
    }
}

impl Waiter for Attempts<'_> {
    fn queued(&self) -> impl Sized {
        let mut holder = Holder::new(self.exchange);
        holder.set(Hold::Queued, Waker::noop());
        holder
    }

    fn end_attempt(&self) {
        self.exchange.end_attempt();
    }

    fn set_deadline(&self, deadline: Instant, guard: &Arc<Posted>) {
        self.exchange.set_deadline(deadline, guard);
    }

    fn note_timeout(&self) {
        self.exchange.note_timeout();
    }

    fn ask_for_body(&self) {
        Response::builder().status(StatusCode::CONTINUE).body(()).into_iter().for_each(self.interim);
    }

    fn has_spool_in(&self, dir: &Path) -> bool {
        self.exchange
            .caller
            .proxy
            .setup
            .load()
            .guards
            .iter()
            .filter_map(|posted| posted.guard.spool())
            .any(|spool| spool.dir == dir)
    }

    fn ends(&self) -> (IpAddr, String) {
        (self.client, self.exchange.caller.proxy.setup.load().upstream().identity())
    }
}

impl Attempts<'_> {
    /// One attempt, or as many as the guards make.
    pub async fn guarded(&self, head: Box<Parts>, body: Body) -> Answered {
        let caller = &self.exchange.caller;
        let guards = Some(&caller.proxy.setup.load().guards).filter(|guards| !guards.is_empty()).cloned();
        let Some(guards) = guards else {
            return self.make(head, body).await;
        };
        if let Some(spool) = guard::spool_asked(&guards, &head) {
            return Err(Box::pin(guard::fetch_reply(&guards, spool, &head)).await);
        }
        self.exchange.is_intervened.set(true);
        let chain = Chain::new(&guards, &self.traffic(&head), self);
        chain.call(head, body).await
    }

    async fn make(&self, head: Box<Parts>, mut body: Body) -> Answered {
        let mut plan = self.draw(&head);
        self.exchange.is_intervened.update(|so_far| so_far || !plan.is_empty());
        let lane = std::mem::take(&mut plan.request);
        let may_upgrade = head.method == Method::CONNECT || head.headers.contains_key(UPGRADE);
        if !lane.is_clear() {
            let mut faulted = Faulted::new(self.exchange, Side::Request, lane, body, may_upgrade);
            faulted.pass_head().await?;
            if head.headers.contains_key(EXPECT) {
                // The body has waited for the head's answer, so it is late by the delay already.
                faulted.lane.end_head_delays();
            }
            body = Body::boxed(faulted);
        }

        self.exchange.reach_upstream();
        // Boxed, so that a held request does not pay for it.
        let response = Box::pin(self.upstreams.send(head, body, self.interim)).await?;

        let lane = plan.response(response.status().as_u16());
        if lane.is_clear() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let (head, mut faulted) =
            (Box::new(head), Faulted::new(self.exchange, Side::Response, lane, body, may_upgrade));
        faulted.pass_head().await.inspect_err(|_| faulted.discard_what_has_arrived())?;
        Ok(Response::from_parts(*head, Body::boxed(faulted)))
    }

    fn draw(&self, head: &Parts) -> Plan {
        match &self.exchange.caller.proxy.setup.load().rules {
            rules if rules.all().is_empty() => Plan::default(),
            rules => rules.for_request(&self.traffic(head), Instant::now()),
        }
    }

    pub fn traffic<'a>(&'a self, head: &'a Parts) -> Traffic<'a> {
        Traffic::request(self.client, head).on_route(self.exchange.route())
    }
}
