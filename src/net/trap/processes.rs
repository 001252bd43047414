//! What `/proc` says about another process.

use std::fs;
use std::os::unix::fs::MetadataExt;

/// A process's listening sockets are among its first descriptors, and it may have a million.
const MAX_DESCRIPTORS_READ: usize = 1_024;

/// The kernel keeps only so many bytes of a name.
const CUT_NAME: usize = 15;

pub struct Status {
    pub name: String,
    pub parent: i32,
    /// Tells it from an earlier process of the same number.
    pub started: u64,
}

pub fn status(process: i32) -> Option<Status> {
    let text = String::from_utf8_lossy(&fs::read(format!("/proc/{process}/stat")).ok()?).into_owned();
    // The name stands in parentheses, and may hold anything.
    let (name, fields) = text.split_once('(')?.1.rsplit_once(')')?;
    let mut fields = fields.split_whitespace();
    let (parent, started) = (fields.nth(1)?.parse().ok()?, fields.nth(17)?.parse().ok()?);
    let whole_name = || {
        let words = String::from_utf8_lossy(&fs::read(format!("/proc/{process}/cmdline")).ok()?).into_owned();
        words
            .split('\0')
            .take(2)
            .filter_map(|word| word.rsplit('/').next())
            .find(|file| file.starts_with(name))
            .map(|file| file.chars().take(100).collect::<String>())
    };
    let name = (name.len() == CUT_NAME).then(whole_name).flatten().unwrap_or(name.to_owned());
    Some(Status { name: name.replace(char::is_control, "?"), parent, started })
}

pub fn process_of(thread: i32) -> Option<i32> {
    let text = fs::read(format!("/proc/{thread}/status")).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()
}

/// The inodes of its sockets.
pub fn sockets(process: i32) -> impl Iterator<Item = u64> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors.take(MAX_DESCRIPTORS_READ).filter_map(|descriptor| {
        fs::read_link(descriptor.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

/// Whether it has a network namespace other than tarpit's.
pub fn has_own_network(process: i32) -> bool {
    let [theirs, ours] = [&process.to_string(), "self"]
        .map(|process| fs::metadata(format!("/proc/{process}/ns/net")).map(|namespace| namespace.ino()).ok());
    theirs.zip(ours).is_some_and(|(theirs, ours)| theirs != ours)
}

/// The inode and port of each UDP socket. The kernel lists one from when it has a port.
pub fn udp_sockets() -> impl Iterator<Item = (u64, u16)> {
    let row = |line: &str| {
        let mut words = line.split_whitespace();
        let port = u16::from_str_radix(words.nth(1)?.rsplit(':').next()?, 16).ok()?;
        Some((words.nth(7)?.parse().ok()?, port))
    };
    let tables = ["/proc/net/udp", "/proc/net/udp6"].into_iter().filter_map(|table| fs::read_to_string(table).ok());
    tables.flat_map(move |table| table.lines().filter_map(row).collect::<Vec<_>>())
}
