//! Definitions in and out over HTTP.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::header;
use bytes::Bytes;
use serde_json::json;

use crate::engine::topology::Vhost;
use crate::management::call::Call;
use crate::management::definitions::{self, MAX_DEFINITIONS_BYTES};
use crate::management::failure::{Failure, Reply, done, ok};

pub async fn export(call: Call) -> Reply {
    ok(&definitions::export(call.core(), named_vhost(&call)?))
}

/// 204 if everything was honoured, and otherwise 200 with what was not.
pub async fn import(call: Call) -> Reply {
    let vhost = named_vhost(&call)?;
    let text = upload(&call).await?;
    let report = definitions::import(call.core(), &text, vhost.as_deref(), Some(&call.user.name)).await?;
    if report.skipped.is_empty() {
        done()
    } else {
        ok(&json!({ "imported": report.imported, "skipped": report.skipped }))
    }
}

fn named_vhost(call: &Call) -> Result<Option<Arc<Vhost>>, Failure> {
    call.param("vhost").map(|_| call.vhost()).transpose()
}

/// The body, or the part called `file` of a form.
async fn upload(call: &Call) -> Result<Bytes, Failure> {
    let body = call.bytes(MAX_DEFINITIONS_BYTES).await?;
    let kind = call.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let Some(boundary) = kind.and_then(|kind| multer::parse_boundary(kind).ok()) else { return Ok(body) };
    let malformed = |cause: multer::Error| Failure::bad_request(format!("the form is malformed: {cause}"));
    let mut form = multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(body)]), boundary);
    while let Some(part) = form.next_field().await.map_err(malformed)? {
        if part.name() == Some("file") {
            return part.bytes().await.map_err(malformed);
        }
    }
    Err(Failure::bad_request("the form has no part called 'file'"))
}
