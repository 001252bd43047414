//! A running tarpit.

use std::fs::{
    File, {self},
};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Origin, Peer, eventually};

pub struct Tarpit {
    child: Child,
    folder: TempDir,
    /// Of the one proxy that [`Tarpit::set_rules`] writes.
    upstream: String,
}

pub fn tarpit_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tarpit"));
    command.env("TARPIT_ADMIN", "0").env("TARPIT_THREADS", "2").stdin(Stdio::null());
    command
}

/// The exit status, stdout and stderr.
pub fn run_to_end(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn one_proxy(upstream: &str, rules: &[&str]) -> String {
    let rules: Vec<_> = rules.iter().map(|rule| format!("{{ {rule} }}")).collect();
    format!("seed: 1\nproxies:\n  p:\n    listen: 0\n    upstream: '{upstream}'\n    rules: [{}]\n", rules.join(", "))
}

impl Tarpit {
    pub fn http(origin: &Origin, rules: &[&str]) -> Tarpit {
        Tarpit::before(&format!("http://{}", origin.address), rules)
    }

    pub fn tcp(origin: &Origin, rules: &[&str]) -> Tarpit {
        Tarpit::before(&format!("tcp://{}", origin.address), rules)
    }

    /// One proxy, named `p`.
    pub fn before(upstream: &str, rules: &[&str]) -> Tarpit {
        Tarpit::with_flags(upstream, rules, &[])
    }

    pub fn with_flags(upstream: &str, rules: &[&str], flags: &[&str]) -> Tarpit {
        let mut tarpit = Tarpit::with_file(&one_proxy(upstream, rules), flags);
        tarpit.upstream = upstream.to_owned();
        tarpit
    }

    pub fn with_file(text: &str, flags: &[&str]) -> Tarpit {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("rules.yaml"), text).unwrap();
        Tarpit::start(tarpit_command().args(["run", "rules.yaml"]).args(flags), folder)
    }

    /// With no proxy at all.
    pub fn empty() -> Tarpit {
        Tarpit::start(tarpit_command().arg("run"), tempfile::tempdir().unwrap())
    }

    /// Runs `command` in `folder`, and waits until it is ready.
    pub fn start(command: &mut Command, folder: TempDir) -> Tarpit {
        let (log, out) =
            (File::create(folder.path().join("log")).unwrap(), File::create(folder.path().join("out")).unwrap());
        let child =
            command.current_dir(&folder).env("TARPIT_PORTS_FILE", "ports").stderr(log).stdout(out).spawn().unwrap();
        let mut tarpit = Tarpit { child, folder, upstream: String::new() };
        eventually("ready", || tarpit.path("ports").exists() || tarpit.child.try_wait().unwrap().is_some());
        tarpit
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// `pointer` leads into the ports file.
    pub fn address_at(&self, pointer: &str) -> SocketAddr {
        let ports: Value = serde_json::from_slice(&fs::read(self.path("ports")).unwrap()).unwrap();
        ports.pointer(pointer).unwrap().as_str().unwrap().parse().unwrap()
    }

    pub fn address(&self) -> SocketAddr {
        self.address_at("/proxies/p")
    }

    pub fn connect(&self) -> Peer {
        Peer::connect(self.address())
    }

    pub fn admin(&self) -> Peer {
        Peer::connect(self.address_at("/admin"))
    }

    /// A request to the admin address. An answer that is not JSON comes back as a string.
    pub fn call(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let answer = self
            .admin()
            .send(format!(
                "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            ))
            .message();
        let text = String::from_utf8(answer.body.clone()).unwrap();
        (answer.word().parse().unwrap(), serde_json::from_str(&text).unwrap_or(text.into()))
    }

    /// Runs a command such as `inject` against this tarpit.
    pub fn steer(&self, arguments: &[&str]) -> (i32, String, String) {
        run_to_end(tarpit_command().args(arguments).env("TARPIT_ADMIN", self.address_at("/admin").to_string()))
    }

    /// The sum of the series that `query` selects: a name without `tarpit_`, then `label=value` words.
    #[track_caller]
    pub fn metric(&self, query: &str) -> f64 {
        self.metric_if_any(query).unwrap_or_else(|| panic!("no series matches `{query}`"))
    }

    /// `None` if there is no such series.
    pub fn metric_if_any(&self, query: &str) -> Option<f64> {
        let text = String::from_utf8(self.admin().get("/metrics").body).unwrap();
        let mut words = query.split(' ');
        let name = format!("tarpit_{}", words.next().unwrap());
        let labels: Vec<_> = words.map(|label| label.replace('=', "=\"") + "\"").collect();
        let selected = |line: &&str| {
            line.split(['{', ' ']).next() == Some(&name) && labels.iter().all(|label| line.contains(label))
        };
        let values = text.lines().filter(selected).map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value)
    }

    #[track_caller]
    pub fn wait_for(&self, query: &str, value: usize) {
        eventually(&format!("{query} = {value}"), || self.metric_if_any(query) == Some(value as f64));
    }

    /// Waits until nothing is in flight, open, active or buffered.
    #[track_caller]
    pub fn wait_until_empty(&self) {
        for gauge in ["in_flight", "connections_open", "buffered_bytes", "oldest_in_flight_seconds"] {
            self.wait_for(gauge, 0);
        }
        // A proxy that has never had a rule has no such series.
        if self.metric_if_any("rule_armed").is_some() {
            self.wait_for("faults_active", 0);
        }
    }

    pub fn set_rules(&self, rules: &[&str]) {
        assert!(self.reload(&one_proxy(&self.upstream, rules)), "{}", self.log());
    }

    /// Returns whether the text was taken.
    pub fn reload(&self, text: &str) -> bool {
        self.after_reload(|| {
            fs::write(self.path("next"), text).unwrap();
            fs::rename(self.path("next"), self.path("rules.yaml")).unwrap();
        })
    }

    /// Makes a change and waits for the reload that it causes. Returns whether that succeeded.
    pub fn after_reload(&self, change: impl FnOnce()) -> bool {
        let (all, good) = (self.metric("config_reloads_total"), self.metric("config_reloads_total result=success"));
        change();
        eventually("a reload", || self.metric("config_reloads_total") > all);
        self.metric("config_reloads_total result=success") > good
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn wait_until_gone(&mut self) {
        eventually("exit", || self.child.try_wait().unwrap().is_some());
    }

    pub fn wait(&mut self) -> i32 {
        self.wait_until_gone();
        self.child.wait().unwrap().code().unwrap()
    }

    /// Zero where there is no `/proc`.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).map_or(0, Iterator::count)
    }

    #[cfg(target_os = "linux")]
    pub fn proc_file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }
}

impl Drop for Tarpit {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.log();
        match std::thread::panicking() {
            true => eprintln!("tarpit's log:\n{log}"),
            false => assert!(!log.contains("panicked"), "{log}"),
        }
    }
}
