//! Why a command cannot be intercepted, and what to do instead.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const USE_THE_GATEWAY: &str = "use `--gateway PORT` in place of `--intercept`, which catches the clients that obey HTTP_PROXY, or give each dependency a proxy with `listen` and `upstream`";
pub const ABOUT_CONTAINERS: &str = "containers are started by a daemon, so their connections are not the command's: run tarpit inside the container, or run `tarpit run --gateway` as a service and name it in the others' HTTP_PROXY";
const CONTAINER_TOOLS: [&str; 5] = ["docker", "docker-compose", "podman", "podman-compose", "nerdctl"];
const SET_UID_OR_GID: u32 = 0o6000;

/// Refuses a program that would start, but whose connections would be missed or which would not work.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub fn check(program: &Path) -> Result<(), String> {
    if program.file_name().is_some_and(|name| CONTAINER_TOOLS.iter().any(|tool| name == *tool)) {
        return Err(ABOUT_CONTAINERS.into());
    }
    let folders = std::env::var_os("PATH").filter(|_| program.components().count() == 1);
    let candidates: Vec<PathBuf> = match &folders {
        Some(folders) => std::env::split_paths(folders).map(|folder| folder.join(program)).collect(),
        None => vec![program.to_owned()],
    };
    let (file, user) = (candidates.iter().find_map(|path| path.metadata().ok()), rustix::process::geteuid());
    match file.is_some_and(|file| file.mode() & SET_UID_OR_GID != 0 && file.uid() != user.as_raw() && !user.is_root()) {
        true => Err("it is a set-uid or set-gid program, and would run without its privileges: start tarpit itself with them, as in `sudo tarpit run`".into()),
        false => Ok(()),
    }
}

#[cfg(not(target_os = "linux"))]
pub struct Commands;

#[cfg(not(target_os = "linux"))]
impl Commands {
    pub fn new(_: &std::sync::Arc<super::interceptor::Interceptor>) -> Commands {
        Commands
    }

    pub async fn start(&self, _: &mut tokio::process::Command) -> Result<crate::net::Child, String> {
        Err(format!("only Linux can intercept a command: {USE_THE_GATEWAY}"))
    }

    pub fn listeners(&self) -> Vec<std::net::SocketAddr> {
        Vec::new()
    }
}
