//! The protocols that a proxy understands, and which of them a rule or guard makes sense for.

use super::yaml::ConfigError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Tcp,
    Postgres,
    Mysql,
    Redis,
    Dns,
    Udp,
    /// Whichever each intercepted connection turns out to speak.
    Any,
}

/// A set of protocols.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Protocols(u8);

impl Protocol {
    /// Those that an intercepted connection can turn out to speak.
    pub const KNOWN: [Protocol; 6] =
        [Protocol::Http, Protocol::Tcp, Protocol::Postgres, Protocol::Mysql, Protocol::Redis, Protocol::Dns];

    pub fn is_database(self) -> bool {
        matches!(self, Protocol::Postgres | Protocol::Mysql | Protocol::Redis)
    }

    /// Whether each exchange is one small message, with no connection around it.
    pub fn is_datagram(self) -> bool {
        matches!(self, Protocol::Dns | Protocol::Udp)
    }

    /// The end of a complaint about a key that needs `other`.
    pub fn is_not(self, other: &str) -> String {
        format!("needs {other} upstream, and this one is {self}")
    }

    /// Reads for each protocol that this one's connections may speak. Returns the first success, and all protocols that
    /// had one.
    pub fn read_for_each<T>(
        self,
        read: impl Fn(Protocol) -> Result<T, ConfigError>,
    ) -> Result<(T, Protocols), ConfigError> {
        let [first, others @ ..] = Protocol::KNOWN;
        let (mut found, others) = match self {
            Protocol::Any => (read(first).map(|value| (value, first.into())), &others[..]),
            // A connection that cannot be read is relayed as raw TCP.
            _ if self.is_database() => (Ok((read(self)?, self.into())), &[Protocol::Tcp][..]),
            _ => (read(self).map(|value| (value, self.into())), &[][..]),
        };
        for &protocol in others {
            found = match (found, read(protocol)) {
                (Ok((value, protocols)), Ok(_)) => Ok((value, Protocols::with(protocols, protocol))),
                (Err(_), Ok(value)) => Ok((value, protocol.into())),
                // The complaint that helps comes from a protocol for which the keys were meant.
                (Err(error), Err(other)) if error.mentions("upstream") && !other.mentions("upstream") => Err(other),
                (found, Err(_)) => found,
            };
        }
        found
    }
}

impl Protocols {
    pub fn contains(self, protocol: Protocol) -> bool {
        self.with(protocol) == self
    }

    fn with(self, protocol: Protocol) -> Protocols {
        Protocols(self.0 | 1 << protocol as u8)
    }
}

impl FromIterator<Protocol> for Protocols {
    fn from_iter<I: IntoIterator<Item = Protocol>>(protocols: I) -> Protocols {
        protocols.into_iter().fold(Protocols::default(), Protocols::with)
    }
}

impl From<Protocol> for Protocols {
    fn from(protocol: Protocol) -> Protocols {
        Protocols::default().with(protocol)
    }
}

impl std::fmt::Display for Protocol {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["HTTP", "raw TCP", "PostgreSQL", "MySQL", "Redis", "DNS", "UDP", "any protocol"][*self as usize])
    }
}
