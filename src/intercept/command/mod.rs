//! The first way in: tarpit starts the program, and steers each `connect` that matches to a listener of its own.

mod arrivals;
mod dns;
mod inlet;
mod programs;
mod stall;
mod steered;
mod steering;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use steering::Steering;
use tokio::process::Command;

use super::interceptor::Interceptor;
use super::obstacles::{self, USE_THE_GATEWAY};
use crate::net::Child;
use crate::net::trap::{Trap, TrapError};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(250);

/// The programs that are intercepted. They share one view of who listens where.
pub struct Commands {
    interceptor: Arc<Interceptor>,
    steering: OnceLock<Arc<Steering>>,
}

impl Commands {
    pub fn new(interceptor: &Arc<Interceptor>) -> Commands {
        Commands { interceptor: interceptor.clone(), steering: OnceLock::new() }
    }

    /// `command` comes from [`Child::command`].
    pub async fn start(&self, command: &mut Command) -> Result<Child, String> {
        let program = Child::program_of(command).to_owned();
        let blame = |why: String| format!("cannot intercept `{}`: {why}", program.display());
        obstacles::check(&program).map_err(blame)?;
        Child::start_trapped(command, |trap| {
            self.serve(trap.map_err(explain).map_err(blame)?).map_err(|error| blame(error.to_string()))
        })
        .await
    }

    /// The listeners to which connects are steered.
    pub fn listeners(&self) -> Vec<SocketAddr> {
        self.steering.get().map(|steering| steering.inlets.listeners()).unwrap_or_default()
    }

    /// Each trap has a thread of its own, since the kernel hands a call over fastest to one that is blocked on it.
    fn serve(&self, trap: Trap) -> std::io::Result<()> {
        let is_first = self.steering.get().is_none();
        let steering = self.steering.get_or_init(|| Arc::new(Steering::new(&self.interceptor))).clone();
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        if is_first {
            let steering = Arc::downgrade(&steering);
            thread("housekeeping").spawn(move || keep_house(&steering))?;
        }
        thread("connects").spawn(move || std::iter::from_fn(|| trap.next()).for_each(|call| steering.answer(call)))?;
        Ok(())
    }
}

fn keep_house(steering: &Weak<Steering>) -> Option<()> {
    loop {
        std::thread::sleep(HOUSEKEEPING_INTERVAL);
        steering.upgrade()?.keep_house();
    }
}

fn explain(error: TrapError) -> String {
    let why = match error {
        TrapError::Filter(error) => match error.raw_os_error() {
            Some(libc::EBUSY) => {
                let advice = "if that is an outer `tarpit run --intercept`, give the patterns and rules to that one";
                return format!(
                    "another program supervises this one's system calls, and Linux allows only one: {advice}; or {USE_THE_GATEWAY}"
                );
            }
            Some(libc::EINVAL) => "that needs Linux 5.19 or later, with seccomp filters".into(),
            _ => format!("a seccomp filter is not allowed here, perhaps by a container's profile ({error})"),
        },
        TrapError::Memory(error) => format!(
            "tarpit may not read the memory of its own children, which a container's profile or a `kernel.yama.ptrace_scope` above 1 forbids ({error})"
        ),
    };
    format!("{why}: {USE_THE_GATEWAY}")
}
