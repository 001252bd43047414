//! A listener: its task accepts connections, has a destination chosen for each, and hands them to the workers.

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

/// Chooses the destination of each connection. It runs on the connection's worker.
pub trait Selector: Send + Sync {
    fn choose(&self, accepted: &Accepted) -> Arc<Destination>;

    /// The destination that stands for the port itself: its outages close the port, and it counts the port's failures.
    fn owner(&self) -> &Arc<Destination>;
}

/// A proxy of a rule file has one fixed destination.
impl Selector for Arc<Destination> {
    fn choose(&self, _: &Accepted) -> Arc<Destination> {
        self.clone()
    }

    fn owner(&self) -> &Arc<Destination> {
        self
    }
}

type Settings = (Arc<Frontend>, Arc<dyn Selector>);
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

    /// Resolves once new connections go by `selector`, and its owner's outages are in force or lifted.
    pub async fn serve(&self, frontend: Arc<Frontend>, selector: impl Selector + 'static) {
        self.command(Some((frontend, Arc::new(selector)))).await;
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
            self.follow_outages(settings.1.owner()).await;
            drop(done);
            command = self.serve(&settings, &mut inbox).await;
        }
        // The port must be free before the last command is answered.
        drop(self);
    }

    /// Returns the next command.
    async fn serve(&mut self, (frontend, selector): &Settings, inbox: &mut mpsc::Receiver<Command>) -> Option<Command> {
        loop {
            tokio::select! {
                biased;
                command = inbox.recv() => return command,
                () = sleep_until(self.next_look.unwrap_or_else(Instant::now)), if self.next_look.is_some() => {
                    self.follow_outages(selector.owner()).await;
                }
                accepted = self.acceptor.accept(&selector.owner().descriptors), if !self.is_paused => match accepted {
                    Ok(accepted) => {
                        let (frontend, selector) = (frontend.clone(), selector.clone());
                        self.workers.on_next(move || start(selector.choose(&accepted), frontend, accepted));
                    }
                    Err(error) => self.pause(selector.owner(), &error),
                },
            }
        }
    }

    fn pause(&mut self, destination: &Destination, error: &io::Error) {
        match descriptors::are_exhausted(error) {
            true => destination
                .report("out_of_descriptors", "tarpit is out of descriptors, so new callers wait: raise `ulimit -n`"),
            false => {
                destination.report("listener", format_args!("the listener failed, and will be tried again: {error}"))
            }
        }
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

pub fn bind(address: SocketAddr) -> Result<Port, BindError> {
    Port::listen(address).map_err(|error| BindError(address, error))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::spec::upstream::UpstreamConfig;

    /// Makes a new destination for each connection, toward the next of its upstreams.
    struct OnTheFly(Arc<Destination>, parking_lot::Mutex<Vec<SocketAddr>>, Arc<crate::metrics::Metrics>);

    fn toward(upstream: SocketAddr, metrics: &crate::metrics::Metrics) -> Arc<Destination> {
        let config = UpstreamConfig::from_url(&format!("tcp://{upstream}")).unwrap();
        Destination::new(&upstream.to_string(), config, metrics, Default::default())
    }

    impl Selector for OnTheFly {
        fn choose(&self, _: &Accepted) -> Arc<Destination> {
            toward(self.1.lock().remove(0), &self.2)
        }

        fn owner(&self) -> &Arc<Destination> {
            &self.0
        }
    }

    #[tokio::test]
    async fn one_listener_can_lead_each_connection_to_a_destination_of_its_own() {
        let upstreams = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses: Vec<_> = upstreams.iter().map(|upstream| upstream.local_addr().unwrap()).collect();
        let (metrics, workers) =
            (Arc::new(crate::metrics::Metrics::new(1).unwrap()), Arc::new(Workers::start("test", 1, None).unwrap()));
        let listener = Listener::open(Port::listen(([127, 0, 0, 1], 0).into()).unwrap(), &workers);
        let selector = OnTheFly(toward(listener.address, &metrics), addresses.clone().into(), metrics.clone());
        listener.serve(Arc::new(Frontend { address: listener.address, tls: None }), selector).await;
        for (upstream, address) in upstreams.iter().zip(addresses) {
            let mut downstream = TcpStream::connect(listener.address).unwrap();
            io::Write::write_all(&mut downstream, b"?").unwrap();
            let mut server = upstream.accept().unwrap().0;
            server.read_exact(&mut [0]).unwrap();
            assert_eq!(metrics.totals(&address.to_string()).in_flight, 1);
        }
    }
}
