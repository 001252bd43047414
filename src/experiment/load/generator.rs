//! Sends a load. Latency runs from when a request was due, not from when it could be sent, so a stall is never hidden.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::Exp1;
use tokio::task::{coop, spawn_local};

use super::ledger::{Ledger, Result};
use super::{Load, Pattern};
use crate::experiment::meters::LoadMeter;
use crate::experiment::target::Addresses;
use crate::net::client::{Client, ClientError};
use crate::net::{Instant, timer};
use crate::spec::{Latency, stable_hash};

/// Bounds memory. A larger backlog would only show that the rate is too high.
const MAX_IN_FLIGHT: u64 = 100_000;

struct Generator {
    load: Arc<Load>,
    client: Client,
    ledger: Arc<Mutex<Ledger>>,
    meter: LoadMeter,
    end: Instant,
}

/// Starts sending on this thread, for the time that the ledger covers.
pub fn generate(load: Arc<Load>, ledger: Arc<Mutex<Ledger>>, meter: LoadMeter, addresses: &Addresses, seed: u64) {
    let key = stable_hash(&[&seed.to_string(), "load", &load.name]);
    let (start, end) = ledger.lock().span();
    let generator = Rc::new(Generator { client: load.target.client(addresses), load, ledger, meter, end });
    let rng = |n: u64| Xoshiro256PlusPlus::seed_from_u64(key.wrapping_add(n));
    match generator.load.pattern {
        Pattern::Open { rate, at_random } => {
            drop(spawn_local(generator.open_loop(start, rate, at_random.then(|| rng(0)))))
        }
        Pattern::Closed { users, think } => {
            (0..users).for_each(|n| drop(spawn_local(generator.clone().user(start, think, rng(n)))))
        }
    }
}

impl Generator {
    async fn open_loop(self: Rc<Self>, start: Instant, rate: f64, mut random: Option<Xoshiro256PlusPlus>) {
        // Starts half a gap in, so that even arrivals do not fall on the very instant at which a phase changes.
        let (mut gaps, length) = (-0.5, (self.end - start).as_secs_f64());
        loop {
            gaps += random.as_mut().map_or(1.0, |rng| rng.sample(Exp1));
            if gaps / rate >= length {
                return self.ledger.lock().note_all_sent();
            }
            let due = start + Duration::from_secs_f64((gaps / rate).max(0.0));
            timer::sleep_until(due).await;
            coop::consume_budget().await;
            let mut ledger = self.ledger.lock();
            if ledger.in_flight() >= MAX_IN_FLIGHT {
                ledger.note_unsent();
                continue;
            }
            let (ticket, generator) = (ledger.note_sent(due), self.clone());
            spawn_local(async move { generator.call(due, ticket).await });
        }
    }

    async fn user(self: Rc<Self>, mut due: Instant, think: Option<Latency>, mut rng: Xoshiro256PlusPlus) {
        while due < self.end {
            timer::sleep_until(due).await;
            let ticket = self.ledger.lock().note_sent(due);
            due = self.call(due, ticket).await + think.map_or(Duration::ZERO, |think| think.sample(&mut rng));
            coop::consume_budget().await;
        }
    }

    /// Returns when the call ended.
    async fn call(&self, due: Instant, ticket: usize) -> Instant {
        let lag = due.elapsed();
        let call = async { self.client.send(self.load.request()).await?.finish().await };
        let answer = timer::within(due + self.load.timeout, call).await;
        let now = Instant::now();
        let result = match &answer {
            _ if now >= due + self.load.timeout => Result::TimedOut,
            Some(Ok(status)) if self.load.ok.contains(status.as_u16()) => Result::Ok,
            None | Some(Ok(StatusCode::GATEWAY_TIMEOUT)) => Result::TimedOut,
            Some(_) => Result::Failed,
        };
        self.meter.record(result.label(), result.counts_in_latency(now - due).then_some(now - due));
        let mut ledger = self.ledger.lock();
        ledger.note_ended(ticket, lag, now, result);
        if matches!(answer, Some(Err(ClientError::NoPorts))) {
            ledger.note_unsent();
        }
        now
    }
}
