//! Precise timers: one OS timer per thread over a sorted set of deadlines. Never early.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::marker::PhantomData;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::{Instant, sys};

type Key = (Instant, u64);

#[derive(Default)]
struct Deadlines {
    waiting: BTreeMap<Key, Waker>,
    issued: u64,
    driver: Option<Waker>,
    /// When the driver will next look by itself.
    next_look: Option<Instant>,
}

thread_local! {
    static DEADLINES: RefCell<Deadlines> = RefCell::default();
}

/// Serves this thread's alarms from now on, and tells `on_wake` how late each one rang.
pub fn start(on_wake: impl Fn(Duration) + 'static) -> io::Result<()> {
    let mut clock = sys::Clock::new()?;
    tokio::task::spawn_local(drive(move |cx, deadline| clock.poll_until(cx, deadline), on_wake));
    Ok(())
}

/// Like [`start`], on tokio's clock, which a test can pause.
#[cfg(test)]
pub fn start_pausable() {
    let mut clock = sys::plain::Clock::new().unwrap();
    tokio::task::spawn_local(drive(move |cx, deadline| clock.poll_until(cx, deadline), drop));
}

async fn drive(
    mut poll_until: impl FnMut(&mut Context<'_>, Instant) -> Poll<io::Result<()>>,
    on_wake: impl Fn(Duration),
) {
    let error = poll_fn(|cx| {
        loop {
            let Some(next) = DEADLINES.with_borrow_mut(|deadlines| deadlines.wake_due(cx.waker(), &on_wake)) else {
                return Poll::Pending;
            };
            if let Err(error) = ready!(poll_until(cx, next)) {
                return Poll::Ready(error);
            }
        }
    })
    .await;
    tracing::error!(%error, "the timer failed: delays on this worker no longer end");
}

impl Deadlines {
    fn wake_due(&mut self, driver: &Waker, on_wake: impl Fn(Duration)) -> Option<Instant> {
        self.driver.get_or_insert_with(|| driver.clone()).clone_from(driver);
        let now = Instant::now();
        while let Some(due) = self.waiting.first_entry().filter(|first| first.key().0 <= now) {
            on_wake(now - due.key().0);
            due.remove().wake();
        }
        self.next_look = self.waiting.first_key_value().map(|((deadline, _), _)| *deadline);
        self.next_look
    }

    fn add(&mut self, deadline: Instant, waker: &Waker) -> Key {
        self.issued += 1;
        self.waiting.insert((deadline, self.issued), waker.clone());
        if self.next_look.is_none_or(|next| deadline < next) {
            self.next_look = Some(deadline);
            self.driver.iter().for_each(Waker::wake_by_ref);
        }
        (deadline, self.issued)
    }
}

pub async fn sleep_until(deadline: Instant) {
    let mut alarm = Alarm::default();
    poll_fn(|cx| alarm.poll_until(cx, deadline)).await;
}

/// Runs `work` until `deadline`.
pub async fn within<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut alarm) = (std::pin::pin!(work), Alarm::default());
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Pending => alarm.poll_until(cx, deadline).map(|()| None),
        done => done.map(Some),
    })
    .await
}

/// A place among this thread's deadlines, given up on drop.
#[derive(Default)]
pub struct Alarm {
    key: Option<Key>,
    stays_on_thread: PhantomData<*const ()>,
}

impl Alarm {
    /// Wakes the task at `deadline`, in place of any time set before.
    pub fn set(&mut self, cx: &Context<'_>, deadline: Instant) {
        DEADLINES.with_borrow_mut(|deadlines| {
            if let Some(key) = self.key {
                match deadlines.waiting.get_mut(&key) {
                    Some(waker) if key.0 == deadline => return waker.clone_from(cx.waker()),
                    _ => deadlines.waiting.remove(&key),
                };
            }
            self.key = Some(deadlines.add(deadline, cx.waker()));
        });
    }

    pub fn poll_until(&mut self, cx: &Context<'_>, deadline: Instant) -> Poll<()> {
        if Instant::now() < deadline {
            self.set(cx, deadline);
            return Poll::Pending;
        }
        self.cancel();
        Poll::Ready(())
    }

    /// Whether it has yet to ring, and will do so no later than `deadline`.
    pub fn is_set_by(&self, deadline: Instant) -> bool {
        self.key.is_some_and(|key| {
            key.0 <= deadline && DEADLINES.with_borrow(|deadlines| deadlines.waiting.contains_key(&key))
        })
    }

    pub fn cancel(&mut self) {
        if let Some(key) = self.key.take() {
            // While a thread ends, its deadlines may go before its tasks do.
            let _ = DEADLINES.try_with(|deadlines| deadlines.borrow_mut().waiting.remove(&key));
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "local")]
    async fn alarms_wake_their_task_and_leave_nothing_behind() {
        start(drop).unwrap();
        let mut distant = Alarm::default();
        distant.set(&Context::from_waker(Waker::noop()), Instant::now() + Duration::from_secs(3_600));
        for micros in [3_000, 1, 700] {
            let deadline = Instant::now() + Duration::from_micros(micros);
            sleep_until(deadline).await;
            assert!(Instant::now() >= deadline);
        }
        drop(distant);
        assert!(DEADLINES.with_borrow(|deadlines| deadlines.waiting.is_empty()));
    }
}
