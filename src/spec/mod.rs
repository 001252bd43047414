//! Configuration as plain values that can be cloned and compared, and the reading of them from YAML.

mod address_pattern;
pub mod config;
mod conflicts;
mod fault;
mod files;
mod guard;
mod intercept;
mod pool;
mod protocol;
mod proxy;
mod rule;
mod tls;
mod toxic;
mod toxiproxy;
pub mod upstream;
mod watch;
pub mod yaml;

#[cfg(test)]
pub use address_pattern::AddressPatterns;
pub use address_pattern::{AddressPattern, LOCALHOST, Target, is_localhost};
pub use config::{Config, Inputs, InterceptFlags, MAX_PROXIES, ProxyFlags, is_experiment};
pub use conflicts::check_conflicts;
pub use fault::{
    DNS_ERRORS, Ending, Fault, Framing, LastEvent, Latency, LocalReply, Loss, Offset, Outage, Pace, Point,
    REDIS_ERRORS, Scope, ServerError, Stage, Step, read_headers, read_status,
};
pub use files::Files;
pub use guard::{Breaker, Bulkhead, Guard, Kind, MAX_GUARDS, ReplyTo, Retry, RetryOn, SpoolConfig, Timeout};
pub use intercept::Intercept;
pub use pool::{MAX_WORKERS, PoolSize};
pub use protocol::{Protocol, Protocols};
pub use proxy::{OTHER_ROUTE, ProxyConfig, Route};
pub use rule::{
    Clue, Command, Field, MAX_BODY_START, MAX_RULES, MAX_SQL, MatchContext, Matcher, Rule, Schedule, Sql, Statuses,
    Traffic, Verdict, authority, host_forms, octets, read_method, read_name, read_network, stable_hash,
};
pub use tls::{ListenerTls, read_client_tls};
pub use toxic::{GoObject, Toxic, ToxicError};
pub use toxiproxy::toxiproxy_address;
pub use upstream::{Scheme, UpstreamConfig, read_url, split_path};
pub use watch::Watcher;
