//! Accepts connections and speaks HTTP/1.1 on each.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Request, Uri, header};
use axum::response::Response;
use futures_util::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::{App, routes};
use crate::server::tls::Tls;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// For the head of a request, and so also for a connection that sits idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// On every response. The console needs nothing but its own files.
const HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

/// Where a request came from.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub(super) SocketAddr);

pub(super) async fn accept(listener: TcpListener, tls: Option<Tls>, app: Arc<App>) {
    let router = routes::router(&app);
    while let Ok(place) = Arc::clone(&app.slots).acquire_owned().await {
        match listener.accept().await {
            Ok((socket, peer)) => {
                // It fails only if the peer has gone, which the first read will find too.
                drop(socket.set_nodelay(true));
                let (router, tls) = (router.clone(), tls.clone());
                tokio::spawn(async move {
                    serve(socket, tls, peer, router).await;
                    drop(place);
                });
            }
            Err(cause) => {
                tracing::debug!("cannot accept an HTTP connection: {cause}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn serve(socket: TcpStream, tls: Option<Tls>, peer: SocketAddr, router: Router) {
    match tls {
        None => serve_requests(socket, peer, router).await,
        #[cfg(feature = "tls")]
        Some(tls) => {
            let handshake = tokio_rustls::TlsAcceptor::from(tls.config()).accept(socket);
            match tokio::time::timeout(HEAD_TIMEOUT, handshake).await {
                Ok(Ok(stream)) => serve_requests(stream, peer, router).await,
                Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => {
                    tracing::warn!(%peer, "TLS failed: {}", crate::server::tls::explained(&cause));
                }
                _ => tracing::debug!(%peer, "an HTTP connection ended in its TLS handshake"),
            }
        }
    }
}

/// Answers the requests on one stream of bytes.
async fn serve_requests(stream: impl AsyncRead + AsyncWrite + Unpin, peer: SocketAddr, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(Peer(peer));
        if let Some(uri) = normalised(request.uri()) {
            *request.uri_mut() = uri;
        }
        router.call(request).map_ok(|mut response: Response| {
            response.headers_mut().extend(HEADERS.map(|(name, text)| (name, HeaderValue::from_static(text))));
            response
        })
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    if let Err(cause) = http.half_close(true).serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!(%peer, "an HTTP connection ended: {cause}");
    }
}

/// RabbitMQ ignores a slash at the end, and takes an empty name for the default exchange.
fn normalised(uri: &Uri) -> Option<Uri> {
    let mut path: String =
        uri.path().strip_suffix('/').filter(|it| !it.is_empty()).unwrap_or(uri.path()).into();
    if path.starts_with("/api/exchanges/") || path.starts_with("/api/bindings/") {
        path = path.replacen("//", "/amq.default/", 1);
    }
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    (path != uri.path()).then(|| (path + &query).parse().ok()).flatten()
}
