//! The protocols that a proxy understands, and which of them a rule or guard makes sense for.

use super::yaml::ConfigError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Tcp,
    /// Whichever each intercepted connection turns out to speak.
    Any,
}

/// A set of protocols.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Protocols(u8);

impl Protocol {
    pub const KNOWN: [Protocol; 2] = [Protocol::Http, Protocol::Tcp];

    /// Reads for this protocol or, if it is `Any`, for each. Returns the first success, and all protocols that had one.
    pub fn read_for_each<T>(
        self,
        read: impl Fn(Protocol) -> Result<T, ConfigError>,
    ) -> Result<(T, Protocols), ConfigError> {
        let [first, others @ ..] = Protocol::KNOWN;
        let (first, others) = if self == Protocol::Any { (first, &others[..]) } else { (self, &[][..]) };
        let mut found = read(first).map(|value| (value, Protocols::from_iter([first])));
        for &protocol in others {
            found = match (found, read(protocol)) {
                (found, Err(_)) => found,
                (Ok((value, protocols)), Ok(_)) => Ok((value, protocols.with(protocol))),
                (Err(_), Ok(value)) => Ok((value, Protocols::from_iter([protocol]))),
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
