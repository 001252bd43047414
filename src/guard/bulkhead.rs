//! `bulkhead`: caps how many of the caller's threads one dependency can take.

use std::fmt;
use std::pin::pin;

use futures_util::FutureExt;
use http::request::Parts;

use super::{Answered, Next, Posted, Waiter};
use crate::fault::{Body, Layer, Source};
use crate::grpc::RESOURCE_EXHAUSTED;
use crate::pool::{Pool, PoolSize, Worker};
use crate::syntax::{Mistake, Node};
use crate::units;

pub const ACTIONS: &[&str] = &["queued", "rejected"];

#[derive(Clone, PartialEq)]
pub struct Bulkhead(PoolSize);

impl Bulkhead {
    pub fn read(node: &Node) -> Result<Bulkhead, Mistake> {
        let fields = node.fields_or_short("max", &["max", "queue"])?;
        let max = fields.require("max", "10")?.read(Pool::read_size)?;
        Ok(Bulkhead(PoolSize { workers: max, queue: fields.read("queue", units::whole)?.unwrap_or(0) }))
    }

    pub async fn call(&self, posted: &Posted, next: impl Next, head: Box<Parts>, body: Body) -> Answered {
        let place = posted
            .pool
            .get_or_init(|| Pool::new(self.0))
            .admit()
            .ok_or_else(|| posted.refuse(RESOURCE_EXHAUSTED, "the bulkhead is full"))?;
        let mut turn = pin!(tokio::task::unconstrained(place.worker()));
        let worker = match turn.as_mut().now_or_never() {
            Some(worker) => worker,
            None => {
                posted.meter.count("queued");
                let _queued = next.waiter().queued();
                turn.await
            }
        };
        let response = next.call(head, body).await?;
        Ok(response.map(|body| if body.is_end() { body } else { body.through(worker) }))
    }
}

/// The place stays taken for as long as the answer's body lives.
impl Layer for Worker {}

impl fmt::Display for Bulkhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bulkhead with {}", self.0)
    }
}
