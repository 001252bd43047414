//! Programs that tarpit starts. Neither they nor anything that they start outlives it.

use std::io;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::Command;
#[cfg(target_os = "linux")]
use {
    super::trap::{Trap, TrapError},
    tokio::io::{AsyncWriteExt, Interest},
};

use super::{descriptors, supervisor};

static IGNORED_HANGUPS: OnceLock<bool> = OnceLock::new();

/// To be called before tarpit listens for SIGHUP, so that its programs stay under any `nohup`.
pub fn remember_nohup() {
    IGNORED_HANGUPS.get_or_init(|| {
        // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only reads the present one.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    });
}

/// A program, with all that it starts. Dropping this kills them.
pub struct Child {
    /// To its [`supervisor`].
    channel: UnixStream,
    status: Option<u8>,
}

impl Child {
    /// The caller adds arguments, variables and streams, and then calls [`Child::start`].
    pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
        // On Linux this name still works after the file has been replaced.
        let own = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe().unwrap_or_default()
        };
        let mut command = Command::new(own);
        command.arg0("tarpit").arg(supervisor::COMMAND).arg(program);
        command
    }

    /// Sets a command apart from the terminal, so that Ctrl-C reaches only tarpit.
    pub fn in_own_group(command: &mut Command) -> &mut Command {
        command.process_group(0).stdin(Stdio::null())
    }

    /// The program that `command` is to run.
    pub fn program_of(command: &Command) -> &std::path::Path {
        command.as_std().get_args().nth(1).unwrap_or_default().as_ref()
    }

    pub async fn start(command: &mut Command) -> Result<Child, String> {
        let started = async { Child::start_supervisor(command)?.0.await_start().await }.await;
        started.map_err(|error| cannot_start(command, &error))
    }

    /// Starts a program under a trap, unless `serve` refuses. `serve` must have the trap's calls answered from then on.
    #[cfg(target_os = "linux")]
    pub async fn start_trapped(
        command: &mut Command,
        serve: impl FnOnce(Result<Trap, TrapError>) -> Result<(), String>,
    ) -> Result<Child, String> {
        let started = async {
            let (mut child, supervisor) = Child::start_supervisor(command.env(supervisor::TRAP, "1"))?;
            let trap = child.channel.async_io(Interest::READABLE, || Trap::receive(&child.channel, supervisor)).await?;
            if let Err(refusal) = serve(trap) {
                // Any byte would let the program start, so the channel closes without one.
                child.channel.shutdown().await?;
                return Ok(Err(refusal));
            }
            child.channel.write_u8(0).await?;
            child.await_start().await.map(Ok)
        };
        started.await.map_err(|error| cannot_start(command, &error))?
    }

    async fn await_start(mut self) -> io::Result<Child> {
        match self.channel.read_u8().await? {
            0 => Ok(self),
            error => Err(io::Error::from_raw_os_error(error.into())),
        }
    }

    /// Also returns the supervisor's process id.
    fn start_supervisor(command: &mut Command) -> io::Result<(Child, i32)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let number = theirs.as_raw_fd();
        descriptors::restore_limit_for(command);
        let ignores_hangups = IGNORED_HANGUPS.get() == Some(&true);
        // SAFETY: the closure only makes system calls and does not allocate, so it may run between fork and exec.
        // `theirs` stays open until after the fork.
        unsafe {
            command.pre_exec(move || {
                if ignores_hangups {
                    libc::signal(libc::SIGHUP, libc::SIG_IGN);
                }
                Ok(fcntl_setfd(std::os::fd::BorrowedFd::borrow_raw(number), FdFlags::empty())?)
            })
        };
        let supervisor = command.env(supervisor::CHANNEL, number.to_string()).spawn()?.id().unwrap_or_default();
        drop(theirs);
        ours.set_nonblocking(true)?;
        Ok((Child { channel: UnixStream::from_std(ours)?, status: None }, supervisor as i32))
    }

    /// The program's exit status, as a shell would give it. What it started may still be running.
    pub async fn wait(&mut self) -> io::Result<u8> {
        if self.status.is_none() {
            self.status = Some(self.channel.read_u8().await?);
        }
        Ok(self.status.unwrap_or_default())
    }

    /// The exit status, if it comes within `timeout`.
    pub async fn ended_within(&mut self, timeout: Duration) -> Option<u8> {
        tokio::time::timeout(timeout, self.wait()).await.ok()?.ok()
    }

    /// Signals the program and all that it has started.
    pub fn signal(&self, signal: Signal) {
        send(&socket2::SockRef::from(&self.channel), signal);
    }

    /// A way to signal them while waiting for them.
    pub fn signaller(&self) -> io::Result<Signaller> {
        socket2::SockRef::from(&self.channel).try_clone().map(Signaller)
    }

    /// Asks all to end with `signal`, and kills those that have not within `timeout`. Returns the program's status.
    pub async fn stop(&mut self, signal: Signal, timeout: Duration) -> io::Result<u8> {
        self.signal(signal);
        if tokio::time::timeout(timeout, self.wait_for_all()).await.is_err() {
            self.signal(Signal::KILL);
            self.wait_for_all().await;
        }
        self.wait().await
    }

    /// The supervisor ends with the last of them, which closes the channel.
    async fn wait_for_all(&mut self) {
        let _ = self.wait().await;
        let _ = self.channel.read_u8().await;
    }
}

pub struct Signaller(socket2::Socket);

impl Signaller {
    pub fn send(&self, signal: Signal) {
        send(&self.0, signal);
    }
}

fn send(mut channel: &socket2::Socket, signal: Signal) {
    // An error means that all of them have ended already.
    let _ = channel.write(&[signal.as_raw() as u8]);
}

fn cannot_start(command: &Command, error: &io::Error) -> String {
    format!("cannot start `{}`: {error}", Child::program_of(command).display())
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
