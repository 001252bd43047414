//! What the command did in one run.

use std::time::Duration;

use crate::net::Instant;
use crate::relay::Trace;

pub struct Run {
    pub began: Instant,
    pub ended: Instant,
    /// `None` if the command had to be ended.
    pub status: Option<u8>,
    pub traces: Vec<Trace>,
    /// When each of the caller's sockets was first in the watched phase, and when it no longer was.
    pub sockets: Vec<(Instant, Option<Instant>)>,
    /// Time ran out, so more attempts might have followed.
    pub is_cut_off: bool,
    /// How long the proxy must be quiet before the next run can begin.
    pub quiet: Duration,
    pub has_fired: bool,
    /// How many exchanges the fault was still acting on at the end.
    pub still_held: usize,
    pub uploaded: u64,
}
