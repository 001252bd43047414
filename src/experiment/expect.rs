//! Reads the conditions of `expect` and `abort_if`.

use std::cmp::Ordering;

use super::condition::{Comparison, Condition, read_quantity};
use super::variant::Variant;
use crate::analysis::{MEASURES, Subject, Unit};
use crate::spec::yaml::{ConfigError, Fields, Node, unknown};

/// Longer signs first, so that `<=` is not read as `<`.
const SIGNS: [(&str, &[Ordering]); 7] = [
    ("<=", &[Ordering::Less, Ordering::Equal]),
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("==", &[Ordering::Equal]),
    ("!=", &[Ordering::Less, Ordering::Greater]),
    ("<", &[Ordering::Less]),
    (">", &[Ordering::Greater]),
    ("=", &[Ordering::Equal]),
];

/// The conditions that concern the variant at `index`. Names are checked against all variants.
pub fn read(list: Option<&Node>, variants: &[Variant], index: usize) -> Result<Vec<Condition>, ConfigError> {
    let mut keys = vec!["variant", "phase"];
    keys.extend(Subject::ALL.map(Subject::word));
    MEASURES.iter().for_each(|(_, measure, _)| keys.extend((!keys.contains(measure)).then_some(*measure)));
    let mut conditions = Vec::new();
    for (entry, node) in list.map_or(Ok(&[][..]), Node::list)?.iter().enumerate() {
        let fields = node.fields(&keys)?;
        let chosen = choose_variants(&fields, variants)?;
        let scenario = &variants[index].scenario;
        let phases: Vec<_> = scenario
            .phases
            .iter()
            .enumerate()
            .map(|(at, phase)| (phase.name.as_str(), Some((at, phase.name.clone()))))
            .collect();
        let phases = fields
            .with("phase", |phase| phase.one_or_more(|phase| one_of(phase, "phase", &phases)))?
            .unwrap_or(vec![None]);
        let (subject, names) = choose_subject(&fields, node, &chosen)?;
        let measures = read_measures(&fields, node, subject)?;
        if !chosen.iter().any(|variant| std::ptr::eq(*variant, &variants[index])) {
            continue;
        }
        for name in scenario.names(subject).filter(|name| names.contains(name)) {
            for (phase, (measure, unit, comparisons)) in
                phases.iter().flat_map(|phase| measures.iter().map(move |measure| (phase, measure)))
            {
                let (phase, comparisons) = (phase.clone(), comparisons.clone());
                conditions.push(Condition { phase, key: subject.key(name, measure), unit: *unit, comparisons, entry });
            }
        }
    }
    Ok(conditions)
}

fn choose_variants<'a>(fields: &Fields, variants: &'a [Variant]) -> Result<Vec<&'a Variant>, ConfigError> {
    let names_of = |variant: &'a Variant| variant.aliases.iter().chain([&variant.name]).map(String::as_str);
    let mut known: Vec<_> = variants.iter().flat_map(names_of).map(|name| (name, name)).collect();
    known.sort();
    known.dedup();
    let wanted = fields.with("variant", |names| names.one_or_more(|name| one_of(name, "variant", &known)))?;
    let is_wanted = |variant: &&'a Variant| {
        wanted.as_ref().is_none_or(|wanted| names_of(variant).any(|name| wanted.contains(&name)))
    };
    Ok(variants.iter().filter(is_wanted).collect())
}

/// With no subject named, the entry is about every load.
fn choose_subject<'a>(
    fields: &Fields,
    node: &Node,
    variants: &[&'a Variant],
) -> Result<(Subject, Vec<&'a str>), ConfigError> {
    let mut named = Subject::ALL.into_iter().filter_map(|subject| Some((subject, fields.get(subject.word())?)));
    let known = |subject| {
        let mut names: Vec<_> =
            variants.iter().flat_map(|variant| variant.scenario.names(subject)).map(|name| (name, name)).collect();
        names.sort();
        names.dedup();
        names
    };
    match (named.next(), named.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(fields
                .error(second.word(), format!("give the {} and the {} an entry each", first.word(), second.word())))
        }
        (Some((subject, names)), None) => {
            Ok((subject, names.one_or_more(|name| one_of(name, subject.word(), &known(subject)))?))
        }
        _ if known(Subject::Load).is_empty() => Err(node.error("say what this is about, as in `proxy: inventory`")),
        _ => Ok((Subject::Load, known(Subject::Load).into_iter().map(|(name, _)| name).collect())),
    }
}

type Measure = (&'static str, Unit, Vec<Comparison>);

fn read_measures(fields: &Fields, node: &Node, subject: Subject) -> Result<Vec<Measure>, ConfigError> {
    let own: Vec<_> = subject.measures().map(|(measure, _)| measure).collect();
    let foreign: Vec<_> =
        MEASURES.iter().map(|(_, measure, _)| *measure).filter(|measure| !own.contains(measure)).collect();
    fields.forbid(&foreign, &format!("is not measured for a {}: use one of {}", subject.word(), own.join(", ")))?;
    let mut measures = Vec::new();
    for (measure, unit) in subject.measures() {
        let comparisons =
            fields.with(measure, |node| node.one_or_more(|node| node.read(|text| read_comparison(text, unit))))?;
        measures.extend(comparisons.map(|comparisons| (measure, unit, comparisons)));
    }
    if measures.is_empty() {
        return Err(node.error(format!("this has nothing to compare: add one of {}", own.join(", "))));
    }
    Ok(measures)
}

fn read_comparison(text: &str, unit: Unit) -> Result<Comparison, String> {
    let text = text.trim().replace('≤', "<=").replace('≥', ">=");
    let signed = SIGNS.iter().find_map(|(sign, allowed)| Some((*sign, *allowed, text.strip_prefix(sign)?.trim())));
    let (sign, allowed, quantity) = match signed {
        Some(signed) => signed,
        // A count, 0% or 100% may be meant exactly, so it needs no sign.
        None if unit == Unit::Count || matches!(text.replace(' ', "").as_str(), "0%" | "100%") => {
            ("=", &[Ordering::Equal][..], text.as_str())
        }
        None if text.starts_with(['“', '”', '„', '‘']) => {
            return Err(format!("`{text}` has curly quotes, as text from a document does: make them plain ones"));
        }
        None => return Err(format!("`{text}` needs a comparison: write \"< {text}\" or \">= {text}\", in quotes")),
    };
    Ok(Comparison { allowed, bound: read_quantity(quantity, unit)?, written: format!("{sign} {quantity}") })
}

fn one_of<T: Clone>(node: &Node, what: &str, known: &[(&str, T)]) -> Result<T, ConfigError> {
    let word = node.text()?.trim();
    let found = known.iter().find(|(name, _)| *name == word).map(|(_, value)| value.clone());
    found.ok_or_else(|| node.error(unknown(what, word, known.iter().map(|(name, _)| *name))))
}

#[test]
fn a_figure_reads_back_as_itself_and_agrees_with_its_verdict() {
    use rand::{RngExt, SeedableRng};

    use super::condition::{Condition, read_quantity};

    let condition = |text: &str, unit| {
        let comparisons = vec![read_comparison(text, unit).unwrap()];
        Condition { phase: None, key: Subject::Load.key("l", "success"), unit, comparisons, entry: 0 }
    };
    assert_eq!(condition(">= 99.9%", Unit::Share).show(2_996.0 / 3_000.0), "99.87%");
    assert_eq!(condition("< 100ms", Unit::Milliseconds).show(99.96), "99.96 ms");
    let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(1);
    for _ in 0..2_000 {
        for (unit, largest) in
            [(Unit::Share, 1.0), (Unit::Milliseconds, 1e5), (Unit::PerSecond, 1e3), (Unit::Number, 10.0)]
        {
            let value = largest * rng.random_range(0.1..1.0);
            let rounded = unit.show(Some(value));
            assert!((read_quantity(&rounded, unit).unwrap() / value - 1.0).abs() < 0.006, "{value} as {rounded}");
            let condition = condition(&format!(">= {rounded}"), unit);
            assert_eq!(condition.holds(read_quantity(&condition.show(value), unit).unwrap()), condition.holds(value));
        }
    }
}
