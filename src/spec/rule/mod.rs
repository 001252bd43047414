//! A rule as it is written: one fault, the traffic that it hits, and when.

mod clue;
mod envoy;
mod keys;
mod matcher;
mod pattern;
mod schedule;
mod sql;
mod statuses;
mod tenure;
mod traffic;

use std::collections::HashMap;
use std::fmt;
use std::hash::Hasher;
use std::sync::Arc;

pub use clue::{Clue, Field, octets};
pub use envoy::read_envoy_rules;
pub use keys::MatchContext;
pub use matcher::{Matcher, Verdict, authority, host_forms, read_method, read_network};
pub use schedule::Schedule;
use siphasher::sip::SipHasher13;
pub use sql::{MAX_SQL, Sql};
pub use statuses::Statuses;
pub use traffic::{Command, MAX_BODY_START, Traffic};

use super::fault::{Ending, Fault, Point, Stage, Step};
use super::yaml::{ConfigError, Fields, Node};
use crate::spec::protocol::{Protocol, Protocols};
use crate::units;
use crate::units::Percent;

const KEYS: [&str; 7] = ["name", "match", "chance", "every", "first", "max_active", "per"];
/// macOS stores é as e plus a combining accent.
const COMBINING_ACCENTS: std::ops::RangeInclusive<char> = '\u{300}'..='\u{36f}';
pub const MAX_RULES: usize = 10_000;

#[derive(Clone, PartialEq)]
pub struct Rule {
    /// The user's name for the rule, or one generated from its content.
    pub name: Arc<str>,
    pub fault: Arc<Fault>,
    written: Written,
    /// The protocols that it makes sense for. Connections in any other skip it.
    pub protocols: Protocols,
    pub matcher: Matcher,
    pub chance: Option<f64>,
    pub every: Option<u64>,
    pub first: Option<u64>,
    pub max_active: Option<u64>,
    /// On TCP: drawn for each turn, not once for the connection.
    pub per_turn: bool,
    pub schedule: Schedule,
    /// Each request chooses its own fault.
    pub from_headers: Option<envoy::HeaderFault>,
}

/// A rule's keys as JSON. Two spellings of one rule are the same rule, so this takes no part in comparisons.
#[derive(Clone, Default)]
struct Written(Arc<str>);

impl PartialEq for Written {
    fn eq(&self, _: &Written) -> bool {
        true
    }
}

impl Rule {
    /// Reads a proxy's rules, and gives each a unique name.
    pub fn read_all(nodes: &[Node], context: MatchContext) -> Result<Vec<Rule>, ConfigError> {
        read_named(nodes, ("rules", MAX_RULES), |node| Rule::read(node, context), |rule| &mut rule.name)
    }

    /// Also returns whether it was given a name.
    pub fn read(node: &Node, context: MatchContext) -> Result<(Rule, bool), ConfigError> {
        let ((rule, is_named), protocols) = context
            .protocol
            .read_for_each(|protocol| Rule::read_for_one(node, MatchContext { protocol, ..context }))?;
        Ok((Rule { protocols, ..rule }, is_named))
    }

    fn read_for_one(node: &Node, context: MatchContext) -> Result<(Rule, bool), ConfigError> {
        refuse_misplaced_keys(node)?;
        let known: Vec<&str> = Fault::keys().chain(KEYS).chain(Schedule::KEYS).collect();
        let fields = node.fields(&known)?;
        let fault = Fault::read(&fields, context.protocol)?;
        if matches!(fault.step, Step::Outage(_)) {
            let keys = ["match", "chance", "every", "first", "max_active", "per", "ramp"];
            fields.forbid(&keys, "does not apply to an outage, which hits the whole listener: remove it")?;
        }
        let context = MatchContext { stage: fault.point.stage, is_for_rule: true, ..context };
        let mut rule = Rule {
            matcher: fields.with("match", |node| Matcher::read(node, context))?.unwrap_or_default(),
            chance: fields.read("chance", units::share)?,
            every: fields.read("every", units::count)?,
            first: fields.read("first", units::count)?,
            max_active: fields.read("max_active", units::count)?,
            per_turn: read_per_turn(&fields, &fault, context.protocol)?,
            schedule: Schedule::read(&fields)?,
            written: Written(node.to_json_as_written().to_string().into()),
            ..Rule::always("", fault)
        };
        if rule.matcher.reads_body() && !rule.per_turn {
            fields.forbid(
                &["per"],
                "cannot be `connection` with a `body`, which is matched at each turn: remove `per`",
            )?;
        }
        let name = fields.read("name", read_name)?;
        let is_named = name.is_some();
        let from_content = || format!("{}-{:06x}", rule.fault.kind, stable_hash(&[&format!("{rule:#}")]) >> 40);
        rule.name = name.unwrap_or_else(from_content).into();
        Ok((rule, is_named))
    }

    /// A rule that hits all traffic, all the time.
    pub fn always(name: &str, fault: Fault) -> Rule {
        Rule {
            name: name.into(),
            protocols: Protocol::KNOWN
                .into_iter()
                .chain([Protocol::Udp])
                .filter(|protocol| fault.suits(*protocol))
                .collect(),
            fault: Arc::new(fault),
            written: Written::default(),
            matcher: Matcher::default(),
            chance: None,
            every: None,
            first: None,
            max_active: None,
            per_turn: false,
            schedule: Schedule::default(),
            from_headers: None,
        }
    }

    pub fn with_chance(self, chance: Option<f64>) -> Rule {
        Rule { chance, ..self }
    }

    /// The rule's keys as written, including credentials. Null for a rule that was built in code.
    pub fn written(&self) -> serde_json::Value {
        serde_json::from_str(&self.written.0).unwrap_or_default()
    }

    /// Whether it fires only if a request asks for it, so that staying silent is no surprise.
    pub fn is_on_request(&self) -> bool {
        self.from_headers.is_some()
    }

    /// Whether it stops or ends a connection as a whole, from the moment when that is old enough.
    pub fn acts_on_open_connections(&self) -> bool {
        let stops = matches!(
            self.fault.step,
            Step::Hang(_) | Step::End { ending: Ending::Reset { .. } | Ending::Close(_), .. }
        );
        stops && self.fault.point.offset.is_none() && self.matcher.tenure.is_for_open_connections()
    }

    pub fn has_expired(&self) -> bool {
        self.schedule.has_expired()
    }
}

/// Reads a list and gives each item a unique name. `read` also returns whether the user named the item.
pub fn read_named<T>(
    nodes: &[Node],
    (what, limit): (&str, usize),
    read: impl Fn(&Node) -> Result<(T, bool), ConfigError>,
    name_of: fn(&mut T) -> &mut Arc<str>,
) -> Result<Vec<T>, ConfigError> {
    if let Some(extra) = nodes.get(limit) {
        return Err(extra.error(format!("a proxy takes at most {limit} {what}")));
    }
    let mut uses = HashMap::new();
    let read = |node: &Node| {
        let (mut item, is_named) = read(node)?;
        let name = name_of(&mut item);
        while let copy @ 2.. = *uses.entry(name.clone()).and_modify(|uses| *uses += 1).or_insert(1) {
            if is_named {
                return Err(node.error(format!("two {what} are named `{name}`: rename one")));
            }
            *name = format!("{name}-{copy}").into();
        }
        Ok(item)
    };
    nodes.iter().map(read).collect()
}

/// Names become label values, header values and parts of URLs.
pub fn read_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_plain = |c: char| c.is_alphanumeric() || COMBINING_ACCENTS.contains(&c) || " -_.:=%+@".contains(c);
    match (1..=100).contains(&name.len()) && name.chars().all(is_plain) {
        true => Ok(name.to_owned()),
        false => Err(format!("`{text}` cannot be a name: use up to 100 letters, digits, spaces and -_.:=%+@")),
    }
}

/// A hash that is the same on every platform and in every release, as seeds and generated names must be.
pub fn stable_hash(parts: &[&str]) -> u64 {
    let mut hasher = SipHasher13::new();
    for part in parts {
        hasher.write(part.as_bytes());
        hasher.write(&[0xff]);
    }
    hasher.finish()
}

fn read_per_turn(fields: &Fields, fault: &Fault, protocol: Protocol) -> Result<bool, ConfigError> {
    if protocol != Protocol::Tcp {
        fields.forbid(&["per"], &format!("is for TCP: on {protocol}, a rule draws for each exchange"))?;
    } else if fault.point.stage == Stage::Accept {
        fields.forbid(&["per"], "does not apply at `accept`, which happens once for a connection")?;
    }
    let per_turn = fields.with("per", |per| per.choice(&[("connection", false), ("turn", true)]))?;
    match (&fault.step, per_turn) {
        (Step::Starve { .. }, Some(false)) => {
            Err(fields.error("per", "`starve` takes a worker for each turn: remove `per`"))
        }
        (Step::Starve { .. }, _) => Ok(protocol == Protocol::Tcp),
        (_, per_turn) => Ok(per_turn.unwrap_or(false)),
    }
}

/// Refuses keys that belong inside the fault or inside `match`.
fn refuse_misplaced_keys(rule: &Node) -> Result<(), ConfigError> {
    for (key, _) in rule.entries()? {
        let name = key.text()?;
        if Point::KEYS.contains(&name) || name == "after" {
            return Err(
                key.error(format!("`{name}` belongs inside the fault, as in `delay: {{ by: 1s, at: response }}`"))
            );
        }
        if Matcher::KEYS.contains(&name) {
            return Err(key.error(format!("`{name}` belongs inside `match`: write `match: {{ {name}: ... }}`")));
        }
    }
    Ok(())
}

/// The rule on one line, without secrets. The alternate form includes them, and is the source of generated names.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.from_headers {
            Some(fault) => fault.fmt(f)?,
            None => self.fault.fmt(f)?,
        }
        if !self.matcher.is_empty() {
            f.write_str(" if ").and_then(|()| self.matcher.fmt(f))?;
        }
        self.chance.iter().try_for_each(|chance| write!(f, ", chance {}", Percent(*chance)))?;
        for (key, count) in [("every", self.every), ("first", self.first), ("max_active", self.max_active)] {
            count.iter().try_for_each(|count| write!(f, ", {key} {count}"))?;
        }
        write!(f, "{}{}", if self.per_turn { ", per turn" } else { "" }, self.schedule)
    }
}
