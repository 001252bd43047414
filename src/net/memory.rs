//! Gives freed memory back to the system. The allocator does that only while it is being used.

use std::cell::Cell;
use std::time::Duration;

const QUIET: Duration = Duration::from_secs(1);

thread_local! {
    /// `Some` while a task is waiting for quiet, with whether memory was freed since it last looked.
    static HAS_FREED: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Much may have been freed on this thread. It goes back once this has not been called for a second.
pub fn release_when_quiet() {
    if HAS_FREED.replace(Some(true)).is_none() {
        tokio::task::spawn_local(async {
            while HAS_FREED.replace(Some(false)) == Some(true) {
                tokio::time::sleep(QUIET).await;
            }
            HAS_FREED.set(None);
            super::splice::close_free_pipes();
            // SAFETY: it takes no pointer, and may be called on any thread at any time.
            unsafe { libmimalloc_sys::mi_collect(true) };
        });
    }
}
