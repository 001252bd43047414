//! Who may use the gateway, and where to. Pure, but for the list of tarpit's own ports.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::intercept::table::Table;
use crate::net;
use crate::spec::Target;

pub struct Policy {
    /// With none, only this machine can reach the gateway.
    callers: Vec<IpNet>,
    pub is_beyond_loopback: bool,
}

impl Policy {
    pub fn new(address: SocketAddr, callers: &[IpNet]) -> Result<Policy, String> {
        let is_beyond_loopback = !address.ip().to_canonical().is_loopback();
        if is_beyond_loopback && callers.is_empty() {
            return Err(format!(
                "a gateway on {address} would relay for anyone who reaches it: name its callers, as in `--gateway-allow 10.0.0.0/8`, or use a loopback address"
            ));
        }
        Ok(Policy { callers: callers.to_vec(), is_beyond_loopback })
    }

    pub fn admits(&self, caller: IpAddr) -> bool {
        !self.is_beyond_loopback || self.callers.iter().any(|range| range.contains(&caller))
    }

    /// Why the gateway does not relay to `address`, which was asked for by `names`.
    pub fn objection(&self, address: SocketAddr, names: &[String], table: &Table) -> Option<&'static str> {
        let ip = address.ip();
        let is_private_to_machine = ip.is_loopback()
            || match ip {
                IpAddr::V4(ip) => ip.is_link_local() || ip.octets()[0] == 0,
                IpAddr::V6(ip) => ip.is_unicast_link_local() || ip.is_unspecified(),
            };
        let target = Target { address: Some(ip), names, port: address.port() };
        let is_named = table
            .selections()
            .map(|selection| &selection.settings.patterns)
            .any(|patterns| patterns.matching(target).any(|at| patterns.included[at].names_hosts()));
        if net::is_own(address) {
            Some("the gateway does not relay to tarpit itself")
        } else if self.is_beyond_loopback && is_private_to_machine && !is_named {
            Some("a gateway beyond loopback relays to a loopback or link-local address only if a pattern names that")
        } else {
            None
        }
    }
}
