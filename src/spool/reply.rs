//! One try at posting a stored reply to `reply_to`.

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Request};

use super::intake::MESSAGE_ID;
use super::store::{Content, Line};
use crate::net::client::Client;
use crate::spec::ReplyTo;

pub struct ReplyPost {
    client: Client,
    path: String,
}

impl ReplyPost {
    pub fn new(to: &ReplyTo) -> ReplyPost {
        ReplyPost {
            client: Client::new(to.upstream.endpoint.clone(), to.upstream.tls.clone()),
            path: to.path.to_string(),
        }
    }

    pub async fn send(&self, reply: Content, mut labels: HeaderMap) -> Result<(), String> {
        let (Line::Reply { status }, stored) = (&reply.head.line, reply.head.headers()) else {
            return Err("it is not a reply".into());
        };
        labels.extend(
            [CONTENT_TYPE, CONTENT_ENCODING]
                .into_iter()
                .filter_map(|name| Some((name.clone(), stored.get(name)?.clone()))),
        );
        labels.insert(CONTENT_LENGTH, reply.body.len().into());
        labels.insert("x-tarpit-status", (*status).into());
        // A spool in front of the receiver gives the message an id of its own.
        let _ = labels.get(MESSAGE_ID).cloned().map(|id| labels.insert("x-tarpit-in-reply-to", id));
        let mut request = Request::post(&self.path).body(reply.body).map_err(|error| error.to_string())?;
        *request.headers_mut() = labels;
        match async { self.client.send(request).await?.finish().await }.await {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(format!("`reply_to` answered {}", status.as_u16())),
            Err(failure) => Err(format!("`reply_to` failed: {failure}")),
        }
    }
}
