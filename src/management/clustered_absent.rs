//! Stands in for `clustered` when the feature is off. Nothing here has a value, so no branch to it is compiled.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::http::Request;
use hyper::body::Incoming;

use super::failure::{Failure, Reply};
use super::json;
use crate::error::Error;

pub(super) enum Cluster {}

pub(super) enum Relay {}

impl Cluster {
    pub(super) fn name(&self) -> &str {
        match *self {}
    }

    pub(super) fn fault(&self) -> Option<String> {
        match *self {}
    }

    pub(super) async fn remove(&self, _: &str) -> Result<(), Error> {
        match *self {}
    }

    pub(super) fn hand_over(&self, _: &str) -> Result<(), Error> {
        match *self {}
    }
}

impl Relay {
    pub(super) fn new(cluster: &Arc<Cluster>, _: SocketAddr) -> Relay {
        match **cluster {}
    }

    pub(super) async fn other_leader(&self) -> Result<Option<()>, Failure> {
        match *self {}
    }

    pub(super) async fn forward(&self, (): (), _: Request<Incoming>) -> Reply {
        match *self {}
    }
}

pub(super) async fn add(cluster: &Cluster, _: &str, _: &str) -> Result<bool, Error> {
    match *cluster {}
}

pub(super) fn describe(cluster: &Cluster) -> json::Cluster {
    match *cluster {}
}
