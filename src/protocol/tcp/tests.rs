//! The turns of a TCP connection, on paused time.

use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::sleep;

use super::turns::Turns;
use crate::fault::Item;
use crate::metrics::Outcome;
use crate::relay::Side;
use crate::relay::fixture::Fixture;

struct Conversation {
    turns: Turns,
    fixture: Fixture,
}

impl Conversation {
    fn new(keys: &str) -> Conversation {
        crate::net::timer::start_pausable();
        let fixture = Fixture::new(&format!("upstream: 'tcp://a:1', guards: [{{ timeout: 2s }}], {keys}"));
        Conversation { turns: Turns::new(&fixture.downstream), fixture }
    }

    /// A byte arrives. Returns whether the faults let it pass at once.
    fn pass(&mut self, side: Side) -> bool {
        let (cx, mut byte) = (&mut Context::from_waker(Waker::noop()), Some(Item::Data("a".into())));
        let passes = !self.turns.note_read(side, b"") || self.turns.poll_chain(cx, side, &mut byte).is_ready();
        self.turns.note_hold(Waker::noop());
        if passes {
            self.turns.note_sending(side);
        }
        passes
    }

    /// Returns whether the guard has given up by then.
    async fn wait(&mut self, millis: u64) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        let _ = self.turns.poll_timeout(cx, false);
        sleep(Duration::from_millis(millis)).await;
        self.turns.poll_timeout(cx, false).is_ready()
    }
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_later_turn_needs_no_reply_unless_the_proxy_says_so() {
    for always_replies in [false, true] {
        let mut talk = Conversation::new(&format!("always_replies: {always_replies}"));
        assert!(talk.pass(Side::Request) && talk.pass(Side::Response) && talk.pass(Side::Request));
        assert_eq!(talk.wait(3_000).await, always_replies);
        assert_eq!(talk.fixture.totals().in_flight, u64::from(always_replies));
    }
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_late_reply_is_counted_with_its_whole_wait() {
    let mut talk = Conversation::new("");
    assert!(talk.pass(Side::Request) && talk.pass(Side::Response) && talk.pass(Side::Request));
    assert!(!talk.wait(7_000).await && talk.pass(Side::Response));
    assert_eq!((talk.fixture.outcomes(), talk.fixture.totals().caller), (vec![Outcome::Forwarded; 2], (2, 7.0)));
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn a_held_turn_is_timed_from_the_start_of_its_hold() {
    let mut talk = Conversation::new("rules: [{ hang: { at: response, bytes: 1 } }]");
    assert!(talk.pass(Side::Request) && talk.pass(Side::Response) && talk.pass(Side::Request));
    assert!(!talk.wait(5_000).await && !talk.pass(Side::Response));
    assert_eq!([talk.wait(1_999).await, talk.wait(1).await], [false, true]);
}

#[tokio::test(start_paused = true, flavor = "local")]
async fn only_a_late_fin_means_that_the_caller_gave_up() {
    for (millis, outcomes) in [(5, vec![]), (900, vec![Outcome::Abandoned])] {
        let mut talk = Conversation::new("");
        assert!(talk.pass(Side::Request) && !talk.wait(millis).await);
        assert_eq!((talk.turns.note_caller_fin(), talk.fixture.outcomes()), (!outcomes.is_empty(), outcomes));
    }
}
