//! The docs' examples are valid, and the reference has every metric and flag.

use std::fs;
use std::path::Path;

use regex::Regex;

use crate::support::*;

fn read(name: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap()
}

fn all_pages() -> String {
    let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap().map(|page| page.unwrap().path());
    pages.filter(|page| page.extension().is_some_and(|ending| ending == "md")).map(read).collect::<String>()
        + &read("README.md")
}

fn captures(regex: &str, text: &str) -> Vec<String> {
    let found: Vec<_> = Regex::new(regex).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect();
    assert!(!found.is_empty(), "{regex}");
    found
}

#[test]
fn every_yaml_block_is_a_valid_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for block in captures("(?s)```yaml\n(.*?)```", &all_pages()) {
        fs::write(&file, &block).unwrap();
        let (status, _, error) = run_to_end(tarpit_command().arg("check").arg(file.path()));
        assert_eq!(status, 0, "{block}{error}");
    }
}

#[test]
fn every_rule_in_a_table_or_a_flag_is_valid() {
    let faults = "delay|hang|reset|close|respond|throttle|drip|corrupt|outage|starve";
    let mut rules = captures(&format!(r"\| `((?:{faults}): [^`]+)`"), &all_pages());
    rules.extend(captures("--rule '([^']+)'", &all_pages()));
    let flags = rules.iter().flat_map(|rule| ["--rule", rule]);
    let (status, _, error) =
        run_to_end(tarpit_command().args(["run", "--listen", "0", "--upstream", "1"]).args(flags).args(["--", "true"]));
    assert_eq!(status, 0, "{error}");
}

#[test]
fn every_metric_and_flag_is_in_the_reference() {
    let tarpit = Tarpit::before("1", &["delay: 1ms"]);
    tarpit.connect().get("/");
    let metrics = String::from_utf8(tarpit.admin().get("/metrics").body).unwrap();
    for metric in captures(r"# TYPE tarpit_(\w+)", &metrics) {
        assert!(read("docs/metrics.md").contains(&format!("`{metric}`")), "{metric}");
    }
    for flag in captures(r"(?m)^ +(--[a-z-]+)", &run_to_end(tarpit_command().args(["run", "--help"])).1) {
        assert!(read("docs/running.md").contains(&flag), "{flag}");
    }
}
