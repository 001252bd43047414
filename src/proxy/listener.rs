//! A listener: its task accepts connections for one destination, and hands them to the workers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::accept::start;
use crate::net;
use crate::net::Listen;
use crate::net::{Accepted, BindError, Instant, Mode, Port, descriptors};
use crate::protocol::DatagramPort;
use crate::relay::downstream::{Frontend, set_outage};
use crate::relay::{Destination, Workers};
use crate::spec::Outage;
use crate::spec::Protocol;

/// After a failure, such as running out of descriptors. Callers wait in the kernel's queue meanwhile.
const RETRY_AFTER: Duration = Duration::from_millis(50);

type Settings = (Arc<Frontend>, Arc<Destination>);
/// New settings, or `None` to close. The sender is dropped once the command has been carried out.
type Command = (Option<Settings>, oneshot::Sender<()>);

/// The port closes when this is dropped.
pub struct Listener {
    pub address: Listen,
    commands: mpsc::Sender<Command>,
}

impl Listener {
    /// Accepts nothing until [`Listener::serve`] is called.
    pub fn open(mut port: Port, workers: &Arc<Workers>) -> Arc<Listener> {
        let (commands, inbox) = mpsc::channel(1);
        let (listener, for_task) = (Listener { address: port.place().clone(), commands }, workers.clone());
        let (address, udp) = (port.place().clone(), port.udp.take());
        workers.on_next(move || {
            let opened = udp.map(DatagramPort::new).transpose().and_then(|udp| Ok((udp, net::Acceptor::new(port)?)));
            match opened {
                Ok((udp, acceptor)) => drop(tokio::task::spawn_local(
                    Task { acceptor, udp, workers: for_task, next_look: None, is_paused: true }.run(inbox),
                )),
                Err(error) => tracing::error!(%error, "cannot listen on {address}"),
            }
        });
        Arc::new(listener)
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
    udp: Option<DatagramPort>,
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
                            Some(()) = OptionFuture::from(self.udp.as_ref().map(|udp| udp.relay_one(frontend, destination))) => {}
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
        let is_refusing = matches!(wanted, Some((Outage::Refuse, _)));
        let adjusted = self.acceptor.set_mode(match wanted {
            _ if snapshot.protocol() == Protocol::Udp => Mode::Refuse,
            None => Mode::Accept,
            Some((Outage::Refuse, _)) => Mode::Refuse,
            Some((Outage::Blackhole, _)) => Mode::Ignore,
        });
        if let Err(error) = adjusted.and(self.udp.iter().try_for_each(|udp| udp.set_refusing(is_refusing))) {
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

pub fn bind(address: &Listen) -> Result<Port, BindError> {
    Port::open(address).map_err(|error| BindError(address.clone(), error))
}
