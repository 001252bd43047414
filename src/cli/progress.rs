//! An experiment's progress on stderr: one line that moves on a terminal, and a line now and then in a log.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::net::SocketAddr;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::analysis::{Subject, Unit};
use crate::experiment::{Plan, Progress};

const BAR_WIDTH: f64 = 14.0;
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Erases the line, and keeps a long one from wrapping.
const REDRAW: [&str; 2] = ["\r\x1b[2K\x1b[?7l", "\x1b[?7h"];

pub struct Display {
    is_live: bool,
    /// The variant and phase of the last line, when a log next gets one, and the line itself.
    last: RefCell<(String, Duration, String)>,
    /// Written by a thread, since a stalled reader must not hold up the phases, or an abort.
    output: Option<(SyncSender<String>, JoinHandle<()>)>,
}

impl Display {
    /// A line cannot be redrawn while another program writes to the same terminal.
    pub fn start(plan: &Plan, admin: Option<SocketAddr>, has_driver: bool) -> Display {
        let (sender, lines) = sync_channel::<String>(64);
        let writer = std::thread::spawn(move || {
            lines.iter().for_each(|line| drop(std::io::stderr().write_all(line.as_bytes())))
        });
        let is_live = std::io::stderr().is_terminal()
            && !has_driver
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let display = Display { is_live, last: RefCell::default(), output: Some((sender, writer)) };
        display.write(format!("Running {plan}\n"));
        admin.inspect(|admin| {
            display.write(format!("Live page at http://{admin}/, and metrics at http://{admin}/metrics\n"))
        });
        display
    }

    pub fn show(&self, progress: Progress) {
        let Progress { variant, phase, elapsed, length, .. } = progress;
        let (place, line) =
            (format!("{variant}: {}", phase.unwrap_or("waiting for the last requests")), figures(&progress));
        let (last_place, next_log, last_line) = &mut *self.last.borrow_mut();
        let is_new = *last_place != place;
        if self.is_live {
            // A phase's last state stays on the screen.
            if is_new && !last_line.is_empty() {
                self.write("\n".into());
            }
            let done = (elapsed.div_duration_f64(length).min(1.0) * BAR_WIDTH).round() as usize;
            let bar = "█".repeat(done) + &"░".repeat(BAR_WIDTH as usize - done);
            self.write(format!("{}{bar} {place:<22} {line}{}", REDRAW[0], REDRAW[1]));
        } else if is_new {
            self.write(format!("{:>5.0}s {place}\n", elapsed.as_secs_f64().floor()));
            *next_log = elapsed + LOG_INTERVAL / 2;
        } else if elapsed >= *next_log {
            self.write(format!("{:>5.0}s {place}   {line}\n", elapsed.as_secs_f64()));
            *next_log = elapsed + LOG_INTERVAL;
        }
        (*last_place, *last_line) = (place, line);
    }

    fn write(&self, text: String) {
        self.output.iter().for_each(|(sender, _)| drop(sender.try_send(text.clone())));
    }
}

fn figures(progress: &Progress) -> String {
    let has_load = progress.subjects.iter().any(|(subject, _)| *subject == Subject::Load);
    let describe = |(subject, name): &(Subject, String)| {
        let figure = |measure| progress.figures.get(&subject.key(name, measure)).copied();
        match subject {
            Subject::Load => figure("success").map(|share| format!("{name} {:>5} ok", Unit::Share.show(Some(share)))),
            Subject::Service => figure("queue_peak")
                .filter(|queued| *queued > 0.0)
                .map(|queued| format!("{name} queued up to {queued}")),
            Subject::Proxy if !has_load => Some(format!("{name} {} requests", Unit::Count.show(figure("requests")))),
            _ => None,
        }
    };
    progress.subjects.iter().filter_map(describe).collect::<Vec<_>>().join("  ")
}

impl Drop for Display {
    fn drop(&mut self) {
        if self.is_live {
            self.write("\n".into());
        }
        if let Some((sender, writer)) = self.output.take() {
            drop(sender);
            let _ = writer.join();
        }
    }
}
