//! `spool`: stores a request and answers 202. `proxy/courier.rs` delivers it.

mod intake;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Uri;
pub use intake::{MESSAGE_ID, Unread, fetch_reply, read_body, spool_asked};

use crate::net::Endpoint;
use crate::net::tls::{Trust, UpstreamTls};
use crate::spool::{self, Millis, Store};
use crate::syntax::{Mistake, Node};
use crate::units::{self, Size, Time};

pub const ACTIONS: &[&str] = &["stored", "rejected"];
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

pub struct Spool {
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
    /// For one try.
    pub timeout: Duration,
    /// A delivered message and its reply.
    pub keep: Duration,
    /// Opened when the guard is put in force, so that reading a file touches nothing.
    pub store: OnceLock<Arc<Store>>,
}

impl PartialEq for Spool {
    fn eq(&self, other: &Spool) -> bool {
        format!("{self:#}") == format!("{other:#}")
    }
}

pub struct ReplyTo {
    pub endpoint: Endpoint,
    pub tls: Option<Arc<UpstreamTls>>,
    /// With the query.
    pub path: String,
}

impl Spool {
    pub fn read(node: &Node) -> Result<Spool, Mistake> {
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
            return Err(dir.mistake("a spool needs a folder: write `spool: { dir: spool }`"));
        }
        Ok(Spool {
            dir: std::path::absolute(dir.path()?).map_err(|error| dir.mistake(error.to_string()))?,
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
            store: OnceLock::new(),
        })
    }

    /// After this many failed tries.
    pub fn backoff(&self, failures: u32) -> Duration {
        self.backoff.saturating_mul(1 << failures.saturating_sub(1).min(30)).min(self.max_backoff)
    }

    /// What was finished at this time or before has expired.
    pub fn expired_by_now(&self) -> Millis {
        spool::now() - self.keep.as_millis() as Millis
    }

    pub fn gives_up(&self, failures: u32, trying_for: Duration) -> bool {
        self.attempts.is_some_and(|attempts| u64::from(failures) >= attempts)
            || self.give_up_after.is_some_and(|limit| trying_for >= limit)
    }
}

impl ReplyTo {
    /// What a stored reply remembers it by, so this is part of the format. The path may hold a token, and is left out.
    pub fn identity(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.endpoint)
    }

    fn read(text: &str) -> Result<ReplyTo, String> {
        // The text is not shown, since it may hold a token.
        let not_a_url = || "`reply_to` takes an `http://` or `https://` URL, without a user or a password".to_owned();
        let url: Uri = text.trim().parse().map_err(|_| not_a_url())?;
        let authority = url.authority().filter(|authority| !authority.as_str().contains('@')).ok_or_else(not_a_url)?;
        let uses_tls = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some(scheme @ ("http" | "https")) => scheme == "https",
            _ => return Err(not_a_url()),
        };
        let endpoint = Endpoint::parse(authority.as_str(), Some(if uses_tls { 443 } else { 80 }))?;
        let tls =
            uses_tls.then(|| UpstreamTls::new(&endpoint.host, Trust::System, None, &[]).map(Arc::new)).transpose()?;
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(ReplyTo { endpoint, tls, path: format!("{}{query}", url.path()) })
    }
}

/// The alternate form has every setting, and what may be secret.
impl fmt::Display for Spool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "spool of up to {} in {}", Size(self.max_size), self.dir.display())?;
        f.write_str(if self.is_ordered { ", in order" } else { "" })?;
        self.reply_to.iter().try_for_each(|to| write!(f, ", replies to {}", to.endpoint))?;
        if !f.alternate() {
            return Ok(());
        }
        let to = self.reply_to.as_ref().map(|to| (&to.path, to.tls.is_some()));
        write!(f, " {to:?} {:?}", (self.max_body, self.concurrency, self.attempts, self.give_up_after))?;
        [self.backoff, self.max_backoff, self.timeout, self.keep]
            .iter()
            .try_for_each(|time| write!(f, " {}", Time(*time)))
    }
}

#[test]
fn backoff_doubles_up_to_ten_seconds_and_tries_end_as_told() {
    let spool = |keys| Spool::read(&crate::syntax::parse_inline("", keys).unwrap()).unwrap();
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
