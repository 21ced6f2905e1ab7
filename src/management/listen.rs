//! Accepts connections and speaks HTTP/1.1 on each.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderName, HeaderValue, Request, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::{Either, select};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::call::Peer;
use super::clustered::{Cluster, Relay};
use super::failure::Failure;
use super::slots::{Slot, Slots};
use super::socket::{WriteTimeout, linger};
use crate::server::tls::Tls;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// After refusing a larger body the server closes the connection, and does not read on to the next request.
const SMALL_BODY_BYTES: u64 = 8 << 10;
/// For the head of a request, and so also for a connection that sits idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// For a client that reads nothing of its answer.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// For a client to finish sending a body that has been refused.
const LINGER_TIMEOUT: Duration = Duration::from_secs(120);
/// In place of the timeouts for a head and for lingering, on a connection that has no working slot.
const SPARE_TIMEOUT: Duration = Duration::from_secs(1);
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

/// What all connections share.
#[derive(Clone)]
pub(super) struct Acceptor {
    pub(super) router: Router,
    pub(super) slots: Arc<Slots>,
    pub(super) cluster: Option<Arc<Cluster>>,
}

/// One client's connection.
struct Connection {
    peer: SocketAddr,
    router: TowerToHyperService<Router>,
    slots: Arc<Slots>,
    /// The way to the leader, for a client that has come to this node of a cluster by itself.
    relay: Option<Relay>,
    working: OnceLock<Slot>,
    /// Set once it has had an answer.
    served: OnceLock<()>,
    /// Set once a request has had a body.
    may_have_unread: OnceLock<()>,
    _open: Slot,
}

impl Acceptor {
    pub(super) async fn accept(self, listener: TcpListener, tls: Option<Tls>) {
        while let Some(open) = self.slots.open().await {
            match listener.accept().await {
                Ok((socket, peer)) => {
                    // It fails only if the peer has gone, which the first read will find too.
                    drop(socket.set_nodelay(true));
                    let relay = self.cluster.as_ref().map(|cluster| Relay::new(cluster, peer));
                    tokio::spawn(
                        Connection { relay, ..self.connection(peer, open) }.serve(socket, tls.clone()),
                    );
                }
                Err(cause) => {
                    tracing::debug!("cannot accept an HTTP connection: {cause}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Serves a link from a follower as it would the connection of `peer`.
    #[cfg(feature = "cluster")]
    pub(super) async fn serve_relayed(self, link: Box<dyn crate::cluster::Stream>, peer: SocketAddr) {
        if let Some(open) = self.slots.open().await {
            self.connection(peer, open).serve_requests(WriteTimeout::new(link, WRITE_TIMEOUT)).await;
        }
    }

    fn connection(&self, peer: SocketAddr, open: Slot) -> Connection {
        Connection {
            peer,
            router: TowerToHyperService::new(self.router.clone()),
            slots: Arc::clone(&self.slots),
            relay: None,
            working: self.slots.try_work().map(OnceLock::from).unwrap_or_default(),
            served: OnceLock::new(),
            may_have_unread: OnceLock::new(),
            _open: open,
        }
    }
}

impl Connection {
    fn timeout(&self, usual: Duration) -> Duration {
        if self.working.get().is_some() { usual } else { SPARE_TIMEOUT }
    }

    async fn serve(self, socket: TcpStream, tls: Option<Tls>) {
        let socket = WriteTimeout::new(socket, WRITE_TIMEOUT);
        match tls {
            None => self.serve_requests(socket).await,
            #[cfg(feature = "tls")]
            Some(tls) => {
                let (peer, handshake) =
                    (self.peer, tokio_rustls::TlsAcceptor::from(tls.config()).accept(socket));
                match tokio::time::timeout(self.timeout(HEAD_TIMEOUT), handshake).await {
                    Ok(Ok(stream)) => self.serve_requests(stream).await,
                    Ok(Err(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => {
                        tracing::warn!(%peer, "TLS failed: {}", crate::server::tls::explained(&cause));
                    }
                    _ => tracing::debug!(%peer, "an HTTP connection ended in its TLS handshake"),
                }
            }
        }
    }

    async fn serve_requests(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) {
        let ended = {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(self.timeout(HEAD_TIMEOUT));
            http.max_buf_size(MAX_HEAD_BYTES).half_close(true).keep_alive(self.working.get().is_some());
            let service = service_fn(|request| self.answer(request));
            let mut requests = pin!(http.serve_connection(TokioIo::new(&mut stream), service));
            loop {
                match select(requests.as_mut(), pin!(self.slots.shortage.notified())).await {
                    Either::Left((ended, _)) => break ended,
                    Either::Right(_) if self.served.get().is_none() => continue,
                    Either::Right(_) => {}
                }
                requests.as_mut().graceful_shutdown();
            }
        };
        match ended {
            Err(cause) if !cause.is_parse() => {
                tracing::debug!(peer = %self.peer, "an HTTP connection ended: {cause}")
            }
            Ok(()) if self.may_have_unread.get().is_none() => {}
            _ => linger(stream, self.timeout(LINGER_TIMEOUT)).await,
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response, Infallible> {
        let has_body = !request.body().is_end_stream();
        let is_small = request.body().size_hint().upper().is_some_and(|bytes| bytes <= SMALL_BODY_BYTES);
        let mut response = match request.uri().path() == "/health" || self.get_working_slot().await {
            true => self.route(request).await?,
            false => Failure::unavailable("too many HTTP connections are open; try again").into_response(),
        };
        let headers = HEADERS.map(|(name, text)| (name, HeaderValue::from_static(text)));
        response.headers_mut().extend(headers);
        // A refusal, or a route that takes no body, leaves the body unread.
        if has_body {
            self.may_have_unread.get_or_init(|| ());
        }
        if !is_small && !response.status().is_success() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        self.served.get_or_init(|| ());
        Ok(response)
    }

    async fn route(&self, mut request: Request<Incoming>) -> Result<Response, Infallible> {
        // Each node answers for its own health, and has the console's files.
        let needs_broker = ["/api", "/metrics"].iter().any(|start| request.uri().path().starts_with(start));
        if let Some(relay) = self.relay.as_ref().filter(|_| needs_broker)
            && let Some(leader) = relay.other_leader().await.transpose()
        {
            return Ok(match leader {
                Ok(leader) => relay.forward(leader, request).await.into_response(),
                Err(failure) => failure.into_response(),
            });
        }
        request.extensions_mut().insert(Peer(self.peer));
        if let Some(uri) = normalised(request.uri()) {
            *request.uri_mut() = uri;
        }
        self.router.call(request).await
    }

    async fn get_working_slot(&self) -> bool {
        self.working.get().is_some()
            || self.slots.work().await.is_some_and(|slot| self.working.set(slot).is_ok())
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
