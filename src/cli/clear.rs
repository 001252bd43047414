//! `tarpit clear`

use http::Method;
use serde_json::Value;

use super::{Exit, print, steering};
use crate::admin::path_of;

#[derive(clap::Args)]
pub struct Args {
    /// Only this proxy's rules
    proxy: Option<String>,
    /// Only this rule
    rule: Option<String>,
    #[command(flatten)]
    steering: steering::Args,
}

pub async fn clear(args: Args) -> Exit {
    let path = match (&args.proxy, &args.rule) {
        (Some(proxy), Some(rule)) => path_of(&["proxies", proxy, "rules", rule]),
        (Some(proxy), None) => path_of(&["proxies", proxy, "rules"]),
        _ => path_of(&["rules"]),
    };
    let answer: Value = args.steering.connect()?.call(Method::DELETE, &path, None).await?;
    let listed = answer["lifted"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|one| one["proxy"].as_str().zip(one["rule"].as_str()));
    let lifted = listed.chain(args.proxy.as_deref().zip(args.rule.as_deref()));
    let text: String = lifted.map(|(proxy, rule)| format!("Lifted `{rule}` on {proxy}.\n")).collect();
    print(if text.is_empty() { "No rule was armed.\n" } else { &text })?;
    Ok(0)
}
