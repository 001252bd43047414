//! Keeps credentials out of what tarpit shows of its own configuration.

use serde_json::Value;

const HIDDEN: &str = "(hidden)";
/// A header or query parameter whose name contains one of these words is taken for a credential.
const WORDS: [&str; 9] = ["auth", "cookie", "token", "secret", "passw", "session", "signature", "credential", "key"];

/// These count only as a whole part of a name, as in `x-jwt`.
const SHORT_WORDS: [&str; 6] = ["jwt", "pwd", "pass", "sig", "otp", "sid"];

fn is_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    WORDS.iter().any(|word| name.contains(word))
        || name.split(|c: char| !c.is_alphanumeric()).any(|part| SHORT_WORDS.contains(&part))
}

/// Hides the credentials among a rule's keys. A variable or a bare `*` gives nothing away, and stays.
pub fn hide_secrets(keys: &mut Value) {
    match keys {
        Value::Array(items) => items.iter_mut().for_each(hide_secrets),
        Value::Object(entries) => {
            for (name, value) in entries {
                let is_harmless = value.as_str().is_some_and(|text| text == "*" || text.contains("${"));
                if is_credential(name) && !is_harmless { *value = HIDDEN.into() } else { hide_secrets(value) }
            }
        }
        _ => {}
    }
}

/// Undoes [`hide_secrets`] with the values in `known`, so that a rule that was read can be put again.
pub fn restore_secrets(keys: &mut Value, known: &Value) -> Result<(), String> {
    match keys {
        Value::Array(items) => items.iter_mut().zip(0..).try_for_each(|(item, at)| restore_secrets(item, &known[at])),
        Value::Object(entries) => entries.iter_mut().try_for_each(|(name, value)| restore_secrets(value, &known[name])),
        _ if keys != HIDDEN => Ok(()),
        _ if known.is_null() => {
            Err(format!("`{HIDDEN}` stands for a value that tarpit does not show: give the real one"))
        }
        _ => {
            *keys = known.clone();
            Ok(())
        }
    }
}

/// A line of a file with `*` in place of each character of a credential, so that columns stay where they are.
pub(super) fn masked(line: &str) -> String {
    let stars = |text: &str| "*".repeat(text.chars().count());
    let hide_user = |(at, part): (usize, &str)| match part.split_once('@') {
        Some((user, rest)) if at > 0 && !user.contains([' ', '/']) => format!("{}@{rest}", stars(user)),
        _ => part.to_owned(),
    };
    let line = line.split("://").enumerate().map(hide_user).collect::<Vec<_>>().join("://");
    let (mut shown, mut rest) = (String::new(), line.as_str());
    while let Some((before, after)) = rest.split_once(':') {
        let name =
            before.trim_end_matches(['"', '\'', ' ']).rsplit([' ', '{', ',', '"', '\'']).next().unwrap_or_default();
        // `key` by itself names the file of a TLS key.
        let is_hidden = is_credential(name) && name != "key" && after.starts_with([' ', '"']) && !after.contains("${");
        let (value, later) = after.split_at(if is_hidden { after.find('}').unwrap_or(after.len()) } else { 0 });
        shown += &format!("{before}:{}", stars(value));
        rest = later;
    }
    shown + rest
}

#[test]
fn credentials_are_hidden_and_come_back() {
    let rule = serde_json::json!({ "match": { "not": [{ "headers": { "Authorization": ["a"], "x-tenant": "b" } }] } });
    let mut shown = rule.clone();
    hide_secrets(&mut shown);
    assert_eq!(shown["match"]["not"][0]["headers"], serde_json::json!({ "Authorization": HIDDEN, "x-tenant": "b" }));
    assert!(restore_secrets(&mut shown.clone(), &Value::Null).is_err());
    assert!(restore_secrets(&mut shown, &rule).is_ok() && shown == rule);
    assert_eq!(masked("{ X-Api-Key: abc }, dely: 1s"), "{ X-Api-Key:*****}, dely: 1s");
}
