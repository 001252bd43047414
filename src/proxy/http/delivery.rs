//! One try at a stored request, through the guards behind its spool and the proxy's faults.

use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;

use http::header::{CONTENT_LENGTH, EXPECT, HOST, TRAILER, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Version};

use super::attempt::Attempts;
use super::translate::strip_connection_headers;
use super::upstreams::Upstreams;
use crate::fault::{Blame, Body, Break};
use crate::guard::{Chain, Next, Posted, Unread, read_body};
use crate::net::Instant;
use crate::net::buffer::Charge;
use crate::proxy::Proxy;
use crate::proxy::caller::Caller;
use crate::proxy::exchange::Open;
use crate::proxy::upstream::Upstream;
use crate::rule::Traffic;
use crate::spool::{Content, Head, Line};

/// A spool's connections to one upstream, whatever the proxy's is by now.
pub struct Delivery {
    upstreams: Rc<Upstreams>,
    upstream: Arc<Upstream>,
}

impl Delivery {
    pub fn new(proxy: Arc<Proxy>, upstream: Arc<Upstream>) -> Delivery {
        let caller = Caller::new(proxy, (Ipv4Addr::LOCALHOST, 0).into());
        Delivery { upstreams: Upstreams::pinned(&caller, upstream.clone()), upstream }
    }

    /// The upstream's final answer, or why there was none. `labels` are added to the request.
    pub async fn send(
        &self,
        spool: &Arc<Posted>,
        stored: Content,
        labels: HeaderMap,
        max_body: u64,
    ) -> Result<Content, String> {
        let Line::Request { method, target, is_http2, client } = &stored.head.line else {
            return Err("it is not a request".into());
        };
        let version = if *is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        let request = Request::builder().method(method.as_str()).uri(target).version(version).body(());
        let mut head = Box::new(request.map_err(|error| error.to_string())?.into_parts().0);
        head.headers = self.headers(&stored, *is_http2);
        head.headers.extend(labels);

        let (caller, setup) = (&self.upstreams.caller, self.upstreams.caller.proxy.setup());
        if let (Some((_, switch)), _) = setup.rules.outage(Instant::now()) {
            return Err(format!("the rule `{}` has an outage in force", switch.name));
        }
        let open = Open::uncounted(caller, &setup, &Traffic::request(*client, &head));
        let attempts = Attempts { upstreams: &self.upstreams, exchange: &open, interim: &drop, client: *client };
        let chain = Chain::new(&setup.guards, &attempts.traffic(&head), &attempts).behind(spool);
        let (mut head, mut body) = chain.call(head, Body::full(stored.body)).await.map_err(explain)?.into_parts();
        if head.status.is_server_error()
            || matches!(head.status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
        {
            body.discard_what_has_arrived();
            return Err(format!("the upstream answered {}", head.status.as_u16()));
        }
        let body = match read_body(&mut body, max_body, &mut Charge::default(), false).await {
            Ok(body) => body,
            Err(Unread::Broken(broken)) => return Err(explain(broken)),
            // The work is done, and another try would only do it again.
            Err(_) => {
                let note = format!(
                    "tarpit: the upstream answered {}, with more than the spool's `max_body`\n",
                    head.status.as_u16()
                );
                head.headers = HeaderMap::new();
                head.headers.insert("x-tarpit-error", HeaderValue::from_static("reply_too_large"));
                head.status = StatusCode::BAD_GATEWAY;
                note.into()
            }
        };
        strip_framing(&mut head.headers);
        Ok(Content { head: Head::new(Line::Reply { status: head.status.as_u16() }, &head.headers), body })
    }

    fn headers(&self, stored: &Content, is_http2: bool) -> HeaderMap {
        let mut headers = stored.head.headers();
        let was_framed = headers.contains_key(CONTENT_LENGTH) || headers.contains_key(TRANSFER_ENCODING);
        strip_framing(&mut headers);
        if was_framed || !stored.body.is_empty() {
            headers.insert(CONTENT_LENGTH, stored.body.len().into());
        }
        // An HTTP/1.0 caller need not have sent one.
        let own_name = self.upstream.config.authority().and_then(|name| name.as_str().try_into().ok());
        if let Some(name) = own_name.filter(|_| !is_http2) {
            headers.entry(HOST).or_insert(name);
        }
        headers
    }
}

/// What was about one connection, or about how the body came over it.
fn strip_framing(headers: &mut HeaderMap) {
    strip_connection_headers(headers);
    [CONTENT_LENGTH, EXPECT, TRAILER].into_iter().for_each(|name| drop(headers.remove(name)));
}

fn explain(broken: Break) -> String {
    match broken.blame {
        Blame::Rule(rule) => format!("the rule `{rule}` ended it"),
        Blame::Timeout(guard) | Blame::Guard(guard) => format!("the guard `{guard}` ended it"),
        Blame::Upstream(cause) => cause.replace('_', " "),
        Blame::Caller => "the request was malformed".into(),
    }
}
