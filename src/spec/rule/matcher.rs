//! Which traffic a rule, route or guard is about. Every key must hold; a list means any of its values.

use std::fmt;
use std::net::IpAddr;

use super::keys::MatchContext;
use super::sql::Sql;
use super::tenure::Tenure;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderName, Method};
use ipnet::IpNet;

use super::clue::{Clue, Field, octets};
use super::pattern::{Pattern, Subject};
use super::{Statuses, Traffic};
use crate::grpc::is_grpc;
use crate::spec::yaml::{ConfigError, Fields, Node, unknown};

const MATCHES_ALL: &str =
    "there is nothing under this key, so it would match all traffic: add a condition, or remove the key";

#[derive(Clone, Default, PartialEq)]
pub struct Matcher {
    conditions: Vec<Condition>,
    status: Option<Box<Statuses>>,
    not: Vec<Matcher>,
    /// It takes the rule's clock to judge this, so [`Matcher::judge`] leaves it out.
    pub tenure: Tenure,
}

#[derive(Clone, PartialEq)]
enum Condition {
    Path(Vec<Pattern>),
    Method(Vec<Method>),
    Host(Vec<Pattern>),
    Header(HeaderName, Vec<Pattern>),
    Query(String, Vec<Pattern>),
    Client(Vec<IpNet>),
    Caller(Vec<Pattern>),
    Route(Vec<String>),
    Grpc(Vec<Pattern>),
    Body(Vec<Pattern>),
    Sql(Vec<Pattern>),
    Database(Vec<Pattern>),
    User(Vec<Pattern>),
    /// Redis commands or DNS record types, with the key that they stood under.
    Name(&'static str, Vec<Pattern>),
    Key(Vec<Pattern>),
}

pub enum Verdict {
    No,
    Yes,
    /// The request matches if the response has one of these statuses.
    IfStatus(Box<Statuses>),
}

impl Matcher {
    pub const KEYS: [&str; 20] = [
        "method",
        "path",
        "host",
        "headers",
        "query",
        "route",
        "grpc",
        "status",
        "body",
        "sql",
        "database",
        "user",
        "command",
        "key",
        "type",
        "client",
        "caller",
        "connection",
        "age",
        "not",
    ];

    pub fn read(node: &Node, context: MatchContext) -> Result<Matcher, ConfigError> {
        Matcher::from_fields(&Matcher::filled(node)?.fields(&Matcher::KEYS)?, context)
    }

    pub fn for_path(glob: &str) -> Result<Matcher, String> {
        Ok(Matcher {
            conditions: vec![Condition::Path(vec![Pattern::glob(glob, Subject::Path)?])],
            ..Matcher::default()
        })
    }

    /// Refuses a key with nothing under it. Its only line may have been commented out, and it would match everything.
    pub fn filled(node: &Node) -> Result<&Node, ConfigError> {
        match node.is_null() {
            true => Err(node.error(MATCHES_ALL)),
            false => Ok(node),
        }
    }

    pub fn from_fields(fields: &Fields, context: MatchContext) -> Result<Matcher, ConfigError> {
        context.check(fields)?;
        let patterns = |node: &Node, subject| node.one_or_more(|node| Pattern::read(node, subject));
        let mut conditions = Vec::new();
        conditions.extend(fields.with("path", |node| patterns(node, Subject::Path))?.map(Condition::Path));
        conditions.extend(fields.with("method", |node| each(node, read_method))?.map(Condition::Method));
        conditions.extend(fields.with("route", |node| each(node, |name| route(name, context)))?.map(Condition::Route));
        conditions.extend(fields.with("client", |node| each(node, read_network))?.map(Condition::Client));
        conditions.extend(fields.with("grpc", |node| each(node, grpc_method))?.map(Condition::Grpc));
        conditions.extend(fields.with("host", |node| patterns(node, Subject::Host))?.map(Condition::Host));
        conditions.extend(fields.with("caller", |node| patterns(node, Subject::Text))?.map(Condition::Caller));
        conditions.extend(fields.with("database", |node| patterns(node, Subject::Text))?.map(Condition::Database));
        conditions.extend(fields.with("user", |node| patterns(node, Subject::Text))?.map(Condition::User));
        for key in ["command", "type"] {
            conditions.extend(fields.with(key, |node| each(node, one_word))?.map(|names| Condition::Name(key, names)));
        }
        conditions.extend(fields.with("key", |node| patterns(node, Subject::Text))?.map(Condition::Key));
        conditions.extend(fields.with("sql", |node| patterns(node, Subject::Sql))?.map(Condition::Sql));
        conditions.extend(fields.with("body", |node| patterns(node, Subject::Text))?.map(Condition::Body));
        let entries = |key| {
            fields.with(key, |node| match node.entries()? {
                [] => Err(node.error(MATCHES_ALL)),
                entries => Ok(entries),
            })
        };
        for (name, values) in entries("headers")?.unwrap_or_default() {
            let name = name.read(|name| name.trim().parse().map_err(|_| format!("`{name}` is not a header name")))?;
            conditions.push(Condition::Header(name, patterns(values, Subject::Text)?));
        }
        for (name, values) in entries("query")?.unwrap_or_default() {
            conditions.push(Condition::Query(name.text()?.to_owned(), patterns(values, Subject::Text)?));
        }
        let exception = |node: &Node| match Matcher::read(node, context)? {
            matcher if matcher.is_empty() => {
                Err(node.error("an empty `not` rules out all traffic: say what to leave out"))
            }
            matcher if !matcher.tenure.is_any() => Err(node.error("`connection` and `age` cannot stand under `not`")),
            matcher => Ok(matcher),
        };
        Ok(Matcher {
            conditions,
            tenure: Tenure::read(fields)?,
            status: fields.with("status", Statuses::read)?.map(Box::new),
            not: fields.with("not", |node| node.one_or_more(exception))?.unwrap_or_default(),
        })
    }

    /// Whether it says which traffic to take, and not only which to leave out.
    pub fn selects(&self) -> bool {
        !self.conditions.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.conditions.is_empty() && self.status.is_none() && self.not.is_empty() && self.tenure.is_any()
    }

    pub fn names_methods(&self) -> bool {
        self.conditions
            .iter()
            .any(|condition| matches!(condition, Condition::Method(methods) if methods.contains(&Method::OPTIONS)))
    }

    pub fn reads_body(&self) -> bool {
        self.conditions.iter().any(|condition| matches!(condition, Condition::Body(_)))
            || self.not.iter().any(Matcher::reads_body)
    }

    /// Whether the verdict on this traffic depends on its body.
    pub fn needs_body(&self, traffic: &Traffic) -> bool {
        self.reads_body()
            && self
                .conditions
                .iter()
                .all(|condition| matches!(condition, Condition::Body(_)) || condition.holds(traffic))
    }

    /// Whether it asks only about the connection, and not about any exchange on it.
    pub fn is_about_connection(&self) -> bool {
        let is_about_caller = |condition: &Condition| matches!(condition, Condition::Client(_) | Condition::Caller(_));
        self.conditions.iter().all(is_about_caller)
            && self.status.is_none()
            && self.not.iter().all(Matcher::is_about_connection)
    }

    /// The ways to index this matcher. In each, matching traffic has one of the clues in the field.
    pub fn clues(&self) -> Vec<(Field, Vec<Clue>)> {
        let text = |text: &str| Clue::Beginning(text.into());
        let whole_bytes =
            |network: &IpNet| Clue::Beginning(octets(network.addr())[..usize::from(network.prefix_len() / 8)].into());
        let ways = self.conditions.iter().filter_map(|condition| {
            Some(match condition {
                Condition::Path(paths) | Condition::Grpc(paths) => (Field::Path, ways_to_file(paths)),
                Condition::Method(methods) => {
                    (Field::Method, vec![methods.iter().map(Method::as_str).map(text).collect()])
                }
                Condition::Host(hosts) => (Field::Host, ways_to_file(hosts)),
                // HTTP/2 sends the host as `:authority`, not as a header.
                Condition::Header(HOST, _) => return None,
                Condition::Caller(_) | Condition::Body(_) | Condition::Database(_) | Condition::User(_) => return None,
                Condition::Sql(statements) => (Field::Sql, ways_to_file(statements)),
                Condition::Name(_, names) => (Field::Name, ways_to_file(names)),
                Condition::Key(keys) => (Field::Key, ways_to_file(keys)),
                Condition::Header(name, values) => (Field::Header(name.clone()), ways_to_file(values)),
                Condition::Query(name, values) => (Field::Query(name.clone()), ways_to_file(values)),
                Condition::Client(networks) => (Field::Client, vec![networks.iter().map(whole_bytes).collect()]),
                Condition::Route(names) => (Field::Route, vec![names.iter().map(String::as_str).map(text).collect()]),
            })
        });
        ways.flat_map(|(field, ways)| ways.into_iter().map(move |clues| (field.clone(), clues))).collect()
    }

    pub fn matches(&self, traffic: &Traffic) -> bool {
        matches!(self.judge(traffic), Verdict::Yes)
    }

    pub fn judge(&self, traffic: &Traffic) -> Verdict {
        if !self.conditions.iter().all(|condition| condition.holds(traffic)) {
            return Verdict::No;
        }
        let mut statuses = self.status.clone();
        for exception in &self.not {
            match exception.judge(traffic) {
                Verdict::No => {}
                Verdict::Yes => return Verdict::No,
                Verdict::IfStatus(excluded) => {
                    statuses = Some(Box::new(statuses.map_or(Statuses::ALL, |set| *set) & !*excluded))
                }
            }
        }
        statuses.map_or(Verdict::Yes, Verdict::IfStatus)
    }
}

impl Condition {
    fn holds(&self, traffic: &Traffic) -> bool {
        let any = |patterns: &[Pattern], text: &[u8]| patterns.iter().any(|pattern| pattern.matches(text));
        match (self, traffic.request) {
            (Condition::Client(networks), _) => networks.iter().any(|network| network.contains(&traffic.client)),
            (Condition::Caller(names), _) => {
                traffic.caller.is_some_and(|caller| caller.has_name(|name| any(names, name.as_bytes())))
            }
            (Condition::Route(names), _) => names.iter().any(|name| name == traffic.route),
            (Condition::Body(starts), _) => traffic.body.is_some_and(|body| any(starts, body)),
            (_, None) => traffic.command.is_some_and(|command| match self {
                Condition::Sql(statements) => {
                    command.sql.is_some_and(|sql| sql.forms().any(|form| any(statements, form)))
                }
                Condition::Database(names) => any(names, command.database),
                Condition::User(names) => any(names, command.user),
                Condition::Name(_, names) => any(names, command.name),
                Condition::Key(keys) => command.keys.iter().any(|key| any(keys, key)),
                Condition::Host(hosts) => any(hosts, command.host),
                _ => false,
            }),
            (
                Condition::Sql(_)
                | Condition::Database(_)
                | Condition::User(_)
                | Condition::Name(..)
                | Condition::Key(_),
                _,
            ) => false,
            (Condition::Path(paths), _) => {
                any(paths, traffic.path) || traffic.decoded_path.iter().any(|path| any(paths, path))
            }
            (Condition::Method(methods), Some(request)) => methods.contains(&request.method),
            (Condition::Grpc(methods), Some(request)) => any(methods, traffic.path) && is_grpc(&request.headers),
            (Condition::Host(hosts), Some(request)) => {
                host_forms(&authority(request).to_ascii_lowercase()).any(|host| any(hosts, host))
            }
            (Condition::Header(HOST, values), Some(request)) => any(values, authority(request)),
            (Condition::Header(name, values), Some(request)) => {
                request.headers.get_all(name).iter().any(|value| any(values, value.as_bytes()))
            }
            (Condition::Query(name, values), Some(request)) => {
                let query = request.uri.query().unwrap_or_default();
                let may_have_it = query.contains(name.as_str()) || query.bytes().any(|byte| b"%+".contains(&byte));
                let mut pairs = form_urlencoded::parse(query.as_bytes());
                may_have_it && pairs.any(|(key, value)| key == *name && any(values, value.as_bytes()))
            }
        }
    }
}

/// The ways to index a list of patterns. Each way takes one clue from every pattern.
fn ways_to_file(patterns: &[Pattern]) -> Vec<Vec<Clue>> {
    let each: Vec<_> = patterns.iter().map(Pattern::clues).collect();
    let way = |n: usize| each.iter().filter_map(|clues| clues.get(n).or(clues.last())).cloned().collect();
    (0..each.iter().map(Vec::len).max().unwrap_or(0)).map(way).collect()
}

/// The host with and without its port.
pub fn host_forms(host: &[u8]) -> impl Iterator<Item = &[u8]> {
    let port = host.iter().rposition(|byte| !byte.is_ascii_digit()).filter(|at| host[*at] == b':');
    std::iter::once(host).chain(port.map(|at| &host[..at]))
}

pub fn authority(request: &Parts) -> &[u8] {
    let in_target = request.uri.authority().map(|authority| authority.as_str().as_bytes());
    in_target.or_else(|| request.headers.get(HOST).map(|host| host.as_bytes())).unwrap_or_default()
}

fn each<T>(node: &Node, read: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, ConfigError> {
    node.one_or_more(|node| node.read(|text| read(text.trim())))
}

pub fn read_method(text: &str) -> Result<Method, String> {
    let name = text.trim().to_ascii_uppercase();
    let letters = |word: &str| word.bytes().collect::<std::collections::BTreeSet<_>>();
    let usual = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"].into_iter();
    if let Some(meant) = usual.into_iter().find(|usual| *usual != name && letters(usual) == letters(&name)) {
        return Err(format!("`{text}` is not a method: did you mean `{meant}`?"));
    }
    let method =
        name.parse().ok().filter(|_| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
    method.ok_or_else(|| {
        format!("`{text}` is not a method: write one word such as `GET`, or a list such as `[GET, HEAD]`")
    })
}

fn route(name: &str, context: MatchContext) -> Result<String, String> {
    match context.routes {
        Some(routes) if !routes.iter().any(|route| route == name) => {
            Err(unknown("route", name, routes.iter().map(String::as_str)))
        }
        _ => Ok(name.to_owned()),
    }
}

pub fn read_network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map_err(|_| format!("`{text}` is not an address or a range such as `10.0.0.0/8`"))
}

/// A Redis command or a DNS record's type.
fn one_word(text: &str) -> Result<Pattern, String> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"*._-".contains(&byte)) {
        true => Pattern::glob(&text.to_ascii_uppercase(), Subject::Text),
        false => Err(format!("`{text}` is not one word: write a name such as `GET` or `AAAA`, or a list of those")),
    }
}

/// `package.Service/Method`, or a whole service.
fn grpc_method(text: &str) -> Result<Pattern, String> {
    let name = text.trim_start_matches('/');
    if name.is_empty() || name.ends_with('/') || name.contains([',', ' ', ':', '(']) {
        return Err(format!("`{text}` is not a gRPC method: write `shop.Cart/Add`, `shop.Cart`, or a list of those"));
    }
    Pattern::glob(&format!("/{name}{}", if name.contains('/') { "" } else { "/*" }), Subject::Path)
}

/// Header and query values may be secret, so only the alternate form has them.
impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn any<T: ToString>(values: &[T]) -> String {
            values.iter().map(T::to_string).collect::<Vec<_>>().join("|")
        }
        let secret = |values: &[Pattern]| if f.alternate() { format!(" {}", any(values)) } else { String::new() };
        let conditions = self.conditions.iter().map(|condition| match condition {
            Condition::Path(paths) => format!("path {}", any(paths)),
            Condition::Method(methods) => format!("method {}", any(methods)),
            Condition::Host(hosts) => format!("host {}", any(hosts)),
            Condition::Header(name, values) => format!("header {name}{}", secret(values)),
            Condition::Query(name, values) => format!("query {name}{}", secret(values)),
            Condition::Client(networks) => format!("client {}", any(networks)),
            Condition::Caller(names) => format!("caller {}", any(names)),
            Condition::Body(starts) => format!("body{}", secret(starts)),
            Condition::Sql(statements) if f.alternate() => format!("sql {}", any(statements)),
            Condition::Sql(statements) => format!("sql {}", Sql::new(any(statements).as_bytes(), false).masked()),
            Condition::Database(names) => format!("database {}", any(names)),
            Condition::User(names) => format!("user {}", any(names)),
            Condition::Name(key, names) => format!("{key} {}", any(names)),
            Condition::Key(keys) => format!("key{}", secret(keys)),
            Condition::Route(names) => format!("route {}", any(names)),
            Condition::Grpc(methods) => format!("grpc {}", any(methods)),
        });
        let status = self.status.iter().map(|statuses| format!("status {statuses}"));
        let not =
            self.not.iter().map(|not| if f.alternate() { format!("not ({not:#})") } else { format!("not ({not})") });
        let text = conditions
            .chain(status)
            .chain((!self.tenure.is_any()).then(|| self.tenure.to_string()))
            .chain(not)
            .collect::<Vec<_>>()
            .join(" and ");
        f.write_str(&text)
    }
}
