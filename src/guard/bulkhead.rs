//! `bulkhead`: caps how many of the caller's threads one dependency can take.

use std::pin::pin;

use futures_util::FutureExt;
use http::request::Parts;

use super::{ActiveGuard, CallResult, Next, Waiter};
use crate::fault::{Body, Layer, Source};
use crate::grpc::RESOURCE_EXHAUSTED;
use crate::pool::{Pool, Worker};
use crate::spec::Bulkhead;

pub const ACTIONS: &[&str] = &["queued", "rejected"];

impl Bulkhead {
    pub async fn call(&self, guard: &ActiveGuard, next: impl Next, head: Box<Parts>, body: Body) -> CallResult {
        let place = guard
            .pool
            .get_or_init(|| Pool::new(self.0))
            .admit()
            .ok_or_else(|| guard.refuse(RESOURCE_EXHAUSTED, "the bulkhead is full"))?;
        let mut turn = pin!(tokio::task::unconstrained(place.worker()));
        let worker = match turn.as_mut().now_or_never() {
            Some(worker) => worker,
            None => {
                guard.meter.count("queued");
                let _queued = next.waiter().queued();
                turn.await
            }
        };
        let response = next.call(head, body).await?;
        Ok(response.map(|body| if body.is_end() { body } else { body.through(worker) }))
    }
}

/// Holds the bulkhead's slot until the response's body is dropped.
impl Layer for Worker {}
