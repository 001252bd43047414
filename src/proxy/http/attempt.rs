//! One try at a request: the draw, the request's faults, the upstream, and the response's faults.

use std::rc::Rc;

use http::header::{EXPECT, UPGRADE};
use http::request::Parts;
use http::{Method, Response};

use super::Interim;
use super::faulted::Faulted;
use super::upstreams::Upstreams;
use crate::fault::{Body, Break};
use crate::net::Instant;
use crate::proxy::exchange::Exchange;
use crate::proxy::tcp::Side;
use crate::rule::{Plan, Traffic};

pub struct Attempts<'a> {
    pub upstreams: &'a Rc<Upstreams>,
    pub exchange: &'a Rc<Exchange>,
    pub interim: Interim<'a>,
}

impl Attempts<'_> {
    pub async fn make(&self, head: Box<Parts>, mut body: Body) -> Result<Response<Body>, Break> {
        let mut plan = self.draw(&head);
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
        let response = self.upstreams.send(head, body, self.interim).await?;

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
        let caller = &self.exchange.caller;
        let rules = &caller.proxy.setup.load().rules;
        if rules.all().is_empty() {
            return Plan::default();
        }
        let traffic = Traffic::request(caller.peer.ip(), head);
        self.exchange.with_route(|route| rules.for_request(&traffic.on_route(route), Instant::now()))
    }
}
