//! `remote`: running sidecars that an experiment steers in place of a proxy of its own.

mod fleet;
mod sidecar;

use std::time::Duration;

pub use fleet::{Fleet, News};
use serde_json::{Value, json};

use super::target::{Known, Target};
use crate::admin::Token;
use crate::spec::yaml::{ConfigError, Node};
use crate::spec::{Files, Guard, MatchContext, Protocol, Rule, read_name};
use crate::units::Time;

/// If the experiment dies, every sidecar is clean after this long.
const LEASE: Duration = Duration::from_secs(6);

pub struct Remote {
    /// The proxy's name in the experiment.
    pub name: String,
    /// The proxy's name at the sidecars.
    proxy: String,
    /// Admin addresses. A DNS name stands for all of its addresses.
    at: Vec<Target>,
    token: Option<Token>,
}

/// What a phase asks of one remote's sidecars.
pub struct Orders {
    pub rules: Vec<Rule>,
    pub guards: Vec<Guard>,
    body: Value,
}

impl Remote {
    pub fn read(name: &Node, node: &Node, files: &mut Files) -> Result<Remote, ConfigError> {
        let (name, fields) = (name.read(read_name)?, node.fields_or_short("at", &["at", "proxy", "token", "tls"])?);
        let target = |url: &Node| Target::read(url, fields.get("tls"), &Known::default(), files);
        Ok(Remote {
            at: fields.require("at", "[http://sidecar:8474]")?.one_or_more(target)?,
            proxy: fields.read("proxy", read_name)?.unwrap_or(name.clone()),
            token: fields.read("token", Token::new)?,
            name,
        })
    }
}

impl Orders {
    /// Only a sidecar knows its protocol and routes, so here it is enough that the rules would suit some proxy.
    pub fn read(node: &Node) -> Result<Orders, ConfigError> {
        let list = |key| node.list_at(key);
        let (rule_nodes, guard_nodes) = (list("rules")?, list("guards")?);
        let context = MatchContext::new(Protocol::Any);
        let (rules, guards) = (Rule::read_all(rule_nodes, context)?, Guard::read_all(guard_nodes, context, false)?);
        // The names are sent along, so that the sidecars count under the ones that expectations use.
        let named = |(node, name): (&Node, &str)| node.with("name", Node::literal("", name)).to_json();
        let body = json!({
            "for": Time(LEASE).to_string(),
            "rules": rule_nodes.iter().zip(rules.iter().map(|rule| &*rule.name)).map(named).collect::<Vec<_>>(),
            "guards": guard_nodes.iter().zip(guards.iter().map(|guard| &*guard.name)).map(named).collect::<Vec<_>>(),
        });
        Ok(Orders { rules, guards, body })
    }
}
