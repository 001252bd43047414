//! The task that owns a listener: it accepts, hands connections to workers, and carries out outages.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;

use super::worker::Workers;
use super::{Proxy, connection};
use crate::fault::Outage;
use crate::net::{Accepted, Instant, Listener, Mode, Port, descriptors};

/// After a failure, such as running out of descriptors. Callers wait in the kernel's queue meanwhile.
const RETRY_AFTER: Duration = Duration::from_millis(50);

enum Order {
    Serve(Arc<Proxy>),
    Close,
}

/// The listener closes when this is dropped.
pub struct Door {
    pub address: SocketAddr,
    /// Each order comes with a sender that is dropped once it has been carried out.
    orders: mpsc::Sender<(Order, oneshot::Sender<()>)>,
}

impl Door {
    /// Accepts nothing until told whom to [`Door::serve`].
    pub fn open(port: Port, workers: &Arc<Workers>) -> Arc<Door> {
        let (orders, inbox) = mpsc::channel(1);
        let (address, for_keeper) = (port.address(), workers.clone());
        workers.on_next(move || match Listener::new(port) {
            Ok(listener) => {
                let keeper = Keeper { listener, workers: for_keeper, proxy: None, next_look: None, paused: true };
                tokio::task::spawn_local(keeper.run(inbox));
            }
            Err(error) => tracing::error!(%error, "cannot listen on {address}"),
        });
        Arc::new(Door { address, orders })
    }

    /// Resolves once new connections go to `proxy`, and its outages are in force or lifted.
    pub async fn serve(&self, proxy: &Arc<Proxy>) {
        self.order(Order::Serve(proxy.clone())).await;
    }

    /// Resolves once the port is free.
    pub async fn close(&self) {
        self.order(Order::Close).await;
    }

    async fn order(&self, order: Order) {
        let (done, is_done) = oneshot::channel();
        let _ = self.orders.send((order, done)).await;
        let _ = is_done.await;
    }
}

struct Keeper {
    listener: Listener,
    workers: Arc<Workers>,
    proxy: Option<Arc<Proxy>>,

    next_look: Option<Instant>,
    paused: bool,
}

impl Keeper {
    async fn run(mut self, mut inbox: mpsc::Receiver<(Order, oneshot::Sender<()>)>) {
        let _done = loop {
            tokio::select! {
                biased;
                order = inbox.recv() => match order {
                    Some((Order::Serve(proxy), _done)) => {
                        self.proxy = Some(proxy);
                        self.follow_outages().await;
                    }
                    closing => break closing,
                },
                () = sleep_until(self.next_look.unwrap_or_else(Instant::now)), if self.next_look.is_some() => {
                    self.follow_outages().await;
                }
                Some((accepted, proxy)) = accept(&mut self.listener, &self.proxy), if !self.paused => match accepted {
                    Ok(accepted) => self.workers.on_next(move || connection::start(accepted, proxy)),
                    Err(error) => self.pause(&proxy, &error),
                },
            }
        };
        drop(self);
    }

    fn pause(&mut self, proxy: &Proxy, error: &std::io::Error) {
        match descriptors::are_exhausted(error) {
            true => proxy
                .report("out_of_descriptors", "tarpit is out of descriptors, so new callers wait: raise `ulimit -n`"),
            false => proxy.report("listener", format_args!("the listener failed, and will be tried again: {error}")),
        }
        (self.paused, self.next_look) = (true, Some(Instant::now() + RETRY_AFTER));
    }

    async fn follow_outages(&mut self) {
        let Some(proxy) = self.proxy.clone() else { return };
        let setup = proxy.setup();
        let (wanted, next_change) = setup.rules.outage(Instant::now());
        (self.paused, self.next_look) = (false, next_change);
        let adjusted = self.listener.set_mode(match wanted {
            None => Mode::Accept,
            Some((Outage::Refuse, _)) => Mode::Refuse,
            Some((Outage::Blackhole, _)) => Mode::Ignore,
        });
        if let Err(error) = adjusted {
            self.pause(&proxy, &error);
        }
        proxy.set_outage(wanted, &self.workers).await;
    }
}

async fn accept(
    listener: &mut Listener,
    proxy: &Option<Arc<Proxy>>,
) -> Option<(std::io::Result<Accepted>, Arc<Proxy>)> {
    let proxy = proxy.clone()?;
    Some((listener.accept(&proxy.descriptors).await, proxy))
}
