//! The command after `--`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;

use super::common::Process;
use crate::net::descriptors;

pub struct Child(tokio::process::Child);

impl Child {
    /// The command learns each proxy's address from `TARPIT_PROXY_<NAME>`, which makes port 0 usable.
    pub fn start(program: &OsString, arguments: &[OsString], process: &Process) -> Result<Child, String> {
        let mut command = Command::new(program);
        command.args(arguments).kill_on_drop(true);
        for proxy in process.engine().proxies().iter() {
            let name = proxy.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            command.env(format!("TARPIT_PROXY_{name}"), proxy.setup().address.to_string());
        }
        command.envs(process.admin_address().map(|address| ("TARPIT_ADMIN", address.to_string())));
        descriptors::restore_limit_for(&mut command);
        command.spawn().map(Child).map_err(|error| format!("cannot start `{}`: {error}", program.display()))
    }

    /// The exit status as a shell would give it.
    pub async fn wait(&mut self) -> std::io::Result<u8> {
        let status = self.0.wait().await?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }

    pub fn signal(&self, signal: Signal) {
        // An error means that it has ended already.
        let _ = self.0.id().and_then(|id| Pid::from_raw(id as i32)).map(|pid| kill_process(pid, signal));
    }
}
