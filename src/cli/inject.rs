//! `tarpit inject`

use std::time::Duration;

use http::Method;

use super::{Exit, print, steering};
use crate::admin::path_of;
use crate::control::ProxyStatus;
use crate::control::RuleStatus;
use crate::spec::yaml::{Node, parse_inline};
use crate::units;
use crate::units::Time;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tarpit inject inventory 'hang: request, match: { path: /stock }' --for 30s")]
pub struct Args {
    proxy: String,
    /// As a file would have it
    rule: String,
    /// Replaces any rule of this name [default: made from the rule's content]
    #[arg(long)]
    name: Option<String>,
    /// When the rule ends by itself, or `forever` [default: 5m, or as the rule's own `for` or `until` says]
    #[arg(long = "for", value_name = "TIME", value_parser = |text: &str| units::period_or_forever(text).map(|_| text.to_owned()))]
    length: Option<String>,
    #[command(flatten)]
    steering: steering::Args,
}

pub async fn inject(args: Args) -> Exit {
    let rule = parse_inline("the rule", &args.rule)?;
    let rule = args.name.iter().fold(rule, |rule, name| rule.with("name", Node::literal("--name", name)));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(args.length.map(|length| ("lease", length)))
        .finish();
    let path = format!("{}?{query}", path_of(&["proxies", &args.proxy, "rules"]));
    let client = args.steering.connect()?;
    let armed: RuleStatus = client.call(Method::POST, &path, Some(&rule.to_json())).await?;
    let ends = match armed.expires_in_seconds {
        Some(seconds) => format!("is removed in {}", Time(Duration::from_secs(seconds.ceil() as u64))),
        None => "stays until it is cleared".into(),
    };
    let off = if armed.armed { "" } else { "is off now, by its own time keys, and " };
    print(&format!("Armed `{}` on {}: {}. It {off}{ends}.\n", armed.name, args.proxy, armed.description))?;
    let proxy: ProxyStatus = client.call(Method::GET, &path_of(&["proxies", &args.proxy]), None).await?;
    if proxy.intercept.is_some_and(|intercept| intercept.callers.is_empty()) {
        print(&format!("Nothing has connected to {} yet.\n", args.proxy))?;
    }
    if armed.skipped {
        print("It is skipped, since it makes no sense for the protocol that this destination has spoken so far.\n")?;
    }
    Ok(0)
}
