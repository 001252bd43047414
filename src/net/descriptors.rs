//! Rations file descriptors, so that traffic can never take those that the admin port and reloading need.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Standard streams, the control runtime, files being reloaded and DNS look-ups.
const RESERVED: u64 = 16;
const RESERVED_PER_WORKER: u64 = 5;
/// The soft limit where the hard one is unlimited, as on macOS, which refuses more than this.
const UNLIMITED: u64 = 10_240;

static RATION: AtomicU64 = AtomicU64::new(u64::MAX);
static USED: AtomicU64 = AtomicU64::new(0);
static REFUSALS: AtomicU64 = AtomicU64::new(0);
static INHERITED: OnceLock<Rlimit> = OnceLock::new();

/// Raises the soft limit as far as allowed, and returns the limit now in force.
pub fn raise_limit(workers: usize) -> u64 {
    let inherited = *INHERITED.get_or_init(|| getrlimit(Resource::Nofile));
    let wanted = inherited.maximum.unwrap_or(UNLIMITED).max(inherited.current.unwrap_or(0));
    // On failure the inherited limit stays, and is what gets rationed.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..inherited });
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let reserved = RESERVED + admin_allowance() as u64 + RESERVED_PER_WORKER * workers as u64;
    RATION.store(limit.saturating_sub(reserved).max(limit / 4), Relaxed);
    limit
}

/// Starts `command` under the limit that tarpit itself was given, since a raised one breaks users of `select`.
pub(super) fn restore_limit_for(command: &mut tokio::process::Command) {
    if let Some(&inherited) = INHERITED.get() {
        // SAFETY: the closure makes one system call and does not allocate, so it may run between fork and exec.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, inherited)?)) };
    }
}

/// The descriptors that one proxy has. The more it has, the more it must leave free, so its flood spares the others.
#[derive(Clone, Default)]
pub struct Account(Arc<AtomicU64>);

/// One descriptor of the ration, given back on drop.
pub(super) struct Descriptor(Account);

impl Descriptor {
    /// Stops earlier than an upstream's, so that callers who are already in can still reach their upstream.
    pub fn for_caller(account: &Account) -> io::Result<Descriptor> {
        Self::leaving_free(account, |own| (own / 3).clamp(4, 2_048))
    }

    pub fn for_upstream(account: &Account) -> io::Result<Descriptor> {
        Self::leaving_free(account, |own| (own / 8).min(512))
    }

    pub fn for_listener() -> Descriptor {
        Descriptor::take(&Account::default())
    }

    fn leaving_free(account: &Account, spare: impl Fn(u64) -> u64) -> io::Result<Descriptor> {
        let descriptor = Descriptor::take(account);
        if USED.load(Relaxed) + spare(account.0.load(Relaxed)) > RATION.load(Relaxed) {
            REFUSALS.fetch_add(1, Relaxed);
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Ok(descriptor)
    }

    fn take(account: &Account) -> Descriptor {
        USED.fetch_add(1, Relaxed);
        account.0.fetch_add(1, Relaxed);
        Descriptor(account.clone())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        USED.fetch_sub(1, Relaxed);
        self.0.0.fetch_sub(1, Relaxed);
    }
}

pub fn are_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// How many descriptors traffic and listeners may have.
#[cfg(target_os = "linux")]
pub fn ration() -> usize {
    usize::try_from(RATION.load(Relaxed)).unwrap_or(usize::MAX)
}

/// How often the ration has been too small.
pub fn refusals() -> u64 {
    REFUSALS.load(Relaxed)
}

/// How many connections the admin listeners may have open, all together.
pub fn admin_allowance() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 32).clamp(16, 512) as usize
}
