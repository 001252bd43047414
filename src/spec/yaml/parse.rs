//! Builds the tree from the YAML parser's events: anchors, merge keys, variables and limits.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, ScanError, Span, StrInput};

use super::{ConfigError, Node, Source, Value};

const NO_BREAK_SPACE: char = '\u{a0}';
const MAX_DEPTH: usize = 32;
/// Counted with aliases expanded, so that a small file cannot stand for a huge one.
const MAX_VALUES: usize = 2_000_000;
const MAX_TEXT: usize = 64 << 20;

/// Gives the value of a `${variable}` that is not from the environment, or says what is wrong with it.
pub type Variables<'a> = &'a dyn Fn(&str) -> Result<String, String>;

/// Reads a file's one document.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Node, ConfigError> {
    parse_with(name, bytes, &|variable| {
        Err(format!(
            "unknown variable `${{{variable}}}`: write `${{env.{variable}}}`, or `$${{{variable}}}` for the text itself"
        ))
    })
}

pub fn parse_with(name: &str, bytes: &[u8], variables: Variables) -> Result<Node, ConfigError> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let source = Source::new(name, json_as_yaml(&text).unwrap_or_else(|| text.into_owned()));
    if malformed || source.text.contains('\0') {
        let line = source.text.lines().position(|line| line.contains(['\u{fffd}', '\0'])).unwrap_or(0);
        return Err(ConfigError::at(&source, line + 1, 0, "this is not UTF-8 text: save the file as UTF-8".into()));
    }
    let events = Parser::new_from_str(&source.text);
    Builder { source: &source, events, variables, anchors: HashMap::new(), values: 0, bytes: 0, deepest: 0 }.document()
}

/// YAML reads all of JSON except an emoji that is escaped as two halves. `None` if the text is not JSON.
fn json_as_yaml(text: &str) -> Option<String> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok()?;
    let (mut rest, after) = text.split_at(values.byte_offset());
    // A list is Toxiproxy's file, and Toxiproxy ignores whatever follows it.
    if !after.trim().is_empty() && !text.trim_start().starts_with('[') {
        return None;
    }
    let mut yaml = String::new();
    while let Some(at) = rest.find('\\') {
        let halves = rest.get(at..at + 12).filter(|escapes| escapes.to_ascii_lowercase().starts_with("\\ud"));
        let emoji = halves.and_then(|escapes| serde_json::from_str::<char>(&format!("\"{escapes}\"")).ok());
        yaml += &rest[..at + if emoji.is_some() { 0 } else { 2 }];
        yaml.extend(emoji);
        rest = &rest[at + if emoji.is_some() { 12 } else { 2 }..];
    }
    Some(yaml + rest)
}

/// Reads a flag's value, where the braces around `key: value, key: value` may be left out.
pub fn parse_inline(name: &str, text: &str) -> Result<Node, ConfigError> {
    let text = text.trim();
    match text.starts_with('{') || text.contains('\n') {
        true => parse(name, text.as_bytes()),
        false => parse(name, format!("{{ {text} }}").as_bytes()),
    }
}

struct Builder<'a> {
    source: &'a Rc<Source>,
    events: Parser<'a, StrInput<'a>>,
    variables: Variables<'a>,
    anchors: HashMap<usize, Anchored>,
    /// The values and bytes read so far, with aliases expanded.
    values: usize,
    bytes: usize,
    /// The greatest depth within the node that is being read.
    deepest: usize,
}

struct Anchored {
    node: Node,
    values: usize,
    bytes: usize,
    height: usize,
}

impl<'a> Builder<'a> {
    fn document(mut self) -> Result<Node, ConfigError> {
        let mut root = self.node_at(Marker::new(0, 1, 0), Value::Null);
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(root),
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, span) => match self.node(event, span, 0)? {
                    node if node.is_null() => {}
                    node if root.is_null() => root = node,
                    node => {
                        return Err(node.error("a file holds one document: move what follows `---` to its own file"));
                    }
                },
            }
        }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node, ConfigError> {
        let mut node = self.node_at(span.start, Value::Null);
        let (values_before, bytes_before, deepest_before) =
            (self.values, self.bytes, std::mem::take(&mut self.deepest));
        self.count((1, if let Event::Scalar(text, ..) = &event { text.len() } else { 0 }, depth), &node)?;
        let anchor = match event {
            Event::Scalar(.., Some(tag)) | Event::SequenceStart(_, Some(tag)) | Event::MappingStart(_, Some(tag))
                if !tag.is_yaml_core_schema() =>
            {
                return Err(node.error("YAML reads a leading `!` as a tag: quote the value, or negate with `not`"));
            }
            Event::Scalar(text, style, anchor, _) => {
                if style != ScalarStyle::Plain || !matches!(&*text, "" | "~" | "null" | "Null" | "NULL") {
                    let expanded = substitute(&text, self.variables).map_err(|message| node.error(message))?;
                    let written = (expanded != text).then(|| text.as_ref().into());
                    node.value = Value::Text { text: expanded.into(), written };
                }
                anchor
            }
            Event::SequenceStart(anchor, _) => {
                node.value = Value::List(self.children(depth)?.into());
                anchor
            }
            Event::MappingStart(anchor, _) => {
                node.value = Value::Map(pair_up(self.children(depth)?)?.into());
                anchor
            }
            Event::Alias(anchor) => {
                let known = self
                    .anchors
                    .get(&anchor)
                    .ok_or_else(|| node.error("an alias cannot stand inside its own anchor"))?;
                let (target, size) = (known.node.clone(), (known.values, known.bytes, depth + known.height));
                self.count(size, &node)?;
                node = target;
                0
            }
            _ => return Err(node.error("expected a value")),
        };
        if anchor != 0 {
            let (values, bytes) = (self.values - values_before, self.bytes - bytes_before);
            self.anchors.insert(anchor, Anchored { node: node.clone(), values, bytes, height: self.deepest - depth });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn children(&mut self, depth: usize) -> Result<Vec<Node>, ConfigError> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd | Event::MappingEnd, _) => return Ok(children),
                (event, span) => children.push(self.node(event, span, depth + 1)?),
            }
        }
    }

    fn count(&mut self, (values, bytes, depth): (usize, usize, usize), node: &Node) -> Result<(), ConfigError> {
        (self.values, self.bytes, self.deepest) = (self.values + values, self.bytes + bytes, self.deepest.max(depth));
        let limit = match (self.values, self.bytes) {
            _ if depth > MAX_DEPTH => {
                return Err(node.error(format!("this is nested deeper than the limit of {MAX_DEPTH}")));
            }
            (..=MAX_VALUES, ..=MAX_TEXT) => return Ok(()),
            (..=MAX_VALUES, _) => format!("{} MiB", MAX_TEXT >> 20),
            _ => format!("{MAX_VALUES} values"),
        };
        Err(node.error(format!("with its aliases expanded, the file is over the limit of {limit}")))
    }

    fn next(&mut self) -> Result<(Event<'a>, Span), ConfigError> {
        let event = self.events.next().unwrap_or(Ok((Event::StreamEnd, Span::default())));
        event.map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &ScanError) -> ConfigError {
        let at = error.marker();
        let line = self.source.text.lines().nth(at.line().saturating_sub(1)).unwrap_or_default();
        let indent = &line[..line.len() - line.trim_start().len()];
        let mend = if indent.contains('\t') {
            "; indent with spaces, not tabs"
        } else if line.starts_with("```") {
            "; remove the lines of ``` around it"
        } else if self.source.text.contains(NO_BREAK_SPACE) {
            "; the file has no-break spaces, as text from a web page does: make them plain ones"
        } else if line.contains("${") {
            "; inside { } or [ ], a variable must be quoted: \"${env.NAME}\""
        } else if line.contains(" *") || line.contains(" >") {
            "; quote a value that starts with `*` or `>`"
        } else if line.contains(" [") && line.contains("]:") {
            "; quote an IPv6 address: \"[::1]:8080\""
        } else {
            ""
        };
        self.node_at(*at, Value::Null).error(format!("not valid YAML: {}{mend}", error.info()))
    }

    fn node_at(&self, at: Marker, value: Value) -> Node {
        Node { source: self.source.clone(), line: at.line(), column: at.col(), value }
    }
}

/// Turns alternating keys and values into pairs. A map's own keys win over those merged in by `<<`.
fn pair_up(children: Vec<Node>) -> Result<Vec<(Node, Node)>, ConfigError> {
    let (mut pairs, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(mut value)) = (children.next(), children.next()) {
        if value.is_null() {
            // The parser places a missing value at the next token, which may be lines further on.
            (value.line, value.column) = (key.line, key.column);
        }
        match key.text()? {
            // YAML does not treat a no-break space as indentation, so the key would land on the wrong level.
            name if name.starts_with(NO_BREAK_SPACE) => {
                return Err(key
                    .error("this is indented with no-break spaces, as text from a web page is: make them plain ones"));
            }
            "<<" => merged.extend(value.one_or_more(|map| Ok(map.entries()?.to_vec()))?.concat()),
            name if seen.insert(name.to_owned()) => pairs.push((key, value)),
            name => return Err(key.error(format!("`{name}` is given twice: remove one"))),
        }
    }
    for (key, value) in merged {
        if seen.insert(key.text()?.to_owned()) {
            pairs.push((key, value));
        }
    }
    Ok(pairs)
}

/// Replaces each `${variable}`. `$${` stands for a literal `${`.
fn substitute(text: &str, variables: Variables) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (variable, after) = after.split_once('}').ok_or("`${` is never closed; for the text itself write `$${`")?;
        expanded.push_str(&match variable.trim().strip_prefix("env.") {
            Some(name) => std::env::var(name).map_err(|_| format!("the environment variable {name} is not set"))?,
            None => variables(variable.trim())?,
        });
        rest = after;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        parse("f.yaml", text.as_bytes()).err().expect("a mistake").to_string()
    }

    #[test]
    fn byte_order_marks_and_line_endings_change_nothing() {
        let text = "\u{feff}a: é\r\nb: 2\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let root = parse("f", bytes).unwrap();
            assert_eq!(root.fields(&["a", "b"]).unwrap().get("a").unwrap().text().unwrap(), "é");
        }
    }

    #[test]
    fn json_is_read_as_json() {
        let root = parse("f", b"{\n\t\"a\":\t\"\\ud83d\\uDE00 \\\\ud83d \\u00e9\\/\"\n}").unwrap();
        assert_eq!(root.get("a").unwrap().text().unwrap(), "😀 \\ud83d é/");
        assert_eq!(parse("f", b"[1]\n// a note").unwrap().list().unwrap().len(), 1);
    }

    #[test]
    fn own_keys_win_over_merged_ones() {
        let root = parse("f", b"- &base { a: 1, b: 2 }\n- { <<: *base, b: 3 }").unwrap();
        let fields = root.list().unwrap()[1].fields(&["a", "b"]).unwrap();
        assert_eq!(["a", "b"].map(|key| fields.get(key).unwrap().text().unwrap()), ["1", "3"]);
    }

    #[test]
    fn syntax_errors_name_the_mend() {
        assert!(error("a:\n\tb: 1").contains("not tabs"));
        assert!(error("a: { b: ${env.PATH} }").contains("must be quoted"));
        assert!(error("a:\n\u{a0}\u{a0}b: 1").contains("no-break") && error("a:\u{a0}1\nb: 2").contains("no-break"));
        assert!(error("```yaml\na: 1\n```").contains("remove the lines"));
        assert!(error("a: 1\na: 2").starts_with("f.yaml:2:1: `a` is given twice"));
        assert!(error("a: ${env.TARPIT_NEVER_SET}").contains("TARPIT_NEVER_SET is not set"));
        assert!(error("a: 1\n---\nb: 2").contains("one document"));
    }

    #[test]
    fn nesting_and_alias_expansion_are_bounded() {
        assert!(error(&"- ".repeat(100)).contains("limit of 32"));
        let levels = (1..40).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1));
        assert!(error(&format!("- &a0 x\n{}", levels.collect::<String>())).contains("aliases expanded"));
    }

    #[test]
    fn errors_show_a_variable_and_not_its_value() {
        let root = parse("f", b"${env.CARGO_PKG_NAME}").unwrap();
        assert_eq!(root.text().unwrap(), "tarpit");
        assert!(!root.read(crate::units::duration).unwrap_err().to_string().contains("tarpit"));
    }
}
