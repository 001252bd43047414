//! A listener: its task accepts connections for one destination, and hands them to the workers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::accept::start;
use crate::net;
use crate::net::{Accepted, BindError, Instant, Mode, Port, descriptors};
use crate::relay::downstream::{Frontend, set_outage};
use crate::relay::{Destination, Workers};
use crate::spec::Outage;

/// After a failure, such as running out of descriptors. Callers wait in the kernel's queue meanwhile.
const RETRY_AFTER: Duration = Duration::from_millis(50);

type Settings = (Arc<Frontend>, Arc<Destination>);
/// New settings, or `None` to close. The sender is dropped once the command has been carried out.
type Command = (Option<Settings>, oneshot::Sender<()>);

/// The port closes when this is dropped.
pub struct Listener {
    pub address: SocketAddr,
    commands: mpsc::Sender<Command>,
}

impl Listener {
    /// Accepts nothing until [`Listener::serve`] is called.
    pub fn open(port: Port, workers: &Arc<Workers>) -> Arc<Listener> {
        let (commands, inbox) = mpsc::channel(1);
        let (address, for_task) = (port.address(), workers.clone());
        workers.on_next(move || match net::Acceptor::new(port) {
            Ok(acceptor) => drop(tokio::task::spawn_local(
                Task { acceptor, workers: for_task, next_look: None, is_paused: true }.run(inbox),
            )),
            Err(error) => tracing::error!(%error, "cannot listen on {address}"),
        });
        Arc::new(Listener { address, commands })
    }

    /// Resolves once new connections go to `destination`, and its outages are in force or lifted.
    pub async fn serve(&self, frontend: Arc<Frontend>, destination: Arc<Destination>) {
        self.command(Some((frontend, destination))).await;
    }

    /// Resolves once the port is free.
    pub async fn close(&self) {
        self.command(None).await;
    }

    async fn command(&self, settings: Option<Settings>) {
        let (done, is_done) = oneshot::channel();
        let _ = self.commands.send((settings, done)).await;
        let _ = is_done.await;
    }
}

struct Task {
    acceptor: net::Acceptor,
    workers: Arc<Workers>,
    /// When an outage may begin or end, or a pause is over.
    next_look: Option<Instant>,
    is_paused: bool,
}

impl Task {
    async fn run(mut self, mut inbox: mpsc::Receiver<Command>) {
        let mut command = inbox.recv().await;
        while let Some((Some(settings), done)) = command.take_if(|(settings, _)| settings.is_some()) {
            self.follow_outages(&settings.1).await;
            drop(done);
            command = self.serve(&settings, &mut inbox).await;
        }
        // The port must be free before the last command is answered.
        drop(self);
    }

    /// Returns the next command.
    async fn serve(
        &mut self,
        (frontend, destination): &Settings,
        inbox: &mut mpsc::Receiver<Command>,
    ) -> Option<Command> {
        loop {
            tokio::select! {
                biased;
                command = inbox.recv() => return command,
                () = sleep_until(self.next_look.unwrap_or_else(Instant::now)), if self.next_look.is_some() => {
                    self.follow_outages(destination).await;
                }
                accepted = self.acceptor.accept(&destination.descriptors), if !self.is_paused => match accepted {
                    Ok(accepted) => {
                        let (frontend, destination) = (frontend.clone(), destination.clone());
                        self.workers.on_next(move || start(destination, frontend, accepted));
                    }
                    Err(error) => self.pause(destination, &error),
                },
            }
        }
    }

    fn pause(&mut self, destination: &Destination, error: &io::Error) {
        report_failure(destination, error);
        (self.is_paused, self.next_look) = (true, Some(Instant::now() + RETRY_AFTER));
    }

    async fn follow_outages(&mut self, destination: &Arc<Destination>) {
        let snapshot = destination.snapshot();
        let (wanted, next_change) = snapshot.rules.outage(Instant::now());
        (self.is_paused, self.next_look) = (false, next_change);
        let adjusted = self.acceptor.set_mode(match wanted {
            None => Mode::Accept,
            Some((Outage::Refuse, _)) => Mode::Refuse,
            Some((Outage::Blackhole, _)) => Mode::Ignore,
        });
        if let Err(error) = adjusted {
            self.pause(destination, &error);
        }
        set_outage(&self.workers, destination, wanted).await;
    }
}

/// Hands each connection to `take`, for a listener that no outage closes.
pub async fn accept_each(mut acceptor: net::Acceptor, owner: &Destination, mut take: impl FnMut(Accepted)) {
    loop {
        match acceptor.accept(&owner.descriptors).await {
            Ok(accepted) => take(accepted),
            Err(error) => {
                report_failure(owner, &error);
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

fn report_failure(destination: &Destination, error: &io::Error) {
    match descriptors::are_exhausted(error) {
        true => destination
            .report("out_of_descriptors", "tarpit is out of descriptors, so new callers wait: raise `ulimit -n`"),
        false => destination.report("listener", format_args!("the listener failed, and will be tried again: {error}")),
    }
}

pub fn bind(address: SocketAddr) -> Result<Port, BindError> {
    Port::listen(address).map_err(|error| BindError(address, error))
}
