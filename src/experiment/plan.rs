//! An experiment file, expanded into one scenario for each variant and swept value. All of it is validated here,
//! before anything starts.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;

use super::expect;
use super::scenario::Scenario;
use super::target::UUID;
use super::variant::Variant;
use crate::spec::yaml::{ConfigError, Node, unknown};
use crate::spec::{Files, read_name, yaml};
use crate::units;
use crate::units::Time;

const KEYS: [&str; 15] = [
    "name",
    "seed",
    "proxies",
    "services",
    "remote",
    "processes",
    "load",
    "watch",
    "rules",
    "guards",
    "phases",
    "variants",
    "sweep",
    "expect",
    "abort_if",
];
/// What a variant may change, beside adding rules and guards.
const OVERLAID: [&str; 5] = ["proxies", "services", "processes", "load", "watch"];
const MAX_VARIANTS: usize = 200;

pub struct Plan {
    pub name: String,
    pub(super) seed: Option<u64>,
    /// The swept variables, joined.
    pub(super) swept: Option<String>,
    pub(super) variants: Vec<Variant>,
}

type Assignment = Vec<(String, String)>;

impl Plan {
    pub fn read(origin: &str, bytes: &[u8]) -> Result<Plan, ConfigError> {
        // Variables stay as they are until the sweep is known.
        let outline = yaml::parse_with(origin, bytes, &|variable| Ok(format!("${{{variable}}}")))?;
        let fields = outline.sections(&KEYS)?;
        let assignments = fields.with("sweep", read_sweep)?.unwrap_or(vec![Vec::new()]);
        let (ports, mut files) = (RefCell::new(HashMap::new()), Files::default());
        let (mut variants, mut documents) = (Vec::new(), Vec::new());
        for assignment in &assignments {
            let document =
                yaml::parse_with(origin, bytes, &|variable| value_of(variable, assignment, &mut ports.borrow_mut()))?;
            let swept: Vec<_> = assignment.iter().map(|(variable, value)| format!("{variable}={value}")).collect();
            let listed = document.entries_at("variants")?;
            let unnamed = listed.is_empty().then_some(None);
            for entry in listed.iter().map(Some).chain(unnamed) {
                if variants.len() == MAX_VARIANTS {
                    return Err(
                        fields.error("variants", format!("an experiment takes at most {MAX_VARIANTS} variants"))
                    );
                }
                let own_name = entry.map(|(name, _)| name.read(read_name)).transpose()?;
                let aliases: Vec<_> = own_name.into_iter().chain(swept.iter().cloned()).collect();
                let name = if aliases.is_empty() { "default".to_owned() } else { aliases.join(" ") };
                let scenario = read_scenario(&document, entry.map(|(_, changes)| changes), &mut files)?;
                variants.push(Variant { name, aliases, scenario, expect: Vec::new(), abort_if: Vec::new() });
                documents.push(document.clone());
            }
        }
        if fields.get("seed").is_some_and(|seed| {
            seed.text().is_ok_and(|seed| assignments[0].iter().any(|(name, _)| seed.contains(&format!("${{{name}}}"))))
        }) {
            return Err(fields.error(
                "seed",
                "all variants share one seed, so that they can be compared: repeat the run with --seed",
            ));
        }
        for (index, document) in documents.iter().enumerate() {
            let conditions = |key| expect::read(document.get(key), &variants, index);
            (variants[index].expect, variants[index].abort_if) = (conditions("expect")?, conditions("abort_if")?);
        }

        let file_name = || Path::new(origin).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let variables: Vec<_> = assignments.iter().take(1).flatten().map(|(variable, _)| variable.as_str()).collect();
        Ok(Plan {
            name: fields
                .with("name", Node::text)?
                .map_or_else(file_name, |name| name.trim().replace(char::is_control, " ")),
            seed: documents
                .first()
                .and_then(|first| first.get("seed"))
                .map(|seed| seed.read(units::whole))
                .transpose()?,
            swept: (!variables.is_empty()).then(|| variables.join(", ")),
            variants,
        })
    }

    pub fn duration(&self) -> Duration {
        self.variants.iter().map(|variant| variant.scenario.duration()).sum()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.variants.iter().map(|variant| variant.name.as_str()).collect();
        write!(f, "{} ({}; about {})", self.name, names.join(", "), Time(self.duration()))
    }
}

fn read_scenario(document: &Node, changes: Option<&Node>, files: &mut Files) -> Result<Scenario, ConfigError> {
    let mut whole = document.clone();
    if let Some(changes) = changes {
        let fields = changes.fields(&[&OVERLAID[..], &["rules", "guards"]].concat())?;
        for (key, change) in OVERLAID.into_iter().filter_map(|key| Some((key, fields.get(key)?))) {
            whole = whole.with(key, document.get(key).map_or_else(|| change.clone(), |base| base.overlaid(change)));
        }
    }
    Scenario::read(&whole, changes, files)
}

/// Every combination of the swept values.
fn read_sweep(node: &Node) -> Result<Vec<Assignment>, ConfigError> {
    let mut assignments = vec![Assignment::new()];
    for (key, values) in node.entries()? {
        let variable = key.text()?.trim();
        if variable == "uuid" || !variable.chars().all(|c| c.is_alphanumeric() || c == '_') {
            return Err(key
                .error(format!("`{variable}` cannot be swept: name it with letters, digits and `_`, and not `uuid`")));
        }
        if let Some(value) = values.after_decimal_comma() {
            return Err(value.error("is this after a decimal comma? Write a point, or else a space after the comma"));
        }
        let mut seen = Vec::new();
        values.one_or_more(|value| match value.text()?.trim().to_owned() {
            _ if assignments.len() * (seen.len() + 1) > MAX_VARIANTS => {
                Err(value.error(format!("a sweep makes at most {MAX_VARIANTS} variants")))
            }
            text if seen.contains(&text) => Err(value.error(format!("`{text}` is listed twice: remove one"))),
            text => {
                seen.push(text);
                Ok(())
            }
        })?;
        let extend =
            |so_far: &Assignment, value: &String| [&so_far[..], &[(variable.to_owned(), value.clone())]].concat();
        assignments =
            assignments.iter().flat_map(|so_far| seen.iter().map(move |value| extend(so_far, value))).collect();
    }
    Ok(assignments)
}

/// `ports` keeps each chosen port bound until the file is read, so that no two names get the same one.
fn value_of(
    variable: &str,
    assignment: &Assignment,
    ports: &mut HashMap<String, TcpListener>,
) -> Result<String, String> {
    if let Some(name) = variable.strip_prefix("port.") {
        let no_port = |error| format!("cannot find a free port: {error}");
        if !ports.contains_key(name) {
            ports.insert(name.to_owned(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(no_port)?);
        }
        return Ok(ports[name].local_addr().map_err(no_port)?.port().to_string());
    }
    match assignment.iter().find(|(name, _)| name == variable) {
        Some((_, value)) => Ok(value.clone()),
        // Each request fills in its own UUID.
        None if variable == "uuid" => Ok(UUID.to_owned()),
        None => Err(unknown(
            "variable",
            variable,
            assignment.iter().map(|(name, _)| name.as_str()).chain(["uuid", "env.NAME", "port.NAME"]),
        )),
    }
}
