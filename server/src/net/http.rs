//! Accepts HTTP connections within limits, and gives refusals one shape.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use rigboot_delivery::client::{Stream, with_short_socket_path};
use rigboot_formats::wire::Refusal;
use rigboot_formats::{Hash, Token};
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixListener};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 100_000;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 300;
pub const MAX_BODY_BYTES: usize = 256 << 10;
/// Without this limit a socket takes a whole file at once, and admission control counts the file
/// as sent.
const MAX_UNSENT_BYTES: u32 = 64 << 10;
/// The handshake, the headers and the body each get this long.
pub const REQUEST_TIME: Duration = Duration::from_secs(30);
/// A client may leave sent bytes unread for this long.
const STALL_TIME: Duration = Duration::from_secs(120);

/// Both ends of the connection that carried a request.
#[derive(Clone, Copy)]
pub struct Endpoints {
    pub remote: Ipv4Addr,
    pub remote_port: u16,
    pub local: Ipv4Addr,
}

#[derive(Debug)]
pub struct HttpError(pub StatusCode, pub String);

impl HttpError {
    pub fn not_found(what: impl std::fmt::Display) -> Self {
        Self(StatusCode::NOT_FOUND, format!("the head knows no {what}"))
    }

    pub fn no_such_file(hash: Hash) -> Self {
        Self::not_found(format!("file {}", hash.short()))
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self(StatusCode::FORBIDDEN, message.into())
    }

    pub fn bad_request(error: anyhow::Error) -> Self {
        Self(StatusCode::BAD_REQUEST, format!("{error:#}"))
    }

    pub fn conflict(error: anyhow::Error) -> Self {
        Self(StatusCode::CONFLICT, format!("{error:#}"))
    }
}

impl From<anyhow::Error> for HttpError {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, Json(Refusal { error: self.1 })).into_response()
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<Token> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    token.trim().parse().ok().filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

#[derive(Default)]
struct ConnectionCounts {
    total: usize,
    by_address: HashMap<Ipv4Addr, usize>,
}

/// One connection's share of the limits, given back on drop.
struct ConnectionPermit(Arc<Mutex<ConnectionCounts>>, Ipv4Addr);

impl ConnectionPermit {
    fn take(shared: &Arc<Mutex<ConnectionCounts>>, address: Ipv4Addr) -> Option<Self> {
        let mut counts = shared.lock();
        if counts.total >= MAX_CONNECTIONS
            || counts.by_address.get(&address) >= Some(&MAX_CONNECTIONS_PER_ADDRESS)
        {
            return None;
        }
        counts.total += 1;
        *counts.by_address.entry(address).or_default() += 1;
        Some(Self(shared.clone(), address))
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.0.lock();
        counts.total -= 1;
        if let Some(count @ 2..) = counts.by_address.remove(&self.1) {
            counts.by_address.insert(self.1, count - 1);
        }
    }
}

pub fn listen(
    address: (Ipv4Addr, u16),
    routes: Router,
    tls: Option<TlsAcceptor>,
) -> Result<impl Future<Output = ()>> {
    let routes = with_body_limit(routes);
    accept_all(address, move |stream, ends| {
        let routes = routes.clone();
        let tls = tls.clone();
        async move {
            let stream: Box<dyn Stream> = match tls {
                Some(tls) => Box::new(timeout(REQUEST_TIME, tls.accept(stream)).await??),
                None => Box::new(stream),
            };
            serve_connection(stream, routes, Some(ends)).await;
            Ok(())
        }
    })
}

pub fn with_body_limit(routes: Router) -> Router {
    routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// Runs `serve` as a task of its own for each connection that is within the limits.
pub fn accept_all<F: Future<Output = Result<()>> + Send + 'static>(
    (local, port): (Ipv4Addr, u16),
    serve: impl Fn(TcpStream, Endpoints) -> F,
) -> Result<impl Future<Output = ()>> {
    let address = SocketAddrV4::new(local, port);
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address.into()).with_context(|| {
        format!("cannot listen on {address}; choose another port in rigboot.toml")
    })?;
    let listener = socket.listen(8192)?;
    Ok(async move {
        let counts = Arc::default();
        loop {
            let Ok((stream, SocketAddr::V4(remote))) = listener.accept().await else {
                // The head is most likely out of file descriptors, which others will free.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let ends = Endpoints { remote: *remote.ip(), remote_port: remote.port(), local };
            if let Some(permit) = ConnectionPermit::take(&counts, ends.remote)
                && set_options(&stream).is_ok()
            {
                let serving = Box::pin(serve(stream, ends));
                tokio::spawn(async move {
                    let _permit = permit;
                    // A failed handshake is not worth a log line.
                    let _ = serving.await;
                });
            }
        }
    })
}

fn set_options(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_user_timeout(Some(STALL_TIME))?;
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)
}

/// The socket lies in a directory that only the head's user can enter.
pub fn listen_unix(path: &Path, routes: Router) -> Result<impl Future<Output = ()> + use<>> {
    let _ = fs::remove_file(path);
    let listener = with_short_socket_path(path, |path| UnixListener::bind(path))
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(serve_connection(Box::new(stream), routes.clone(), None));
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    })
}

pub async fn serve_connection(stream: Box<dyn Stream>, routes: Router, ends: Option<Endpoints>) {
    let service = hyper::service::service_fn(move |mut request: Request<_>| {
        if let Some(ends) = ends {
            request.extensions_mut().insert(ends);
        }
        let answer = timeout(REQUEST_TIME, routes.clone().oneshot(request));
        async { answer.await.unwrap_or_else(|_| Ok(StatusCode::REQUEST_TIMEOUT.into_response())) }
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME)
        .max_buf_size(64 << 10)
        // Some builds of GRUB match `Content-Length` by case, and load an empty file otherwise.
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    // A client that hangs up is not worth a log line.
    let _ = connection.with_upgrades().await;
}
