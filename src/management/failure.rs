//! Responses, and for a request that failed, RabbitMQ's status and body.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::json;
use crate::error::{Error, ErrorKind};

/// What a handler gives.
pub(super) type Reply = Result<Response, Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    status: StatusCode,
    error: &'static str,
    reason: String,
    asks_for_login: bool,
}

/// 200, with a short body.
pub(super) fn ok(body: &impl Serialize) -> Reply {
    Ok(with_status(StatusCode::OK, body))
}

/// 201 for something new, and otherwise 204.
pub(super) fn stored(is_new: bool) -> Reply {
    Ok(if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT }.into_response())
}

/// 204.
pub(super) fn done() -> Reply {
    stored(false)
}

/// A response with a short body.
pub(super) fn with_status(status: StatusCode, body: &impl Serialize) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], to_json(body)).into_response()
}

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the API's types have only string keys")
}

impl Failure {
    pub(super) fn new(status: StatusCode, error: &'static str, reason: impl Into<String>) -> Failure {
        Failure { status, error, reason: reason.into(), asks_for_login: false }
    }

    pub(super) fn bad_request(reason: impl Into<String>) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    /// What the path names is not there.
    pub(super) fn missing() -> Failure {
        Failure::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    /// The login is missing or wrong. With `asks_for_login`, a browser shows its own dialogue.
    pub(super) fn no_login(reason: impl Into<String>, asks_for_login: bool) -> Failure {
        Failure { asks_for_login, ..Failure::new(StatusCode::UNAUTHORIZED, "not_authorized", reason) }
    }

    /// The login is good, but may not do this. RabbitMQ spells the two errors differently.
    pub(super) fn no_right(reason: impl Into<String>) -> Failure {
        Failure::new(StatusCode::UNAUTHORIZED, "not_authorised", reason)
    }

    pub(super) fn unavailable(reason: impl Into<String>) -> Failure {
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason)
    }

    pub(super) fn into_body(self) -> json::Failure {
        json::Failure { error: self.error.into(), reason: self.reason }
    }

    pub(super) fn internal(reason: impl Into<String>) -> Failure {
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_server_error", reason)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let reason = error.to_string();
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::Deleted => {
                Failure::new(StatusCode::NOT_FOUND, "not_found", reason)
            }
            ErrorKind::AccessRefused => Failure::no_right(reason),
            ErrorKind::InvalidInput
            | ErrorKind::Conflict
            | ErrorKind::Locked
            | ErrorKind::TagInUse
            | ErrorKind::Drained
            | ErrorKind::QueueFull
            | ErrorKind::Unsupported => Failure::bad_request(reason),
            ErrorKind::ResourceLimit | ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Closed => {
                Failure::unavailable(reason)
            }
            _ => Failure::internal(reason),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge =
            self.asks_for_login.then_some([(header::WWW_AUTHENTICATE, "Basic realm=\"Leveret\"")]);
        (challenge, with_status(self.status, &self.into_body())).into_response()
    }
}

/// For looking up what the path names.
pub(super) trait OrMissing<T> {
    fn or_missing(self) -> Result<T, Failure>;
}

impl<T> OrMissing<T> for Result<T, Error> {
    fn or_missing(self) -> Result<T, Failure> {
        self.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::Deleted => Failure::missing(),
            _ => error.into(),
        })
    }
}

impl<T> OrMissing<T> for Option<T> {
    fn or_missing(self) -> Result<T, Failure> {
        self.ok_or_else(Failure::missing)
    }
}
