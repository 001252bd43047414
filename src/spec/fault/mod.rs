//! One file per fault. Each reads its keys and reduces to a [`Step`] at a [`Point`].

mod close;
mod corrupt;
mod delay;
mod discard;
mod drip;
mod edit;
mod ending;
mod hang;
mod outage;
mod point;
mod reply;
mod reset;
mod respond;
mod server_error;
mod starve;
mod throttle;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use delay::Latency;
pub use discard::Loss;
pub use edit::Edit;
pub use ending::{Ending, Scope};
pub use outage::Outage;
pub use point::{Framing, Offset, Point, Stage};
pub use reply::{LastEvent, LocalReply};
pub use respond::{read_headers, read_status};
pub use server_error::{DNS_ERRORS, REDIS_ERRORS, ServerError};
pub use throttle::Pace;

use super::pool::PoolSize;
use super::yaml::{ConfigError, Fields, Node};
use crate::spec::protocol::Protocol;
use crate::units::{Percent, Time};

type Reader = fn(&Node, Protocol) -> Result<(Point, Step), ConfigError>;

const KINDS: &[(&str, Reader)] = &[
    ("delay", delay::read),
    ("hang", hang::read),
    ("reset", reset::read),
    ("close", close::read),
    ("respond", respond::read),
    ("throttle", throttle::read),
    ("drip", drip::read),
    ("corrupt", corrupt::read),
    ("discard", discard::read),
    ("outage", outage::read),
    ("starve", starve::read),
    ("edit", edit::read),
];

#[derive(Clone, PartialEq)]
pub struct Fault {
    pub kind: &'static str,
    pub point: Point,
    pub step: Step,
}

#[derive(Clone, PartialEq)]
pub enum Step {
    /// Everything passes later by the same time.
    Delay(Latency),
    /// Nothing passes until the rule is lifted.
    Hang(Scope),
    /// Like `Hang`, but the sender's FIN waits behind its bytes and does not end the connection.
    Stall,
    /// Nothing passes for a time, and then the exchange ends.
    End { after: Duration, ending: Ending },
    /// Bytes pass in pieces, on a timetable.
    Pace(Pace),
    /// This share of the bytes is inverted.
    Corrupt(f64),
    /// Bytes are thrown away.
    Discard(Loss),
    /// Nothing passes without a worker, which is then kept busy for `hold` and until the exchange ends.
    Starve { pool: PoolSize, hold: Duration },
    /// Nothing passes for a time, and then the stream ends with one more message.
    LastEvent { after: Duration, event: Arc<LastEvent> },
    /// Carried out on the whole answer, not by a fault chain.
    Edit(Arc<Edit>),
    /// Carried out by the listener, not by a fault chain.
    Outage(Outage),
}

impl Fault {
    pub fn new(kind: &'static str, point: Point, step: Step) -> Fault {
        Fault { kind, point, step }
    }

    /// A fault that ends the exchange as soon as its point is reached.
    pub fn ending(kind: &'static str, point: Point, ending: Ending) -> Fault {
        Fault::new(kind, point, Step::End { after: Duration::ZERO, ending })
    }

    pub fn keys() -> impl Iterator<Item = &'static str> {
        KINDS.iter().map(|(kind, _)| *kind)
    }

    /// Reads the one fault among a rule's keys.
    pub fn read(rule: &Fields, protocol: Protocol) -> Result<Fault, ConfigError> {
        let mut given = KINDS.iter().filter_map(|(kind, read)| Some((*kind, read, rule.get(kind)?)));
        let Some((kind, read, node)) = given.next() else {
            let kinds = Fault::keys().collect::<Vec<_>>().join(", ");
            return Err(rule.error("", format!("this rule has no fault: add one of {kinds}")));
        };
        if let Some((second, ..)) = given.next() {
            return Err(rule.error(second, format!("a rule has one fault: give `{kind}` and `{second}` a rule each")));
        }
        if !kinds_for(protocol).contains(&kind) {
            let others = kinds_for(protocol).join(", ");
            return Err(
                rule.error(kind, format!("`{kind}` makes no sense for an upstream of {protocol}: use one of {others}"))
            );
        }
        let (point, step) = read(node, protocol)?;
        Ok(Fault { kind, point, step })
    }

    /// Whether it takes effect without waiting for bytes.
    pub fn acts_on_idle_connections(&self) -> bool {
        matches!((&self.step, self.point.offset), (Step::Discard(Loss::Everything { .. }), Some(Offset::Bytes(0))))
    }

    /// Checks the protocol for a fault that was built in code, and so skipped the readers' checks.
    pub fn suits(&self, protocol: Protocol) -> bool {
        match self.step {
            Step::Discard(_) => kinds_for(protocol).contains(&"discard"),
            Step::Delay(_) | Step::Outage(_) => true,
            _ => !protocol.is_datagram(),
        }
    }

    /// Whether it applies to a stream that divides into messages in this way, or in none.
    pub fn suits_framing(&self, framing: Option<Framing>) -> bool {
        match &self.step {
            Step::End { ending: Ending::Respond(reply), .. } if reply.status.is_none() => {
                framing == Some(Framing::Grpc)
            }
            Step::LastEvent { .. } => framing.is_some_and(|framing| framing != Framing::Grpc),
            _ => framing.is_some() || !matches!(self.point.offset, Some(Offset::Messages(_))),
        }
    }
}

fn kinds_for(protocol: Protocol) -> Vec<&'static str> {
    let suits = |kind: &&str| match protocol {
        Protocol::Http | Protocol::Any => *kind != "discard",
        Protocol::Tcp => !["respond", "edit"].contains(kind),
        Protocol::Postgres | Protocol::Mysql | Protocol::Redis => !["discard", "edit"].contains(kind),
        Protocol::Dns => ["delay", "hang", "discard", "respond", "outage"].contains(kind),
        Protocol::Udp => ["delay", "discard", "outage"].contains(kind),
    };
    Fault::keys().filter(suits).collect()
}

/// The keys of a fault, whose short form gives the key `main`.
fn fields<'a>(node: &'a Node, main: &'a str, known: &[&[&str]]) -> Result<Fields<'a>, ConfigError> {
    node.fields_or_short(main, &known.concat())
}

fn refuse_unless_http(fields: &Fields, keys: &[&str], protocol: Protocol) -> Result<(), ConfigError> {
    match protocol {
        Protocol::Http => Ok(()),
        _ => fields.forbid(keys, &protocol.is_not("an HTTP")),
    }
}

/// The alternate form adds what may be secret.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind)?;
        match &self.step {
            Step::Delay(latency) => write!(f, " {latency}")?,
            Step::Hang(scope) => scope.fmt(f)?,
            Step::Stall => {}
            Step::End { after: Duration::ZERO, ending } => ending.fmt(f)?,
            Step::End { after, ending } => ending.fmt(f).and_then(|()| write!(f, " after {}", Time(*after)))?,
            Step::Pace(pace) => write!(f, " {pace}")?,
            Step::Corrupt(share) => write!(f, " {} of the bytes", Percent(*share))?,
            Step::Discard(loss) => write!(f, " {loss}")?,
            Step::Starve { pool, hold } => write!(f, " with {pool}, each held {}", Time(*hold))?,
            Step::LastEvent { after, event } => {
                f.write_str(" a last event")?;
                if f.alternate() {
                    write!(f, " {:?} {:?} {}", event.name, event.data, Time(*after))?;
                }
            }
            Step::Edit(edit) => f.write_str(" ").and_then(|()| edit.fmt(f))?,
            Step::Outage(outage) => return write!(f, " ({outage})"),
        }
        write!(f, " at {}", self.point)
    }
}
