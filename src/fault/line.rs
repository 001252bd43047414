//! The timetable of a throttle, which several streams may share.

use std::time::Duration;

use crate::net::Instant;

/// A stream that falls this far behind its timetable catches up. One that paused for longer has earned no burst.
const CATCH_UP: Duration = Duration::from_millis(50);

/// A line of fixed speed, booked one piece after another.
#[derive(Default)]
pub struct SharedLine {
    pub free_at: Option<Instant>,
}

impl SharedLine {
    /// Books a piece that takes `time`, and returns when it will have passed.
    pub fn book(&mut self, time: Duration, now: Instant) -> Instant {
        let start = self.free_at.filter(|free_at| now <= *free_at + CATCH_UP).unwrap_or(now);
        *self.free_at.insert(start + time)
    }
}
