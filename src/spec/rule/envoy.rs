//! Envoy's fault headers, as three rules whose fault each request chooses.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::{MatchContext, Matcher, Rule};
use crate::grpc::is_grpc;
use crate::spec::fault::{Ending, Fault, Latency, LocalReply, Offset, Pace, Point, Stage, Step};
use crate::spec::protocol::Protocol;
use crate::spec::yaml::{ConfigError, Node};
use crate::units::Time;
use crate::{grpc, units};

const DEFAULT_MAX_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum HeaderFault {
    Delay { max: Duration },
    Abort,
    Throttle,
}

/// `true`, or `{ max_delay, chance, max_active, match }`.
pub fn read_envoy_rules(node: &Node, context: MatchContext) -> Result<Vec<Rule>, ConfigError> {
    if !node.is_map() && !node.flag()? {
        return Ok(Vec::new());
    }
    if !matches!(context.protocol, Protocol::Http | Protocol::Any) {
        return Err(node.error(format!("`envoy_headers` {}", context.protocol.is_not("an HTTP"))));
    }
    let fields = node.fields_or_short("", &["max_delay", "chance", "max_active", "match"])?;
    let max = fields.read("max_delay", units::period)?.unwrap_or(DEFAULT_MAX_DELAY);
    let (chance, max_active) = (fields.read("chance", units::share)?, fields.read("max_active", units::count)?);
    let matcher = fields.with("match", |node| Matcher::read(node, context))?.unwrap_or_default();
    let (head, body) =
        (Point::before(Stage::Request), Point { stage: Stage::Response, offset: Some(Offset::Bytes(0)) });
    let rule = |name, kind, point, from_headers| {
        // A placeholder: each request's headers choose the real step.
        let fault = Fault { kind, point, step: Step::Delay(Latency::Fixed(Duration::ZERO)) };
        Rule {
            matcher: matcher.clone(),
            protocols: [Protocol::Http].into_iter().collect(),
            chance,
            max_active,
            from_headers: Some(from_headers),
            ..Rule::always(name, fault)
        }
    };
    Ok(vec![
        rule("x-envoy-fault-delay", "delay", head, HeaderFault::Delay { max }),
        rule("x-envoy-fault-abort", "respond", head, HeaderFault::Abort),
        rule("x-envoy-fault-throughput", "throttle", body, HeaderFault::Throttle),
    ])
}

impl HeaderFault {
    /// The step that a request asks for, and the chance that it allows. An invalid value asks for nothing.
    pub fn requested(&self, headers: &HeaderMap) -> Option<(Step, f64)> {
        let number = |name: &str| headers.get(name)?.to_str().ok()?.trim().parse::<u64>().ok();
        let (step, percentage) = match self {
            HeaderFault::Delay { max } => {
                let delay = Duration::from_millis(number("x-envoy-fault-delay-request")?).min(*max);
                (Step::Delay(Latency::Fixed(delay)), "x-envoy-fault-delay-request-percentage")
            }
            HeaderFault::Abort => {
                let status = number("x-envoy-fault-abort-request").filter(|status| (200..600).contains(status));
                let reply = match status.and_then(|status| StatusCode::from_u16(status as u16).ok()) {
                    Some(status) => {
                        let for_grpc = grpc::status_for(status).unwrap_or(grpc::UNKNOWN);
                        LocalReply::plain(status, Some(for_grpc), "aborted as the request asked")
                    }
                    None => {
                        let code = u8::try_from(number("x-envoy-fault-abort-grpc-request")?).ok()?;
                        let mut reply = LocalReply { grpc_status: Some(code), ..LocalReply::default() };
                        if !is_grpc(headers) {
                            reply.headers.insert("grpc-status", u16::from(code).into());
                        }
                        Arc::new(reply)
                    }
                };
                (
                    Step::End { after: Duration::ZERO, ending: Ending::Respond(reply) },
                    "x-envoy-fault-abort-request-percentage",
                )
            }
            HeaderFault::Throttle => {
                let rate = number("x-envoy-fault-throughput-response").filter(|rate| *rate > 0)?.saturating_mul(1024);
                (Step::Pace(Pace::Rate { rate, shared: false }), "x-envoy-fault-throughput-response-percentage")
            }
        };
        Some((step, number(percentage).map_or(1.0, |percent| percent as f64 / 100.0)))
    }
}

impl fmt::Display for HeaderFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            HeaderFault::Delay { max } => write!(f, "delay as a request's headers ask, up to {}", Time(*max)),
            HeaderFault::Abort => f.write_str("respond as a request's headers ask"),
            HeaderFault::Throttle => f.write_str("throttle as a request's headers ask"),
        }
    }
}
