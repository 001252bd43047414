//! `breaker`: stops calling a dependency that keeps failing, and probes it now and then.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;

use http::request::Parts;

use super::{ActiveGuard, CallResult, Next, grpc_status_of, status_of};
use crate::fault::{Abort, Blame, Body};
use crate::grpc::{DATA_LOSS, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE, UNKNOWN};
use crate::net::Instant;
use crate::net::timer::Alarm;
use crate::spec::Breaker;

pub const ACTIONS: &[&str] = &["opened", "rejected"];
/// The gRPC statuses that blame the server.
const SERVER_FAULTS: [u8; 5] = [UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE, DATA_LOSS];
/// The window moves on in this many steps.
const SLICES: u32 = 20;

#[derive(Default)]
pub struct Circuit {
    /// While open: when a probe may next go through.
    next_probe: Option<Instant>,
    is_probing: bool,
    /// Rises with each change of state, so that calls admitted in an earlier state are ignored.
    era: u64,
    slices: VecDeque<Slice>,
}

struct Slice {
    began: Instant,
    calls: u64,
    failures: u64,
}

impl Circuit {
    pub fn states(&self) -> [(&'static str, bool); 3] {
        let is_closed = self.next_probe.is_none();
        let is_half_open = self.is_probing || self.next_probe.is_some_and(|at| at <= Instant::now());
        [("closed", is_closed), ("open", !is_closed && !is_half_open), ("half_open", is_half_open)]
    }
}

impl Breaker {
    pub async fn call(&self, guard: &ActiveGuard, next: impl Next, head: Box<Parts>, body: Body) -> CallResult {
        let started = Instant::now();
        let era = self
            .admit(&mut guard.circuit.lock(), started)
            .ok_or_else(|| guard.refuse(UNAVAILABLE, "the circuit breaker is open"))?;
        let mut verdict = Verdict { breaker: self, guard, era: Some(era) };
        let (mut call, mut alarm) = (pin!(next.call(head, body)), Alarm::default());
        let outcome = poll_fn(|cx| {
            // A slow call fails the moment that it is slow: a hung one would otherwise never be counted.
            if self.slower_than.is_some_and(|limit| alarm.poll_until(cx, started + limit).is_ready()) {
                verdict.give(true);
            }
            call.as_mut().poll(cx)
        })
        .await;
        verdict.give(match (&outcome, status_of(&outcome), grpc_status_of(&outcome)) {
            (Err(Abort { blame: Blame::Caller, .. }), ..) => false,
            (_, None, None) => true,
            (_, status, grpc) => {
                status.is_some_and(|status| status.is_server_error())
                    || grpc.is_some_and(|code| SERVER_FAULTS.contains(&code))
            }
        });
        outcome
    }

    /// Returns the current era if the call may pass. If a probe outlasts `open_for`, another is admitted, and the first
    /// to end decides.
    fn admit(&self, circuit: &mut Circuit, now: Instant) -> Option<u64> {
        match circuit.next_probe {
            Some(at) if now < at => return None,
            Some(_) => (circuit.is_probing, circuit.next_probe) = (true, Some(now + self.open_for)),
            None => {}
        }
        Some(circuit.era)
    }

    /// Returns whether this opens the breaker.
    fn record(&self, circuit: &mut Circuit, era: u64, failed: bool, now: Instant) -> bool {
        if circuit.era != era {
            return false;
        }
        let opens = if circuit.is_probing { failed } else { self.count(&mut circuit.slices, failed, now) };
        if opens {
            *circuit = self.opened(circuit, now);
        } else if circuit.is_probing {
            *circuit = Circuit { era: era + 1, ..Circuit::default() };
        }
        opens
    }

    /// Returns whether the window now has too many failures.
    fn count(&self, slices: &mut VecDeque<Slice>, failed: bool, now: Instant) -> bool {
        while slices.pop_front_if(|slice| now - slice.began >= self.window).is_some() {}
        match slices.back_mut().filter(|slice| now - slice.began < self.window / SLICES) {
            Some(slice) => (slice.calls, slice.failures) = (slice.calls + 1, slice.failures + u64::from(failed)),
            None => slices.push_back(Slice { began: now, calls: 1, failures: failed.into() }),
        }
        let (calls, failures) =
            slices.iter().fold((0, 0), |(calls, failures), slice| (calls + slice.calls, failures + slice.failures));
        calls >= self.min_calls && failures as f64 / calls as f64 >= self.failure_rate
    }

    fn opened(&self, before: &Circuit, now: Instant) -> Circuit {
        Circuit { next_probe: Some(now + self.open_for), era: before.era + 1, ..Circuit::default() }
    }
}

/// Counts a call once. A call that its caller or an outer timeout abandons counts as failed.
struct Verdict<'a> {
    breaker: &'a Breaker,
    guard: &'a ActiveGuard,
    era: Option<u64>,
}

impl Verdict<'_> {
    fn give(&mut self, failed: bool) {
        if self
            .era
            .take()
            .is_some_and(|era| self.breaker.record(&mut self.guard.circuit.lock(), era, failed, Instant::now()))
        {
            self.guard.meter.count("opened");
        }
    }
}

impl Drop for Verdict<'_> {
    fn drop(&mut self) {
        self.give(true);
    }
}
