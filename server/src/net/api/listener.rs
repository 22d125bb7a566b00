//! The TCP port of the API and the dashboard. It speaks TLS, and plain HTTP only on loopback.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::header::{AUTHORIZATION, CONNECTION};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::certificate::ApiCertificate;
use crate::net::http::{self, Endpoints, HttpError, REQUEST_TIME};
use crate::state::faults::{FaultKind, HeadFaults};

/// A TLS client's first byte is this record type. No HTTP method starts with it.
const TLS_HANDSHAKE: u8 = 22;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Nodes boot without this port, so the head goes on while it cannot have the port or its address.
pub fn listen(
    address: SocketAddrV4,
    routes: Router,
    certificate: Arc<ApiCertificate>,
    faults: Arc<HeadFaults>,
) -> impl Future<Output = ()> {
    let try_to_open = move || {
        let opened = open(address, routes.clone(), certificate.clone());
        faults.set(FaultKind::ApiPort, opened.as_ref().err().map(|error| format!("{error:#}")));
        opened.ok()
    };
    let mut opened = try_to_open();
    async move {
        loop {
            match opened {
                Some(listener) => return listener.await,
                None => sleep(RETRY_PAUSE).await,
            }
            opened = try_to_open();
        }
    }
}

fn open(
    address: SocketAddrV4,
    routes: Router,
    certificate: Arc<ApiCertificate>,
) -> Result<impl Future<Output = ()>> {
    // This makes the head's own certificate, or reports a faulty one, before anyone connects.
    certificate.current();
    let routes = http::with_body_limit(routes);
    let refusal = Router::new().fallback(refuse_plain_http);
    let listener = http::accept_all((*address.ip(), address.port()), move |stream, ends| {
        serve(stream, ends, routes.clone(), refusal.clone(), certificate.clone())
    });
    let listener = listener.context("the dashboard is closed until api.listen can be opened")?;
    let scheme = if address.ip().is_loopback() { "http" } else { "https" };
    info!("the dashboard is at {scheme}://{address}; `rigboot token create` lets you in");
    Ok(listener)
}

async fn serve(
    stream: TcpStream,
    ends: Endpoints,
    routes: Router,
    refusal: Router,
    certificate: Arc<ApiCertificate>,
) -> Result<()> {
    let mut first = [0];
    timeout(REQUEST_TIME, stream.peek(&mut first)).await??;
    if first == [TLS_HANDSHAKE] {
        let acceptor = certificate.current().context("there is no certificate")?.acceptor;
        let stream = timeout(REQUEST_TIME, acceptor.accept(stream)).await??;
        http::serve_connection(Box::new(stream), routes, Some(ends)).await;
    } else {
        // A firewall can forward another machine's connection to a loopback address.
        let is_local = stream.local_addr()?.ip().is_loopback() && ends.remote.is_loopback();
        let routes = if is_local { routes } else { refusal };
        http::serve_connection(Box::new(stream), routes, Some(ends)).await;
    }
    Ok(())
}

/// A redirect would let a client go on sending its token in clear, and nobody would notice.
async fn refuse_plain_http(headers: HeaderMap) -> impl IntoResponse {
    let mut message = "this address speaks TLS; use https:// in place of http://".to_owned();
    if headers.contains_key(AUTHORIZATION) {
        message += ", and replace your token, which has crossed the network unencrypted";
    }
    ([(CONNECTION, "close")], HttpError(StatusCode::BAD_REQUEST, message))
}
