//! One request from its head to the end of its answer, as the caller experiences and the metrics count it.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::header::ORIGIN;
use http::request::Parts;
use http::{Method, Response, StatusCode};

use super::attempt::Attempts;
use super::upstreams::Upstreams;
use super::{Interim, local_reply, translate};
use crate::fault::{Abort, Blame, Body, FaultChain, Item, Source};
use crate::grpc;
use crate::metrics::{Code, Outcome};
use crate::net::Instant;
use crate::relay::{Exchange, ExchangeGuard, outcome_of};
use crate::spec::Ending;

/// The body for the caller. The exchange is in flight until this is dropped.
pub struct ResponseBody {
    body: Body,
    exchange: ExchangeGuard,
    /// How it counts if it is delivered whole.
    outcome: Outcome,
}

/// An error means that the caller gets no answer, and says what it gets instead.
pub async fn answer(
    upstreams: &Rc<Upstreams>,
    head: Box<Parts>,
    body: Body,
    interim: Interim<'_>,
) -> Result<Response<ResponseBody>, Abort> {
    let downstream = &upstreams.downstream;
    let exchange = ExchangeGuard::new(
        downstream,
        &downstream.destination.snapshot.load(),
        &downstream.traffic().with_request(&head),
        Instant::now(),
    );
    let (is_head, origin) = (head.method == Method::HEAD, head.headers.get(ORIGIN).cloned().map(Box::new));

    let result = match translate::is_plainly_framed(&head.headers) {
        // An upstream might read any other coding differently, and see another request in the body.
        false => Err(translate::refusal(
            StatusCode::NOT_IMPLEMENTED,
            "the only transfer coding that is passed on is `chunked`",
        )),
        true => {
            Attempts { upstreams, exchange: &exchange, interim, client: downstream.peer.ip() }.guarded(head, body).await
        }
    };
    let (mut response, outcome) = match result {
        Ok(response) => {
            if !downstream.destination.has_seen_http.load(Relaxed) {
                downstream.destination.has_seen_http.store(true, Relaxed);
            }
            (response, Outcome::Forwarded)
        }
        Err(Abort { ending: Ending::Respond(reply), blame }) => {
            downstream.close_unused_upstream();
            let mut response = local_reply::response(&reply, &blame, exchange.is_grpc);
            origin.into_iter().for_each(|origin| local_reply::let_page_read(response.headers_mut(), *origin));
            (response, outcome_of(&blame))
        }
        Err(abort) => {
            exchange.settle(outcome_of(&abort.blame));
            return Err(abort);
        }
    };
    if is_head && outcome != Outcome::Forwarded {
        *response.body_mut() = Body::default();
    }
    if is_head || matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        exchange.settle(outcome);
    }
    exchange.code.set(match exchange.is_grpc {
        true => {
            grpc::status_in(response.headers()).or(grpc::status_for(response.status())).map_or(Code::None, Code::Grpc)
        }
        false => Code::Http(response.status().as_u16()),
    });
    Ok(response.map(|body| ResponseBody { body, exchange, outcome }))
}

impl ResponseBody {
    /// The fault chains of an upgrade's handshake, which go on to serve its tunnel.
    pub fn take_chains(&mut self) -> [FaultChain; 2] {
        self.body = Body::default();
        let mut chains = self.exchange.chains.take();
        chains.iter_mut().for_each(FaultChain::free_workers);
        chains
    }

    pub fn exchange(&self) -> Rc<Exchange> {
        Rc::clone(&self.exchange)
    }

    /// Whether tarpit made it, and not the upstream.
    pub fn is_local(&self) -> bool {
        self.outcome != Outcome::Forwarded
    }
}

impl Source for ResponseBody {
    fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Item> {
        let item = ready!(self.body.poll_item(cx));
        if matches!(item, Item::Aborted(Abort { blame: Blame::Timeout(_), .. })) {
            self.exchange.note_timeout();
        }
        let item = match item {
            // The status of a gRPC call comes last, so it can still be given.
            Item::Aborted(Abort { ending: Ending::Respond(reply), blame })
                if self.exchange.is_grpc && reply.grpc_status.is_some() =>
            {
                self.outcome = outcome_of(&blame);
                Item::Trailers(Box::new(local_reply::headers(&reply, &blame, true)))
            }
            item => item,
        };
        match &item {
            Item::Head | Item::Data(_) => self.exchange.note_answered(item.size()),
            Item::Aborted(abort) => self.exchange.settle(outcome_of(&abort.blame)),
            Item::End => self.exchange.settle(self.outcome),
            Item::Trailers(trailers) => {
                self.exchange.code.update(|code| {
                    grpc::status_in(trailers).filter(|_| self.exchange.is_grpc).map_or(code, Code::Grpc)
                });
                self.exchange.settle(self.outcome);
            }
        }
        Poll::Ready(item)
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }

    fn poll_held(&mut self, cx: &mut Context<'_>) {
        self.body.poll_held(cx);
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        // Leaving is how a caller ends a stream that has no end of its own.
        let left_a_stream = self.exchange.is_streaming && self.exchange.downstream.fate.get() == Outcome::Abandoned;
        if self.body.is_end() || self.body.is_spent() || left_a_stream {
            self.exchange.settle(self.outcome);
        }
    }
}
