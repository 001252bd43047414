//! A small process between tarpit and a program that tarpit starts. It adopts whatever that program leaves behind,
//! and ends all of it when tarpit is gone, even if tarpit was killed outright.
//!
//! The two share a socket. tarpit writes the numbers of signals. The supervisor writes the error of the start or
//! zero, and later the program's exit status. For a program that is to be trapped, the supervisor first sends the
//! trap, and waits for one byte.

use std::ffi::OsString;
use std::io;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, setpgid, wait};

use super::sys;

/// The first argument, which makes the tarpit program act as a supervisor.
pub const COMMAND: &str = "__supervise";
/// The variable that has the number of the shared socket.
pub(super) const CHANNEL: &str = "TARPIT_SUPERVISOR_CHANNEL";
/// The variable that asks for the program to be trapped.
pub(super) const TRAP: &str = "TARPIT_SUPERVISOR_TRAP";
/// Between SIGTERM and SIGKILL, once tarpit is gone.
const GRACE: Duration = Duration::from_secs(3);

/// The last signal that reached the whole process group, as Ctrl-C at a terminal does.
static SENT_TO_GROUP: AtomicI32 = AtomicI32::new(0);
/// The stand-in answers at once, unless its group is suspended.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// The members of a group get its signal one after another.
const DELIVERY_TIME: Duration = Duration::from_millis(10);

pub fn supervise(mut words: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let number = std::env::var(CHANNEL).ok().and_then(|number| number.parse().ok()).filter(|number| *number > 2);
    // SAFETY: tarpit passed this descriptor on for this purpose, and nothing else in this process knows it.
    let mut channel = unsafe { UnixStream::from_raw_fd(number.ok_or(io::ErrorKind::InvalidInput)?) };
    fcntl_setfd(&channel, FdFlags::CLOEXEC)?;
    #[cfg(target_os = "linux")]
    if std::env::var_os(TRAP).is_some() {
        super::trap::enter(&channel)?;
        channel.read_exact(&mut [0])?;
    }
    catch_signals_to_the_group();
    let (stand_in, questions) = UnixStream::pair()?;
    stand_in.set_read_timeout(Some(ANSWER_TIME))?;
    // SAFETY: this process has one thread, and neither call takes a pointer.
    let (group, supervisor) = unsafe { (libc::getpgrp(), libc::fork()) };
    if supervisor > 0 {
        drop((channel, stand_in));
        return Ok(stand_in_the_group(questions));
    }
    drop(questions);
    sys::adopt_orphans()?;
    let started =
        Command::new(words.next().unwrap_or_default()).args(words).env_remove(CHANNEL).env_remove(TRAP).spawn();
    // A SIGKILL to the whole group must leave this process alive, to end the daemons that have left the group.
    let _ = setpgid(None, None);
    let _ = channel
        .write_all(&[started.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL) as u8)]);
    let Ok(program) = started.map(|program| Pid::from_child(&program)) else { return Ok(ExitCode::FAILURE) };
    let signals = channel.try_clone()?;
    std::thread::Builder::new().spawn(move || pass_on_signals(signals, &stand_in, program, group))?;
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((ended, status))) if ended == program => {
                let status = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                let _ = channel.write_all(&[status.unwrap_or(1) as u8]);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(_no_child_is_left) => return Ok(ExitCode::SUCCESS),
        }
    }
}

/// The first process stays in tarpit's process group, and tells the supervisor which signal the group got last.
/// A pending signal's handler runs before a read returns, so the answer is right however late this process runs.
fn stand_in_the_group(mut questions: UnixStream) -> ExitCode {
    while questions.read_exact(&mut [0]).is_ok() {
        let _ = questions.write_all(&[SENT_TO_GROUP.swap(0, Relaxed) as u8]);
    }
    while wait(WaitOptions::empty()).is_err_and(|error| error == Errno::INTR) {}
    ExitCode::SUCCESS
}

fn was_sent_to_the_group(signal: Signal, mut stand_in: &UnixStream) -> bool {
    let mut last = [0];
    signal != Signal::KILL
        && stand_in.write_all(&[0]).and_then(|()| stand_in.read_exact(&mut last)).is_ok()
        && i32::from(last[0]) == signal.as_raw()
}

/// A signal that is caught has its usual effect again in the program. One that was ignored stays so, as under `nohup`.
fn catch_signals_to_the_group() {
    extern "C" fn note(signal: libc::c_int) {
        SENT_TO_GROUP.store(signal, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
        // SAFETY: the handler only stores to an atomic, so it may run at any moment.
        unsafe {
            if libc::signal(signal, libc::SIG_IGN) != libc::SIG_IGN {
                libc::signal(signal, note as *const () as libc::sighandler_t);
            }
        }
    }
}

fn pass_on_signals(mut channel: UnixStream, stand_in: &UnixStream, program: Pid, group: i32) {
    let signal_all = |signal: Signal| {
        std::thread::sleep(if signal == Signal::INT { DELIVERY_TIME } else { Duration::ZERO });
        let mut all = if cfg!(target_os = "linux") { sys::descendants() } else { vec![program] };
        if was_sent_to_the_group(signal, stand_in) {
            // A second signal would cut a program's cleanup short.
            // SAFETY: `getpgid` takes no pointer.
            all.retain(|process| unsafe { libc::getpgid(process.as_raw_pid()) } != group);
        }
        all.into_iter().for_each(|process| _ = kill_process(process, signal));
    };
    let mut number = [0];
    loop {
        match channel.read_exact(&mut number).ok().and_then(|()| Signal::from_named_raw(number[0].into())) {
            Some(Signal::KILL) => break,
            Some(signal) => signal_all(signal),
            None => {
                signal_all(Signal::TERM);
                break std::thread::sleep(GRACE);
            }
        }
    }
    // Until the main thread finds no child left, since one may have forked meanwhile.
    loop {
        signal_all(Signal::KILL);
        std::thread::sleep(Duration::from_millis(20));
    }
}
