//! Holds the source to the map in ARCHITECTURE.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

static NOT_CODE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?m)//.*|(?s)^#\[(cfg\(test\)\]\nmod tests \{|test\]|tokio::test).*").unwrap());
static PATH: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)\b(crate|super|use)(?:::| )([\w:]+)(?u:\{([^}]*)\})?").unwrap());

/// The code of each module, by its path from `src`, without its tests and comments.
fn modules(folder: &Path, path: &str, found: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = entry.file_stem().unwrap().to_str().unwrap();
        let own = if name == "mod" { path.to_owned() } else { format!("{path}::{name}") };
        if entry.is_dir() {
            modules(&entry, &own, found);
        } else if entry.extension().unwrap() == "rs" && !["lib", "main", "tests", "fixture"].contains(&name) {
            found.insert(own, NOT_CODE.replace_all(&fs::read_to_string(&entry).unwrap(), "").into_owned());
        }
    }
}

/// Each path that a module names, from `crate`.
fn paths(module: &str, code: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for found in PATH.captures_iter(code) {
        let (mut base, mut rest) = (module, &found[2]);
        let mut first = &found[1];
        while first == "super" || rest.starts_with("super::") || rest.starts_with("crate::") {
            base = if first == "super" { base.rsplit_once("::").unwrap().0 } else { base };
            (first, rest) =
                rest.split_once("::").filter(|(word, _)| ["super", "crate"].contains(word)).unwrap_or(("", rest));
        }
        let base = if first == "crate" { "crate" } else { base };
        let names = found.get(3).map_or("", |names| names.as_str()).split(',');
        paths.extend(names.map(|name| format!("{base}::{rest}{}", name.split_whitespace().next().unwrap_or(""))));
    }
    paths
}

fn is_export(statement: &str) -> bool {
    statement.trim().starts_with("pub use")
}

/// The module that defines `path`, by way of any re-exports.
fn definer<'a>(path: &str, modules: &'a BTreeMap<String, String>) -> Option<&'a String> {
    let (module, code) = modules.iter().rfind(|(module, _)| format!("{path}::").starts_with(&format!("{module}::")))?;
    let name = path[module.len()..].split("::").nth(1).unwrap_or("");
    let exports = code.split(';').filter(|statement| is_export(statement));
    let export = exports.flat_map(|export| paths(module, export)).find(|export| export.ends_with(&format!("::{name}")));
    export.filter(|export| export != path).and_then(|export| definer(&export, modules)).or(Some(module))
}

/// What each module imports from. A module may use what its own parents define.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let mut all = BTreeMap::new();
    modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate", &mut all);
    let imports_of = |(module, code): (&String, &String)| {
        let statements = code.split(';').filter(|statement| !is_export(statement));
        let used =
            statements.flat_map(|statement| paths(module, statement)).filter_map(|path| definer(&path, &all).cloned());
        (module.clone(), used.filter(|used| !format!("{module}::").starts_with(&format!("{used}::"))).collect())
    };
    all.iter().map(imports_of).collect()
}

#[test]
fn imports_run_down_the_map() {
    let row = Regex::new(r"(?m)^\| `(\w+)(/|\.rs)` \|").unwrap();
    let map: Vec<_> = row.captures_iter(include_str!("../ARCHITECTURE.md")).map(|row| row[1].to_owned()).collect();
    let place = |module: &str| {
        let layer = module.split("::").nth(1).unwrap();
        map.iter().position(|known| known == layer).unwrap_or_else(|| panic!("the map has no `{layer}`"))
    };
    let imports = imports();
    assert!(imports["crate::proxy::listener"].contains("crate::relay::destination"));
    for (module, used) in &imports {
        used.iter().for_each(|used| assert!(place(module) <= place(used), "{module} imports from {used}"));
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut imports = imports();
    while let Some(start) = imports.keys().next().cloned() {
        // A walk along imports ends at a module that is in no circle, or else comes back on itself.
        let mut walk = vec![start];
        while let Some(next) = imports[&walk[walk.len() - 1]].iter().find(|used| imports.contains_key(*used)) {
            assert!(!walk.contains(next), "{} -> {next}", walk.join(" -> "));
            walk.push(next.clone());
        }
        imports.remove(&walk[walk.len() - 1]);
    }
}
