//! Programs that tarpit starts, and that must not outlive it.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tokio::process::Command;

use super::{descriptors, sys};

pub struct Child {
    process: tokio::process::Child,
    /// Its own process group, if it has one. That is killed on drop, and so is whatever the program started.
    group: Option<Pid>,
}

impl Child {
    /// In tarpit's own process group, so that it can use the terminal.
    pub fn start(command: &mut Command) -> Result<Child, String> {
        descriptors::restore_limit_for(command);
        // SAFETY: the closure makes one system call and does not allocate, so it may run between fork and exec.
        unsafe { command.pre_exec(sys::end_with_parent) };
        let started = command.kill_on_drop(true).spawn();
        let process =
            started.map_err(|error| format!("cannot start `{}`: {error}", command.as_std().get_program().display()))?;
        Ok(Child { process, group: None })
    }

    pub fn start_group(command: &mut Command) -> Result<Child, String> {
        let mut child = Child::start(command.process_group(0).stdin(std::process::Stdio::null()))?;
        child.group = child.id();
        Ok(child)
    }

    /// The exit status as a shell would give it.
    pub async fn wait(&mut self) -> std::io::Result<u8> {
        let status = self.process.wait().await?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }

    /// The exit status, if it comes within `patience`.
    pub async fn ended_within(&mut self, patience: Duration) -> Option<u8> {
        tokio::time::timeout(patience, self.wait()).await.ok()?.ok()
    }

    pub fn signal(&self, signal: Signal) {
        // An error means that it has ended already.
        let _ = match self.group {
            Some(group) => Some(kill_process_group(group, signal)),
            None => self.id().map(|id| kill_process(id, signal)),
        };
    }

    /// Asks it to end with `signal`, and kills it if it has not within `patience`.
    pub async fn stop(mut self, signal: Signal, patience: Duration) {
        self.signal(signal);
        let all_ended = async {
            let _ = self.wait().await;
            while self.group.is_some_and(|group| test_kill_process_group(group).is_ok()) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(patience, all_ended).await;
        self.signal(Signal::KILL);
        let _ = self.wait().await;
        self.group = None;
    }

    fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.process.id()? as i32)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}
