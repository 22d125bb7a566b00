//! Accepts HTTP connections within limits, and gives refusals one shape.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use rigboot_delivery::client::{Stream, with_short_socket_path};
use rigboot_formats::Token;
use rigboot_formats::wire::Refusal;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixListener};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 100_000;
const MAX_CONNECTIONS_PER_ADDRESS: usize = 300;
pub const MAX_BODY_BYTES: usize = 256 << 10;
/// Keeps a socket from taking a whole file at once, which would end its turn before it was sent.
const MAX_UNSENT_BYTES: u32 = 64 << 10;
/// For the handshake, for the headers, and again for the body.
pub const REQUEST_TIME: Duration = Duration::from_secs(30);
/// How long a peer may leave sent bytes unread.
const STALL_TIME: Duration = Duration::from_secs(120);

/// Both ends of the connection that carried a request.
#[derive(Clone, Copy)]
pub struct Peer {
    pub remote: Ipv4Addr,
    pub remote_port: u16,
    pub local: Ipv4Addr,
}

#[derive(Debug)]
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn not_found(what: impl std::fmt::Display) -> Self {
        Self(StatusCode::NOT_FOUND, format!("the head knows no {what}"))
    }

    pub fn bad_request(error: anyhow::Error) -> Self {
        Self(StatusCode::BAD_REQUEST, format!("{error:#}"))
    }

    pub fn conflict(error: anyhow::Error) -> Self {
        Self(StatusCode::CONFLICT, format!("{error:#}"))
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(Refusal { error: self.1 })).into_response()
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<Token> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    token.trim().parse().ok().filter(|_| scheme.eq_ignore_ascii_case("bearer"))
}

#[derive(Default)]
struct Tally {
    total: usize,
    by_address: HashMap<Ipv4Addr, usize>,
}

/// One connection's share of the limits, given back on drop.
struct Seat(Arc<Mutex<Tally>>, Ipv4Addr);

impl Seat {
    fn take(shared: &Arc<Mutex<Tally>>, address: Ipv4Addr) -> Option<Self> {
        let mut tally = shared.lock().unwrap_or_else(PoisonError::into_inner);
        if tally.total >= MAX_CONNECTIONS
            || tally.by_address.get(&address) >= Some(&MAX_CONNECTIONS_PER_ADDRESS)
        {
            return None;
        }
        tally.total += 1;
        *tally.by_address.entry(address).or_default() += 1;
        Some(Self(shared.clone(), address))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut tally = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tally.total -= 1;
        if let Some(count @ 2..) = tally.by_address.remove(&self.1) {
            tally.by_address.insert(self.1, count - 1);
        }
    }
}

pub fn listen(
    (local, port): (Ipv4Addr, u16),
    routes: Router,
    tls: Option<TlsAcceptor>,
) -> Result<impl Future<Output = ()>> {
    let address = SocketAddrV4::new(local, port);
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address.into()).with_context(|| {
        format!("cannot listen on {address}; choose another port in rigboot.toml")
    })?;
    let listener = socket.listen(8192)?;
    let routes = routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    Ok(async move {
        let tally = Arc::default();
        loop {
            let Ok((stream, SocketAddr::V4(remote))) = listener.accept().await else {
                // Most likely out of file descriptors, which others will free.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let peer = Peer { remote: *remote.ip(), remote_port: remote.port(), local };
            if let Some(seat) = Seat::take(&tally, peer.remote) {
                let (routes, tls) = (routes.clone(), tls.clone());
                tokio::spawn(async move {
                    let _seat = seat;
                    if let Ok(stream) = prepare(stream, tls).await {
                        converse(stream, routes, Some(peer)).await;
                    }
                });
            }
        }
    })
}

async fn prepare(stream: TcpStream, tls: Option<TlsAcceptor>) -> Result<Box<dyn Stream>> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIME))?;
    SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
    match tls {
        Some(tls) => Ok(Box::new(timeout(REQUEST_TIME, tls.accept(stream)).await??)),
        None => Ok(Box::new(stream)),
    }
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
                    drop(tokio::spawn(converse(Box::new(stream), routes.clone(), None)))
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    })
}

async fn converse(stream: Box<dyn Stream>, routes: Router, peer: Option<Peer>) {
    let service = hyper::service::service_fn(move |mut request: Request<_>| {
        if let Some(peer) = peer {
            request.extensions_mut().insert(peer);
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
    // A client that hangs up is no news.
    let _ = connection.with_upgrades().await;
}
