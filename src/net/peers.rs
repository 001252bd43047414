//! Other programs' sockets, as Linux lists them. They show what a caller does where no packet reaches tarpit.

use std::io;

/// With the kernel's number for it.
#[derive(Clone, Copy)]
pub enum Phase {
    Open = 1,
    Connecting = 2,
}

/// The inode of each socket of this network namespace that is in `phase` toward `port`, and that a program still has.
pub fn sockets_toward(port: u16, phase: Phase) -> io::Result<Vec<u64>> {
    // There is no second table where IPv6 is off.
    let table =
        std::fs::read_to_string("/proc/net/tcp")? + &std::fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let (port, phase) = (format!(":{port:04X}"), format!("{:02X}", phase as u8));
    let inode = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, remote, state, _, _, _, _, _, inode, ..] if remote.ends_with(&port) && state == phase => {
            inode.parse().ok()
        }
        _ => None,
    };
    Ok(table.lines().filter_map(inode).filter(|inode| *inode != 0).collect())
}
