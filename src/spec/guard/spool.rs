//! `spool`: stores a request and answers 202, and delivers it later.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::uri::PathAndQuery;

use crate::spec::upstream::{Scheme, UpstreamConfig, split_path};
use crate::spec::yaml::{ConfigError, Node};
use crate::units;
use crate::units::Size;

const KEYS: [&str; 12] = [
    "dir",
    "max_size",
    "max_body",
    "reply_to",
    "ordered",
    "concurrency",
    "backoff",
    "max_backoff",
    "attempts",
    "give_up_after",
    "timeout",
    "keep",
];
const MAX_BODY: u64 = 64 << 20;
const MAX_CONCURRENCY: u64 = 1_000;

#[derive(PartialEq)]
pub struct SpoolConfig {
    pub dir: PathBuf,
    pub max_size: u64,
    pub max_body: u64,
    pub reply_to: Option<ReplyTo>,
    pub is_ordered: bool,
    pub concurrency: usize,
    backoff: Duration,
    pub max_backoff: Duration,
    attempts: Option<u64>,
    give_up_after: Option<Duration>,
    /// The limit for one delivery attempt.
    pub timeout: Duration,
    /// How long a delivered message and its reply are kept.
    pub keep: Duration,
}

#[derive(PartialEq)]
pub struct ReplyTo {
    pub upstream: UpstreamConfig,
    pub path: PathAndQuery,
}

impl SpoolConfig {
    pub fn read(node: &Node) -> Result<SpoolConfig, ConfigError> {
        let fields = node.fields_or_short("dir", &KEYS)?;
        let at_most = |limit: u64, shown: String| {
            move |value| {
                if (1..=limit).contains(&value) {
                    Ok(value)
                } else {
                    Err(format!("this must be above zero, and at most {shown}"))
                }
            }
        };
        let seconds = |key, default| Ok(fields.read(key, units::period)?.unwrap_or(Duration::from_secs_f64(default)));
        let is_ordered = fields.with("ordered", Node::flag)?.unwrap_or(false);
        if is_ordered {
            fields.forbid(&["concurrency"], "cannot go with `ordered`, which sends one message at a time")?;
        }
        let concurrency =
            |text: &str| units::whole(text).and_then(at_most(MAX_CONCURRENCY, MAX_CONCURRENCY.to_string()));
        let max_body = |text: &str| units::size(text).and_then(at_most(MAX_BODY, Size(MAX_BODY).to_string()));
        let (dir, backoff) = (fields.require("dir", "spool")?, seconds("backoff", 0.1)?);
        if dir.text()?.trim().is_empty() || dir.flag().is_ok() {
            return Err(dir.error("a spool needs a folder: write `spool: { dir: spool }`"));
        }
        Ok(SpoolConfig {
            dir: std::path::absolute(dir.path()?).map_err(|error| dir.error(error.to_string()))?,
            max_size: fields.read("max_size", units::size)?.unwrap_or(1 << 30),
            max_body: fields.read("max_body", max_body)?.unwrap_or(8 << 20),
            reply_to: fields.read("reply_to", ReplyTo::read)?,
            concurrency: if is_ordered { 1 } else { fields.read("concurrency", concurrency)?.unwrap_or(16) as usize },
            is_ordered,
            max_backoff: seconds("max_backoff", backoff.as_secs_f64().max(10.0))?,
            backoff,
            attempts: fields.read("attempts", units::count)?,
            give_up_after: fields
                .read("give_up_after", units::period_or_forever)?
                .unwrap_or(Some(Duration::from_secs(86_400))),
            timeout: seconds("timeout", 30.0)?,
            keep: seconds("keep", 3_600.0)?,
        })
    }

    /// The wait after `failures` failed tries.
    pub fn backoff(&self, failures: u32) -> Duration {
        self.backoff.saturating_mul(1 << failures.saturating_sub(1).min(30)).min(self.max_backoff)
    }

    pub fn gives_up(&self, failures: u32, trying_for: Duration) -> bool {
        self.attempts.is_some_and(|attempts| u64::from(failures) >= attempts)
            || self.give_up_after.is_some_and(|limit| trying_for >= limit)
    }
}

impl ReplyTo {
    /// Stored replies record this, so it is part of the spool's format. It omits the path, which may hold a token.
    pub fn identity(&self) -> String {
        self.upstream.to_string()
    }

    fn read(text: &str) -> Result<ReplyTo, String> {
        // The text is not shown, since it may hold a token.
        let not_a_url = || "`reply_to` takes an `http://` or `https://` URL, without a user or a password".to_owned();
        let (origin, path) = split_path(text.trim());
        let upstream = UpstreamConfig::from_url(origin).map_err(|_| not_a_url())?;
        let path = format!("/{}", path.strip_prefix('/').unwrap_or(path)).parse().map_err(|_| not_a_url())?;
        let is_web = matches!(upstream.scheme, Scheme::Http | Scheme::Https) && !upstream.is_scheme_assumed;
        is_web.then_some(ReplyTo { upstream, path }).ok_or_else(not_a_url)
    }
}

impl fmt::Display for SpoolConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "spool of up to {} in {}", Size(self.max_size), self.dir.display())?;
        f.write_str(if self.is_ordered { ", in order" } else { "" })?;
        self.reply_to.iter().try_for_each(|to| write!(f, ", replies to {}", to.upstream.endpoint))
    }
}

#[test]
fn backoff_doubles_up_to_ten_seconds_and_tries_end_as_told() {
    use crate::spec::yaml::parse_inline;
    let spool = |keys| SpoolConfig::read(&parse_inline("", keys).unwrap()).unwrap();
    let usual = spool("dir: a");
    assert_eq!(
        [1, 2, 7, 8, u32::MAX].map(|failures| usual.backoff(failures).as_millis()),
        [100, 200, 6_400, 10_000, 10_000]
    );
    let day = Duration::from_secs(86_400);
    assert!(!usual.gives_up(u32::MAX, day / 2) && usual.gives_up(1, day));
    let counted = spool("dir: a, attempts: 3, give_up_after: forever");
    assert!(!counted.gives_up(2, day * 9) && counted.gives_up(3, Duration::ZERO));
}
