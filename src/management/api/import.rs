//! The import of definitions over HTTP.

use std::convert::Infallible;

use axum::http::{StatusCode, header};
use bytes::Bytes;

use crate::management::call::Call;
use crate::management::definitions::{Import, MAX_DEFINITIONS_BYTES, Outcome};
use crate::management::failure::{Failure, Reply, done, ok, with_status};
use crate::management::raw::{MAX_TREE_TEXT_BYTES, TREE_FACTOR};

/// 204 if everything was honoured and nobody gained a right, and otherwise the report.
pub async fn import(call: Call) -> Reply {
    let vhost = call.param("vhost").map(|_| call.vhost()).transpose()?;
    let import = Import {
        core: call.core(),
        only: vhost.as_deref(),
        importer: call.stored_user(),
        dry_run: call.query_flag("dry_run")? | call.query_flag("dry-run")?,
        strict: call.query_flag("strict")?,
    };
    match import.run(&upload(&call).await?).await? {
        Outcome::Done(report)
            if !report.dry_run && report.skipped.is_empty() && report.widened.is_empty() =>
        {
            done()
        }
        Outcome::Done(report) => ok(&report),
        Outcome::Failed(failure) => Ok(with_status(StatusCode::BAD_REQUEST, &failure)),
    }
}

/// The body, or the part called `file` of a form.
async fn upload(call: &Call) -> Result<Bytes, Failure> {
    // The text, a decoded or unpacked copy of it, and one batch of items as trees.
    let need = |length: usize| 2 * length + length.min(MAX_TREE_TEXT_BYTES / 4) * TREE_FACTOR;
    let max_bytes = MAX_DEFINITIONS_BYTES.min(call.app.budget.total_bytes().saturating_mul(2));
    let body = Bytes::from(call.bytes(max_bytes, need).await?);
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
