//! One request that has passed the guard, and what its path, query and body say.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request};
use axum::http::{HeaderMap, StatusCode, Uri};
use futures_util::StreamExt;
use serde_json::Value as Json;

use super::app::{App, AppCell};
use super::budget::Reservation;
use super::failure::{Failure, OrMissing};
use super::guard;
use super::output::{Output, Responder};
use super::raw::{self, MAX_TREE_TEXT_BYTES, Raw, TREE_FACTOR};
use crate::engine::Core;
use crate::engine::access::{Right, Role, User};
use crate::engine::events::Actor;
use crate::engine::topology::Vhost;
use crate::sync::lock;

/// A script that sees the port open asks at once, and most starts take far less than this.
const START_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// For a body to make any progress, since it holds memory that others may be waiting for.
const BODY_PAUSE: Duration = Duration::from_secs(30);
/// A body of unknown length is first given this much memory.
const FIRST_BODY_BYTES: usize = 1 << 10;

/// Where a request came from.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub(super) SocketAddr);

pub(super) struct Call {
    pub(super) app: Arc<App>,
    pub(super) user: Arc<User>,
    pub(super) actor: Actor,
    pub(super) uri: Uri,
    pub(super) headers: HeaderMap,
    params: RawPathParams,
    query: Vec<(String, String)>,
    responder: Arc<Responder>,
    /// In a lock only so that a `Call` can be borrowed across an `await`.
    body: Mutex<Body>,
    /// For the body and what is made from it.
    body_memory: Mutex<Option<Reservation>>,
}

impl Call {
    /// Checks a request. Nothing of its body is read before that.
    pub(super) async fn admit(
        app: &AppCell,
        role: Role,
        request: Request,
        responder: Arc<Responder>,
    ) -> Result<Call, Failure> {
        let (mut parts, body) = request.into_parts();
        guard::check_site(&parts.headers)?;
        let started = tokio::time::timeout(START_TIMEOUT, app.wait()).await;
        let app = started.map_err(|_| Failure::unavailable("the broker is starting"))?;
        let Peer(peer) = *parts.extensions.get().ok_or_else(|| Failure::internal("the peer is unknown"))?;
        let user = guard::identify(&app, &parts.headers, peer).await?;
        let actor = Actor { user: Arc::clone(&user.name), address: peer };
        guard::check_role(&user, role)?;
        let params = RawPathParams::from_request_parts(&mut parts, &())
            .await
            .map_err(|cause| Failure::bad_request(cause.body_text()))?;
        let Query(query) =
            Query::try_from_uri(&parts.uri).map_err(|it| Failure::bad_request(it.body_text()))?;
        let (uri, headers, body) = (parts.uri, parts.headers, body.into());
        Ok(Call {
            app,
            user,
            actor,
            uri,
            headers,
            params,
            query,
            responder,
            body,
            body_memory: Mutex::default(),
        })
    }

    /// For an answer that may be long.
    pub(super) fn output(&self, content_type: &'static str) -> Output<'_> {
        Output::new(&self.responder, content_type)
    }

    pub(super) fn json_output(&self) -> Output<'_> {
        self.output("application/json")
    }

    pub(super) fn core(&self) -> &Core {
        &self.app.core
    }

    /// The user's name, unless the user has logged in with a token. A stored user of that name is somebody else.
    pub(super) fn stored_user(&self) -> Option<&str> {
        (!self.user.has_token()).then_some(&self.user.name)
    }

    /// A part of the path, if the route has it.
    pub(super) fn param(&self, name: &str) -> Option<&str> {
        self.params.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    /// A part of the path that the route has.
    pub(super) fn named(&self, name: &str) -> &str {
        self.param(name).unwrap_or_default()
    }

    /// Like [`named`](Call::named), where `amq.default` stands for the exchange without a name.
    pub(super) fn exchange_named(&self, name: &str) -> &str {
        self.param(name).filter(|name| *name != "amq.default").unwrap_or_default()
    }

    pub(super) fn query_all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The first value of `name` in the query, unless it is empty.
    pub(super) fn query(&self, name: &str) -> Option<&str> {
        self.query_all(name).next().filter(|value| !value.is_empty())
    }

    pub(super) fn query_flag(&self, name: &str) -> Result<bool, Failure> {
        match self.query(name).map(str::to_ascii_lowercase).as_deref() {
            None | Some("false") => Ok(false),
            Some("true") => Ok(true),
            Some(other) => {
                Err(Failure::bad_request(format!("'{name}' must be true or false, not '{other}'")))
            }
        }
    }

    /// Reads a body of at most `max_bytes`. `need` says how much memory handling a body of some length
    /// takes, and that stays reserved until the call ends or [`release_body`](Call::release_body).
    pub(super) async fn bytes(&self, max_bytes: usize, need: fn(usize) -> usize) -> Result<Vec<u8>, Failure> {
        let body = std::mem::take(&mut *lock(&self.body));
        let announced = body.size_hint().exact();
        if let Some(bytes) = announced.filter(|bytes| *bytes > max_bytes as u64) {
            return Err(Failure::bad_request(format!(
                "the body has {bytes} bytes; the limit is {max_bytes}"
            )));
        }
        let mut room = announced.map_or(FIRST_BODY_BYTES.min(max_bytes), |bytes| bytes as usize);
        let mut reservation = self.app.budget.reserve(need(room)).await?;
        let (mut bytes, mut chunks) = (Vec::with_capacity(room), body.into_data_stream());
        let deadline = tokio::time::Instant::now() + BODY_TIMEOUT;
        let late =
            |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive");
        let next_deadline = || deadline.min(tokio::time::Instant::now() + BODY_PAUSE);
        while let Some(chunk) = tokio::time::timeout_at(next_deadline(), chunks.next()).await.map_err(late)? {
            let chunk =
                chunk.map_err(|cause| Failure::bad_request(format!("cannot read the body: {cause}")))?;
            if bytes.len() + chunk.len() > max_bytes {
                return Err(Failure::bad_request(format!(
                    "the body is too large; the limit is {max_bytes} bytes"
                )));
            }
            if bytes.len() + chunk.len() > room {
                room = max_bytes;
                drop(reservation);
                reservation = self.app.budget.reserve(need(room)).await?;
            }
            bytes.extend_from_slice(&chunk);
        }
        reservation.shrink_to(need(bytes.len()));
        *lock(&self.body_memory) = Some(reservation);
        Ok(bytes)
    }

    /// For a handler that is done with the body, and is about to reserve memory for its answer.
    pub(super) fn release_body(&self) {
        *lock(&self.body_memory) = None;
    }

    /// The body, where none at all counts as `{}`.
    pub(super) async fn json(&self) -> Result<Json, Failure> {
        let bytes = self.bytes(MAX_TREE_TEXT_BYTES, |length| length * TREE_FACTOR).await?;
        Ok(Raw::new(&raw::decode(if bytes.is_empty() { b"{}" } else { &bytes })?)?.parse()?)
    }

    /// Refuses a path that names a node that there is not.
    pub(super) fn check_node(&self) -> Result<(), Failure> {
        if self.param("node").is_none_or(|node| self.app.has_node(node)) {
            Ok(())
        } else {
            Err(Failure::missing())
        }
    }

    /// The virtual host in the path, if the user has a permission there or has the role `anywhere`.
    fn vhost_open_to(&self, anywhere: Option<Role>) -> Result<Arc<Vhost>, Failure> {
        let vhost = self.core().vhosts.get(self.named("vhost")).or_missing()?;
        if self.user.may_enter(&vhost) || anywhere.is_some_and(|role| self.user.has_role(role)) {
            return Ok(vhost);
        }
        Err(Failure::no_right("User not authorised to access virtual host"))
    }

    /// The virtual host in the path, to look at.
    pub(super) fn vhost(&self) -> Result<Arc<Vhost>, Failure> {
        self.vhost_open_to(Some(Role::Monitoring))
    }

    /// The virtual host in the path, to act in as a client would.
    pub(super) fn own_vhost(&self) -> Result<Arc<Vhost>, Failure> {
        self.vhost_open_to(None)
    }

    /// The virtual host in the path, to change the settings of.
    pub(super) fn managed_vhost(&self) -> Result<Arc<Vhost>, Failure> {
        self.vhost_open_to(Some(Role::Administrator))
    }

    /// Like [`own_vhost`](Call::own_vhost), with `right` to one of its queues or exchanges.
    pub(super) fn vhost_with(&self, right: Right, noun: &str, name: &str) -> Result<Arc<Vhost>, Failure> {
        let vhost = self.own_vhost()?;
        self.user.check(&vhost, right, noun, name)?;
        Ok(vhost)
    }

    /// The virtual host in the path, or without one, all that the user may look at.
    pub(super) fn vhosts(&self) -> Result<Vec<Arc<Vhost>>, Failure> {
        if self.param("vhost").is_some() {
            return Ok(vec![self.vhost()?]);
        }
        let mut all = self.core().vhosts.all();
        all.retain(|vhost| self.user.has_role(Role::Monitoring) || self.user.may_enter(vhost));
        Ok(all)
    }
}
