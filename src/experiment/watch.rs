//! Samples one of a service's own Prometheus metrics.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;

use super::target::{Addresses, Known, Target};
use crate::net::client::Client;
use crate::spec::yaml::{ConfigError, Node};
use crate::spec::{Files, read_name};

const INTERVAL: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(2);

/// A name, its labels, and whatever follows.
static SERIES: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#"^\s*([a-zA-Z_:][\w:]*)\s*(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?\s*(\S*)"#).ok());
static LABEL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r#"^\s*(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"\s*,?"#).ok());

pub struct Watch {
    pub name: String,
    target: Target,
    metric: String,
    labels: Vec<(String, String)>,
}

/// The samples that have not been collected yet, and why the last try gave none.
#[derive(Default)]
pub struct Samples {
    pub values: Vec<f64>,
    pub failure: Option<String>,
}

impl Watch {
    pub fn read(name: &Node, node: &Node, files: &mut Files) -> Result<Watch, ConfigError> {
        let fields = node.fields(&["url", "metric", "tls"])?;
        let target = Target::read(
            fields.require("url", "http://localhost:9090/metrics")?,
            fields.get("tls"),
            &Known::default(),
            files,
        )?;
        let (metric, labels) = fields.require("metric", "busy_threads")?.read(|text| match split(text) {
            Some((metric, labels, "")) => Ok((
                metric.to_owned(),
                labels.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
            )),
            _ => Err(format!("`{text}` is not a metric such as `busy_threads` or `requests_total{{code=\"500\"}}`")),
        })?;
        Ok(Watch { name: name.read(read_name)?, target, metric, labels })
    }

    /// Never ends. A starved service that cannot answer leaves a gap.
    pub async fn follow(&self, samples: Rc<RefCell<Samples>>) {
        let client = self.target.client(&Addresses::new());
        loop {
            match tokio::time::timeout(TIMEOUT, self.sample(&client)).await.unwrap_or(Err("it did not answer".into())) {
                Ok(value) => samples.borrow_mut().values.push(value),
                Err(failure) => samples.borrow_mut().failure = Some(failure),
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn sample(&self, client: &Client) -> Result<f64, String> {
        let mut reply = client.get(&self.target.path).await.map_err(|failure| failure.to_string())?;
        let text = reply.collect().await.map_err(|failure| failure.to_string())?;
        self.sum(&String::from_utf8_lossy(&text))
            .ok_or_else(|| format!("its answer ({}) has no series `{}` with a finite value", reply.status, self.metric))
    }

    /// The sum of all series that have the metric's name and labels.
    fn sum(&self, text: &str) -> Option<f64> {
        let series = text.lines().filter(|line| line.starts_with(&self.metric)).filter_map(split);
        let selected = series.filter(|(metric, labels, _)| {
            *metric == self.metric && self.labels.iter().all(|(name, value)| labels.contains(&(name, value)))
        });
        selected
            .filter_map(|(.., value)| value.parse::<f64>().ok())
            .filter(|value| value.is_finite())
            .reduce(|sum, value| sum + value)
    }
}

type Labels<'a> = Vec<(&'a str, &'a str)>;

fn split(line: &str) -> Option<(&str, Labels<'_>, &str)> {
    let found = SERIES.as_ref()?.captures(line)?;
    let (mut labels, mut rest) = (Vec::new(), found.get(2).map_or("", |labels| labels.as_str()));
    while !rest.trim().is_empty() {
        let (whole, [name, value]) = LABEL.as_ref()?.captures(rest)?.extract();
        labels.push((name, value));
        rest = &rest[whole.len()..];
    }
    Some((found.get(1)?.as_str(), labels, found.get(3)?.as_str()))
}

#[test]
fn a_selector_sums_its_series() {
    use crate::spec::yaml::parse_inline;
    let text =
        "# HELP busy x\nbusy{pool=\"a\",note=\"} \\\" 9\"} 2 1700000000\nbusy{pool=\"b\",} 3e0\nbusy_total 100\n";
    let sum = |selector: &str| {
        let node = parse_inline("", &format!("url: 'http://a/', metric: '{selector}'")).unwrap();
        Watch::read(&Node::literal("", "w"), &node, &mut Files::default()).ok().map(|watch| watch.sum(text))
    };
    assert_eq!(
        ["busy", "busy{pool=\"a\"}", "bus", "busy{pool!=\"a\"}"].map(sum),
        [Some(Some(5.0)), Some(Some(2.0)), Some(None), None]
    );
}
