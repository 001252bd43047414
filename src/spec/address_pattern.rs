//! Which of a program's destinations a proxy intercepts.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::yaml::{ConfigError, Node};
use crate::net::Endpoint;

pub const LOCALHOST: &str = "localhost";
const MAX_PATTERNS: usize = 1_000;

/// Where a program wants to go, as far as that is known.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// `None` for a name that does not resolve.
    pub address: Option<IpAddr>,
    /// The name that was asked for, and its other spellings. All are in lower case.
    pub names: &'a [String],
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPattern {
    host: Host,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Host {
    Any,
    Localhost,
    Name(String),
    /// What follows the `*`, with its dot.
    Suffix(String),
    Range(IpNet),
}

/// A destination is taken if one of `included` matches it, and none of the others does.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressPatterns {
    pub included: Vec<AddressPattern>,
    pub excluded: Vec<AddressPattern>,
}

/// Whether this is one of the addresses that all stand for the same local service.
pub fn is_localhost(address: IpAddr) -> bool {
    address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST || address.is_unspecified()
}

impl AddressPatterns {
    /// Takes one pattern, several with commas between them, or a list.
    pub fn read(node: &Node) -> Result<AddressPatterns, ConfigError> {
        let (mut included, mut excluded) = (Vec::new(), Vec::new());
        node.one_or_more(|item| {
            item.read(|text| {
                text.split(',').try_for_each(|text| {
                    match text.trim().strip_prefix('!') {
                        Some(text) => excluded.push(AddressPattern::parse(text)?),
                        None => included.push(AddressPattern::parse(text)?),
                    }
                    Ok(())
                })
            })
        })?;
        if included.len() + excluded.len() > MAX_PATTERNS {
            return Err(node.error(format!("a proxy takes at most {MAX_PATTERNS} patterns")));
        }
        if included.is_empty() {
            included.push(AddressPattern { host: Host::Any, port: None });
        }
        Ok(AddressPatterns { included, excluded })
    }

    /// The indices of the included patterns that match, or none if the target is left out.
    pub fn matching(&self, target: Target) -> impl Iterator<Item = usize> {
        let is_excluded = self.excluded.iter().any(|pattern| pattern.matches(target));
        (0..self.included.len()).filter(move |at| !is_excluded && self.included[*at].matches(target))
    }

    pub fn all(&self) -> impl Iterator<Item = &AddressPattern> {
        self.included.iter().chain(&self.excluded)
    }

    /// The destination, if there is just one.
    pub fn only_endpoint(&self) -> Option<Endpoint> {
        if let [pattern] = &self.included[..] { pattern.endpoint() } else { None }
    }
}

impl AddressPattern {
    fn parse(written: &str) -> Result<AddressPattern, String> {
        let text = written.trim().to_ascii_lowercase();
        let invalid = || {
            format!(
                "`{}` is not a pattern: write `all`, `HOST:PORT`, `HOST`, `:PORT`, `*.name` or a range such as `10.0.0.0/8`",
                written.trim()
            )
        };
        let (host, port) = match text.rsplit_once(':') {
            _ if text.is_empty() => return Err(invalid()),
            _ if text.bytes().all(|byte| byte.is_ascii_digit()) => ("", Some(&text[..])),
            _ if text.ends_with(']') || range(&text).is_some() => (&text[..], None),
            Some((host, port)) => (host.trim(), Some(port.trim()).filter(|port| *port != "*")),
            None => (&text[..], None),
        };
        let port = port.map(|port| port.parse().ok().filter(|port| *port > 0).ok_or_else(invalid)).transpose()?;
        let is_name = |name: &str| {
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
                && name.bytes().any(|byte| byte.is_ascii_alphabetic())
        };
        let host = match (host.trim_end_matches('.'), range(&host.replace(['[', ']'], ""))) {
            ("" | "*" | "all", _) => Host::Any,
            (LOCALHOST, _) => Host::Localhost,
            (_, Some(one)) if one.prefix_len() == one.max_prefix_len() && is_localhost(one.addr()) => Host::Localhost,
            (_, Some(range)) => Host::Range(range),
            (name, _) if name.strip_prefix("*.").is_some_and(is_name) => Host::Suffix(name[1..].into()),
            (name, _) if is_name(name) => Host::Name(name.into()),
            _ => return Err(invalid()),
        };
        Ok(AddressPattern { host, port })
    }

    pub fn matches(&self, target: Target) -> bool {
        self.takes_port(target.port)
            && match &self.host {
                Host::Any => true,
                Host::Localhost => target.address.is_some_and(is_localhost),
                Host::Name(name) => target.names.contains(name),
                Host::Suffix(suffix) => target.names.iter().any(|name| name.ends_with(suffix)),
                Host::Range(range) => target.address.is_some_and(|address| range.contains(&address)),
            }
    }

    pub fn takes_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    pub fn has_port(&self) -> bool {
        self.port.is_some()
    }

    /// Whether it says which hosts it is about. `all`, `:PORT` and `0.0.0.0/0` do not.
    pub fn names_hosts(&self) -> bool {
        self.host != Host::Any && !matches!(self.host, Host::Range(range) if range.prefix_len() == 0)
    }

    /// Whether it goes by the name that was asked for, and not by the address.
    pub fn goes_by_name(&self) -> bool {
        matches!(self.host, Host::Name(_) | Host::Suffix(_))
    }

    /// The name, if it is one that can be looked up.
    pub fn name(&self) -> Option<&str> {
        if let Host::Name(name) = &self.host { Some(name) } else { None }
    }

    /// The destination, if it stands for just one.
    pub fn endpoint(&self) -> Option<Endpoint> {
        let host = match &self.host {
            Host::Localhost => LOCALHOST.to_owned(),
            Host::Name(name) => name.clone(),
            Host::Range(one) if one.prefix_len() == one.max_prefix_len() => one.addr().to_string(),
            _ => return None,
        };
        Some(Endpoint { host, port: self.port? })
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(|address| address.to_canonical().into()))
}

impl fmt::Display for AddressPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.host {
            Host::Any => if self.port.is_some() { "" } else { "all" }.to_owned(),
            Host::Localhost => LOCALHOST.to_owned(),
            Host::Name(name) => name.clone(),
            Host::Suffix(suffix) => format!("*{suffix}"),
            Host::Range(one) if one.prefix_len() == one.max_prefix_len() => one.addr().to_string(),
            Host::Range(range) => range.to_string(),
        };
        match self.port {
            Some(port) => Endpoint { host, port }.fmt(f),
            None => f.write_str(&host),
        }
    }
}

impl fmt::Display for AddressPatterns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let excluded = self.excluded.iter().map(|pattern| format!("!{pattern}"));
        f.write_str(&self.included.iter().map(ToString::to_string).chain(excluded).collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn takes(patterns: &str, address: &str, name: &str, port: u16) -> bool {
        let patterns = AddressPatterns::read(&Node::literal("", patterns)).unwrap();
        assert_eq!(AddressPatterns::read(&Node::literal("", &patterns.to_string())).unwrap(), patterns);
        let target = Target { address: address.parse().ok(), names: &[name.to_owned()], port };
        patterns.matching(target).next().is_some()
    }

    #[test]
    fn each_form_takes_what_it_names_and_no_more() {
        for (pattern, taken, left) in [
            (" :5432 ", ("10.0.0.1", "", 5432), ("10.0.0.1", "", 5433)),
            ("5432", ("::1", "", 5432), ("::1", "", 80)),
            ("127.0.0.1:80", ("::1", "", 80), ("127.0.0.2", "", 80)),
            ("LocalHost", ("0.0.0.0", "", 1), ("10.0.0.1", "", 1)),
            ("DB.internal.", ("10.0.0.1", "db.internal", 1), ("10.0.0.1", "mydb.internal", 1)),
            ("*.pay.example:443", ("", "a.b.pay.example", 443), ("", "notpay.example", 443)),
            ("10.0.0.0/8:80", ("10.9.9.9", "", 80), ("11.0.0.1", "", 80)),
            ("[fd00::/8]:80", ("fd00::1", "", 80), ("fd00::1", "", 81)),
            ("fd00::5", ("fd00::5", "", 80), ("fd00::", "", 5)),
            ("ALL, !:6379", ("10.0.0.1", "", 80), ("10.0.0.1", "", 6379)),
            ("!db", ("10.0.0.1", "cache", 80), ("10.0.0.1", "db", 80)),
        ] {
            assert!(takes(pattern, taken.0, taken.1, taken.2) && !takes(pattern, left.0, left.1, left.2), "{pattern}");
        }
    }

    #[test]
    fn what_could_never_match_is_refused() {
        for text in ["", "http://db:80", "db:0", "db:70000", "a b", "db*", "10.0.0", "10.0.0.0/40", "a,,b", "db/path"] {
            assert!(AddressPatterns::read(&Node::literal("", text)).is_err(), "{text}");
        }
    }
}
