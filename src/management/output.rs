//! Writes an answer of any length in bounded memory.
//!
//! A short answer goes out whole, with its length. A longer one goes out in chunks, and its handler
//! waits while the client is not reading. If the handler then fails, the connection is cut, so that the
//! client cannot take a part of the answer for all of it.

use std::io;
use std::sync::Mutex;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::failure::{Failure, Reply, to_json};
use crate::sync::lock;

const CHUNK_BYTES: usize = 32 << 10;

/// Hands one response from a handler's task to its connection.
pub(super) struct Responder(Mutex<Option<oneshot::Sender<Response>>>);

pub(super) struct Output<'a> {
    responder: &'a Responder,
    content_type: &'static str,
    buffer: Vec<u8>,
    /// Set once the head has gone out. `None` in the channel marks the end.
    chunks: Option<mpsc::Sender<Option<Bytes>>>,
}

impl Responder {
    pub(super) fn new() -> (Responder, oneshot::Receiver<Response>) {
        let (sender, receiver) = oneshot::channel();
        (Responder(Mutex::new(Some(sender))), receiver)
    }

    /// Only the first response is sent.
    pub(super) fn send(&self, response: Response) {
        if let Some(sender) = lock(&self.0).take() {
            drop(sender.send(response));
        }
    }
}

impl<'a> Output<'a> {
    pub(super) fn new(responder: &'a Responder, content_type: &'static str) -> Output<'a> {
        Output { responder, content_type, buffer: Vec::new(), chunks: None }
    }

    /// Fails if the client has gone.
    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        for piece in bytes.chunks(CHUNK_BYTES) {
            if self.buffer.len() + piece.len() > CHUNK_BYTES {
                self.flush().await?;
            }
            self.buffer.extend_from_slice(piece);
        }
        Ok(())
    }

    /// Writes one element of a JSON list, after a comma unless `written` is zero, and counts it there.
    pub(super) async fn element(&mut self, written: &mut usize, item: impl Serialize) -> Result<(), Failure> {
        let text = to_json(&item);
        drop(item);
        if *written > 0 {
            self.write(b",").await?;
        }
        *written += 1;
        self.write(&text).await
    }

    /// Sends a line at once.
    pub(super) async fn write_line(&mut self, line: &[u8]) -> Result<(), Failure> {
        self.write(&[line, b"\n"].concat()).await?;
        self.flush().await
    }

    /// Ends an answer of whole lines with `failure`. Once a line has gone out, so has the status, and it is the last line.
    pub(super) async fn fail(mut self, failure: Failure) -> Reply {
        if self.chunks.is_none() {
            return Err(failure);
        }
        self.write(&to_json(&failure.into_body())).await?;
        self.finish().await
    }

    async fn flush(&mut self) -> Result<(), Failure> {
        let chunk = std::mem::take(&mut self.buffer).into();
        self.send(Some(chunk)).await
    }

    async fn send(&mut self, chunk: Option<Bytes>) -> Result<(), Failure> {
        let chunks = self.chunks.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::channel(1);
            let head = [(header::CONTENT_TYPE, self.content_type)];
            self.responder.send((head, body_of(receiver)).into_response());
            sender
        });
        chunks.send(chunk).await.map_err(|_| Failure::unavailable("the client has gone"))
    }

    /// Ends the answer. After chunks the returned response is a placeholder, which is never sent.
    pub(super) async fn finish(mut self) -> Reply {
        if self.chunks.is_some() {
            self.flush().await?;
            self.send(None).await?;
        }
        Ok(([(header::CONTENT_TYPE, self.content_type)], self.buffer).into_response())
    }
}

fn body_of(mut chunks: mpsc::Receiver<Option<Bytes>>) -> Body {
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|received| match received {
            Some(chunk) => chunk.map(Ok),
            None => Some(Err(io::Error::other("the handler stopped before the end of its answer"))),
        })
    }))
}
