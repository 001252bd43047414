//! PostgreSQL, MySQL and Redis. Each is a `Dialect`, and one relay serves them all.
//!
//! The crates for these protocols decode whole messages into values, which would hold a large row in memory and not give
//! the original bytes back. So the dialects read only the few fields that say where a message ends and what it is for.

mod cancel;
mod dialect;
mod exchanges;
mod flow;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod mysql;
mod opening;
mod postgres;
mod prepared;
mod redis;
mod relay;
mod resp;

use dialect::Dialect;
use opening::Opening;
use relay::{Exit, Relay};

use super::tcp;
use crate::fault::Blame;
use crate::net::{End, Socket};
use crate::relay::{Connection, finish};
use crate::spec::Protocol;

pub async fn serve(connection: &Connection, protocol: Protocol) -> Result<End, End> {
    let upstream = Box::pin(tcp::connect(connection)).await?;
    Ok(match protocol {
        Protocol::Postgres => {
            go_on(connection, &upstream, Box::pin(opening::postgres(connection, &upstream)).await?).await
        }
        Protocol::Mysql => go_on(connection, &upstream, Box::pin(opening::mysql(connection, &upstream)).await?).await,
        _ => go_on(connection, &upstream, Opening::Readable(redis::Redis::default())).await,
    })
}

async fn go_on<D: Dialect>(connection: &Connection, upstream: &Socket, opening: Opening<D>) -> End {
    let destination = &connection.downstream.destination;
    let why = match opening {
        Opening::Other => return Box::pin(tcp::take_over(connection, upstream.clone(), false)).await,
        Opening::Unread(why) => why,
        Opening::Readable(dialect) => match Box::pin(Relay::new(connection, upstream, dialect).run()).await {
            Exit::Unread(why) => why,
            Exit::Ended(abort) => {
                match abort.blame {
                    Blame::Upstream(_) => {}
                    _ => finish(upstream.clone(), abort.ending.end()),
                }
                return abort.ending.end();
            }
        },
    };
    destination.meter.count_error("unread");
    if destination.usage.lock().note_unread(why) {
        tracing::warn!(
            proxy = destination.name,
            "a connection is relayed as raw TCP, where no rule about statements applies: {why}"
        );
    }
    Box::pin(tcp::take_over(connection, upstream.clone(), true)).await
}
