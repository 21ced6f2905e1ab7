//! One request that has passed the guard, and what its path, query and body say.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request};
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use serde_json::Value as Json;

use super::failure::{Failure, OrMissing};
use super::listen::Peer;
use super::{App, Broker, fields, guard};
use crate::engine::Core;
use crate::engine::access::{Right, Role, User};
use crate::engine::topology::Vhost;

/// For any body but a message or definitions.
const MAX_BODY_BYTES: usize = 1 << 20;
/// A script that sees the port open asks at once, and most starts take far less than this.
const START_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Call {
    pub(super) app: Arc<App>,
    pub(super) broker: Arc<Broker>,
    pub(super) user: Arc<User>,
    pub(super) headers: HeaderMap,
    params: RawPathParams,
    query: Vec<(String, String)>,
    /// In a lock only so that a `Call` can be borrowed across an `await`.
    body: std::sync::Mutex<Body>,
}

impl Call {
    /// Checks a request. Nothing of its body is read before that.
    pub(super) async fn admit(app: Arc<App>, role: Role, request: Request) -> Result<Call, Failure> {
        let (mut parts, body) = request.into_parts();
        guard::check_site(&parts.headers)?;
        let started = tokio::time::timeout(START_TIMEOUT, app.broker.wait()).await;
        let broker = started.cloned().map_err(|_| Failure::unavailable("the broker is starting"))?;
        let Peer(peer) = *parts.extensions.get().ok_or_else(|| Failure::internal("the peer is unknown"))?;
        let user = guard::identify(&app, &broker.core, &parts.headers, peer.ip()).await?;
        guard::check_role(&user, role)?;
        let params = RawPathParams::from_request_parts(&mut parts, &())
            .await
            .map_err(|cause| Failure::bad_request(cause.body_text()))?;
        let Query(query) =
            Query::try_from_uri(&parts.uri).map_err(|it| Failure::bad_request(it.body_text()))?;
        Ok(Call { app, broker, user, headers: parts.headers, params, query, body: body.into() })
    }

    pub(super) fn core(&self) -> &Core {
        &self.broker.core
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

    pub(super) async fn bytes(&self, max_bytes: usize) -> Result<Bytes, Failure> {
        let body = std::mem::take(&mut *crate::sync::lock(&self.body));
        let announced = body.size_hint().lower();
        if announced > max_bytes as u64 {
            return Err(Failure::bad_request(format!(
                "the body has {announced} bytes; the limit is {max_bytes}"
            )));
        }
        let late =
            |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive");
        let read = tokio::time::timeout(BODY_TIMEOUT, to_bytes(body, max_bytes)).await.map_err(late)?;
        read.map_err(|cause| {
            Failure::bad_request(format!("cannot read a body of at most {max_bytes} bytes: {cause}"))
        })
    }

    /// The body, where none at all counts as `{}`.
    pub(super) async fn json(&self) -> Result<Json, Failure> {
        let bytes = self.bytes(MAX_BODY_BYTES).await?;
        Ok(fields::parse(if bytes.is_empty() { b"{}" } else { &bytes })?)
    }

    /// The virtual host in the path, if the user has a permission there or has the role `anywhere`.
    fn vhost_open_to(&self, anywhere: Option<Role>) -> Result<Arc<Vhost>, Failure> {
        let vhost = self.core().vhosts.get(self.named("vhost")).or_missing()?;
        if self.user.permission(&vhost).is_some() || anywhere.is_some_and(|role| self.user.has_role(role)) {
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
        all.retain(|vhost| self.user.has_role(Role::Monitoring) || self.user.permission(vhost).is_some());
        Ok(all)
    }
}
