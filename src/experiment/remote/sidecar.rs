//! One sidecar's lease, and how its counters have grown.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use serde_json::Value;

use super::Remote;
use crate::admin::{ApiClient, ApiError, Overview, Token, path_of};
use crate::analysis::finding::Finding;
use crate::analysis::{Key, Subject};
use crate::control::{ProxyStatus, Readings};
use crate::experiment::target::Target;
use crate::net::client::Client;
use crate::net::{Endpoint, Instant};

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Sidecar {
    pub address: SocketAddr,
    client: ApiClient,
    proxy: String,
    lease_path: String,
    last: Option<Readings>,
    /// When and why the sidecar stopped confirming its orders.
    pub unreachable: Option<(Instant, String)>,
}

/// What has happened at a sidecar between two readings.
pub struct Growth {
    pub counts: Vec<(Key, u64)>,
    pub in_flight_peak: u64,
    pub stuck: u64,
    pub has_restarted: bool,
}

impl Sidecar {
    pub fn new(remote: &Remote, target: &Target, address: SocketAddr, holder: &str, token: Option<&Token>) -> Sidecar {
        let client = Client::new(Endpoint { host: address.ip().to_string(), port: address.port() }, target.tls.clone());
        let token = remote.token.as_ref().or(token).cloned();
        Sidecar {
            address,
            client: ApiClient { client, token, address: address.to_string(), timeout: TIMEOUT },
            proxy: remote.proxy.clone(),
            lease_path: path_of(&["proxies", &remote.proxy, "leases", holder]),
            last: None,
            unreachable: None,
        }
    }

    /// Checks that the sidecar would accept these orders. Returns the names of its existing rules.
    pub async fn check(&self, orders: impl Iterator<Item = &Value>) -> Result<Vec<String>, ApiError> {
        for body in orders {
            self.client.call::<()>(Method::PUT, &format!("{}?dry_run=true", self.lease_path), Some(body)).await?;
        }
        let status: ProxyStatus = self.client.call(Method::GET, &path_of(&["proxies", &self.proxy]), None).await?;
        Ok(status.rules.into_iter().map(|rule| rule.name).collect())
    }

    /// Takes or renews the lease with `orders`, or ends it if there are none. `name` is the remote's name.
    pub async fn steer(&mut self, orders: Option<&Value>, name: &str) -> Result<Growth, ApiError> {
        let method = if orders.is_some() { Method::PUT } else { Method::DELETE };
        let now: Readings = self.client.call(method, &self.lease_path, orders).await?;
        let has_restarted = self.last.as_ref().is_some_and(|last| last.instance != now.instance);
        // Counts from before the first reading are not the experiment's, but all counts since a restart are.
        let growth = match self.last.as_ref() {
            None => Vec::new(),
            Some(_) if has_restarted => growth(&Readings::default(), &now, name),
            Some(last) => growth(last, &now, name),
        };
        let in_flight_peak = if self.last.is_some() { now.in_flight_peak } else { 0 };
        let stuck = self.last.insert(now).stuck;
        Ok(Growth { counts: growth, in_flight_peak, stuck, has_restarted })
    }

    /// The sidecar's findings for this proxy, since the last phase that armed a rule. An older tarpit has none.
    pub async fn findings(&self) -> Vec<Finding> {
        let all = self.client.call(Method::GET, &path_of(&["proxies"]), None).await;
        let own = all.map(|all: Overview| all.findings).unwrap_or_default().into_iter();
        own.filter(|finding| finding.subject == self.proxy)
            .map(|finding| Finding { text: format!("At the sidecar {}: {}", self.address, finding.text), ..finding })
            .collect()
    }

    pub fn instance(&self) -> Option<u32> {
        self.last.as_ref().map(|last| last.instance)
    }
}

/// A rule or guard counts from its first reading, which is taken just before it is armed.
fn growth(before: &Readings, now: &Readings, name: &str) -> Vec<(Key, u64)> {
    let of_proxy = [
        ("requests", before.requests, now.requests),
        ("ok", before.ok, now.ok),
        ("wrongly_aborted", before.wrongly_aborted, now.wrongly_aborted),
    ];
    let mut counts: Vec<_> =
        of_proxy.map(|(measure, before, now)| (Subject::Proxy.key(name, measure), now.saturating_sub(before))).into();
    for (subject, measure, before, now) in [
        (Subject::Rule, "fired", &before.fired, &now.fired),
        (Subject::Guard, "actions", &before.actions, &now.actions),
    ] {
        counts.extend(
            now.iter()
                .filter_map(|(name, now)| Some((subject.key(name, measure), now.saturating_sub(*before.get(name)?)))),
        );
    }
    counts
}
