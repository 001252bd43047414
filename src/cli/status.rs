//! `tarpit status`

use std::io::IsTerminal;
use std::time::Duration;

use http::Method;
use serde_json::Value;

use super::{Exit, print_if_read, steering};
use crate::admin::{Overview, path_of};
use crate::control::ProxyStatus;
use crate::report;
use crate::report::table;
use crate::units::Time;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Show it again every second, until interrupted
    #[arg(long)]
    watch: bool,
    /// As JSON, on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    steering: steering::Args,
}

pub async fn status(args: Args) -> Exit {
    let client = args.steering.connect()?;
    let between = if !args.watch || args.json {
        ""
    } else if std::io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        "\n"
    };
    loop {
        let answer: Value = client.call(Method::GET, &path_of(&["proxies"]), None).await?;
        let text = if args.json {
            format!("{answer}\n")
        } else {
            let Overview { proxies, findings, misses } = serde_json::from_value(answer)?;
            let misses: String = misses.iter().map(|miss| format!("So far, {miss}.\n")).collect();
            tables(&proxies) + &misses + &report::findings("Findings", &findings)
        };
        if !print_if_read(&format!("{between}{text}"))? || !args.watch {
            return Ok(0);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn tables(proxies: &[ProxyStatus]) -> String {
    let header = |names: &[&str]| vec![names.iter().map(|name| name.to_string()).collect::<Vec<_>>()];
    let mut traffic = header(&["proxy", "listen", "upstream", "connections", "exchanges", "in flight", "oldest"]);
    let mut rules = header(&["proxy", "rule", "fault", "source", "state", "matched", "fired", "active"]);
    let mut guards = header(&["proxy", "guard", "setting", "actions"]);
    for proxy in proxies {
        let listen = proxy.listen.clone().unwrap_or("intercepted".into());
        let listen = listen + if proxy.listening { "" } else { " (disabled)" };
        let upstream = proxy.intercept.as_ref().map_or(&proxy.upstream, |intercept| &intercept.patterns);
        let oldest = if proxy.in_flight > 0 { format!("{:.1}s", proxy.oldest_in_flight_seconds) } else { "-".into() };
        let counts = [proxy.connections_open as u64, proxy.requests.values().sum(), proxy.in_flight]
            .map(|count| count.to_string());
        traffic.push([&[proxy.name.clone(), listen, upstream.clone()][..], &counts, &[oldest]].concat());
        for rule in &proxy.rules {
            let left = rule
                .expires_in_seconds
                .map(|seconds| format!(", {} left", Time(Duration::from_secs(seconds.ceil() as u64))));
            let state = if rule.skipped {
                report::skipped(proxy)
            } else if rule.armed {
                "armed".into()
            } else {
                "off".into()
            };
            let state = state + &left.unwrap_or_default();
            let words = [&proxy.name, &rule.name, &rule.description, &rule.source, &state].map(String::clone);
            rules.push([&words[..], &[rule.matched, rule.fired, rule.active].map(|count| count.to_string())].concat());
        }
        guards.extend(proxy.guards.iter().map(|guard| {
            vec![
                proxy.name.clone(),
                guard.name.clone(),
                report::noting_skip(&guard.description, guard.skipped, proxy),
                guard.actions.to_string(),
            ]
        }));
    }
    let or_else = |rows: &[Vec<String>], text_columns, nothing: &str| {
        if rows.len() > 1 { table(rows, text_columns) } else { nothing.to_owned() }
    };
    let parts = [
        or_else(&traffic, 3, "No proxy is running.\n") + &report::calls(proxies),
        or_else(&rules, 5, "No rule is armed.\n"),
        or_else(&guards, 3, ""),
    ];
    parts.join("\n").trim_end().to_owned() + "\n"
}
