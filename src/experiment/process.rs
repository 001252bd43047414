//! The user's own programs, started afresh for each variant.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::timeout;

use super::target::{Addresses, Known, Target};
use crate::control::Engine;
use crate::net::{Child, Dialer, Endpoint, Instant};
use crate::spec::yaml::{ConfigError, Node};
use crate::spec::{Files, Scheme, read_name, read_url};
use crate::units;
use crate::units::Time;

const PROBE_INTERVAL: Duration = Duration::from_millis(25);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Process {
    pub name: String,
    command: Vec<String>,
    env: Vec<(String, String)>,
    /// The folder of the experiment file.
    folder: PathBuf,
    ready: Option<Probe>,
    ready_within: Duration,
}

enum Probe {
    /// Ready on any status but a 5xx.
    Http(Target),
    Connect(Endpoint),
}

impl Process {
    pub fn read(name: &Node, node: &Node, files: &mut Files) -> Result<Process, ConfigError> {
        let fields = node.fields(&["command", "env", "ready", "ready_within"])?;
        let command = fields.require("command", "[gunicorn, app:app]")?;
        if command.text().is_ok_and(|text| text.trim().contains(' ')) {
            return Err(command
                .error("no shell splits this: write a list, such as `[gunicorn, app:app]` or `[sh, -c, \"...\"]`"));
        }
        let variable = |(name, value): &(Node, Node)| Ok((name.text()?.to_owned(), value.text()?.to_owned()));
        let probe = |ready: &Node| match read_url(ready.text()?) {
            Ok((Scheme::Tcp, endpoint)) => Ok(Probe::Connect(endpoint)),
            _ => Target::read(ready, None, &Known::default(), files).map(Probe::Http),
        };
        Ok(Process {
            name: name.read(read_name)?,
            command: command.one_or_more(|word| word.text().map(str::to_owned))?,
            env: fields
                .with("env", Node::entries)?
                .unwrap_or_default()
                .iter()
                .map(variable)
                .collect::<Result<_, ConfigError>>()?,
            folder: Path::new(node.origin())
                .parent()
                .filter(|folder| folder.is_dir())
                .unwrap_or(Path::new("."))
                .to_owned(),
            ready: fields.with("ready", probe)?,
            ready_within: fields.read("ready_within", units::period)?.unwrap_or(Duration::from_secs(60)),
        })
    }

    /// Resolves once the program is ready. Its output goes to stderr, since stdout is for results.
    pub async fn start(&self, engine: &Engine, variables: &[(String, String)]) -> Result<Child, String> {
        let blame = |what: &str| format!("the process `{}` {what}", self.name);
        if self.ready.is_some() && self.probe().await.is_ok() {
            return Err(blame("has not been started, but something answers at its `ready` address: stop that first"));
        }
        let stderr = std::io::stderr().as_fd().try_clone_to_owned().map_err(|error| error.to_string())?;
        let mut command = Child::command(&self.command[0]);
        command
            .args(&self.command[1..])
            .envs(variables.iter().chain(&self.env).cloned())
            .current_dir(&self.folder)
            .stdout(stderr);
        let mut child = engine
            .start_program(Child::in_own_group(&mut command))
            .await
            .map_err(|error| blame(&format!("failed: {error}")))?;
        let deadline = Instant::now() + self.ready_within;
        while let Err(cause) = self.probe().await {
            if let Some(status) = child.ended_within(PROBE_INTERVAL).await {
                return Err(blame(&format!("ended with status {status} before it was ready")));
            }
            if Instant::now() >= deadline {
                return Err(blame(&format!("was not ready within {}: {cause}", Time(self.ready_within))));
            }
        }
        Ok(child)
    }

    async fn probe(&self) -> Result<(), String> {
        let probe = async {
            match &self.ready {
                None => Ok(()),
                Some(Probe::Connect(endpoint)) => Dialer::new(endpoint.clone(), Default::default())
                    .connect(None)
                    .await
                    .map(drop)
                    .map_err(|error| error.to_string()),
                Some(Probe::Http(target)) => match target.client(&Addresses::new()).get(&target.path).await {
                    Ok(reply) if reply.status.is_server_error() => Err(format!("it answered {}", reply.status)),
                    reply => reply.map(drop).map_err(|failure| failure.to_string()),
                },
            }
        };
        timeout(PROBE_TIMEOUT, probe).await.unwrap_or(Err("it did not answer".into()))
    }
}
