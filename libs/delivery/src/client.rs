//! The HTTP client of the init, the agent and the command line. It resolves no host names.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HOST, UPGRADE};
use hyper::http::request;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{Credentials, Refusal};
use rigboot_formats::{Hash, Token};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::pinned_tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// This is long enough for a link that a whole rack shares.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_JSON_BYTES: usize = 64 << 20;

/// A node without a token calls from one of these ports, which shows that the caller is root on the
/// node.
pub const ROOT_PORTS: std::ops::Range<u16> = 600..1024;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone)]
pub enum Endpoint {
    Plain(SocketAddr),
    Pinned { address: SocketAddr, pin: Hash, token: Option<Token> },
    Unix(PathBuf),
}

/// The server answered with an error status.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub status: StatusCode,
    pub message: String,
}

/// Calls `open` with a short name for `path`, since a socket's name is limited to 107 bytes.
pub fn with_short_socket_path<T>(
    path: &Path,
    open: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let directory = File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    open(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
}

impl Endpoint {
    pub async fn connect(&self) -> Result<Box<dyn Stream>> {
        let tcp = async |address: SocketAddr| -> Result<TcpStream> {
            let socket = TcpSocket::new_v4()?;
            if let Self::Pinned { token: None, .. } = self {
                socket.set_reuseaddr(true)?;
                socket.bind((Ipv4Addr::UNSPECIFIED, fastrand::u16(ROOT_PORTS)).into())?;
            }
            let stream = socket.connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(stream)
        };
        let open = async || -> Result<Box<dyn Stream>> {
            Ok(match self {
                Self::Plain(address) => Box::new(tcp(*address).await?) as Box<dyn Stream>,
                Self::Pinned { address, pin, .. } => {
                    let tls = TlsConnector::from(Arc::new(pinned_tls::client_config(*pin)?));
                    Box::new(tls.connect(address.ip().into(), tcp(*address).await?).await?)
                }
                Self::Unix(path) => {
                    let stream = with_short_socket_path(path, |path| {
                        std::os::unix::net::UnixStream::connect(path)
                    })?;
                    stream.set_nonblocking(true)?;
                    Box::new(UnixStream::from_std(stream)?)
                }
            })
        };
        (timeout(CONNECT_TIMEOUT, open()).await.context("no answer").flatten())
            .with_context(|| format!("cannot reach the head at {self}"))
    }

    pub fn request(&self, method: Method, path: &str) -> request::Builder {
        let request = Request::builder().method(method).uri(path).header(HOST, "rigboot");
        match self {
            Self::Pinned { token: Some(token), .. } => {
                request.header(AUTHORIZATION, format!("Bearer {token}"))
            }
            _ => request,
        }
    }

    /// Sends one request on a connection of its own. An error status becomes [`Refused`].
    pub async fn send(
        &self,
        request: request::Builder,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        let request = request.body(Full::new(Bytes::from(body)))?;
        let response = timeout(STALL_TIMEOUT, sender.send_request(request))
            .await
            .with_context(|| format!("the head at {self} does not answer"))??;
        let status = response.status();
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(response);
        }
        let refusal: Result<Refusal> = read_json(response).await;
        let message = refusal.map_or_else(|_| format!("the head answered {status}"), |r| r.error);
        Err(Refused { status, message: printable(&message, 2000) }.into())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read_json(self.send(self.request(Method::GET, path), Vec::new()).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let request = self.request(Method::POST, path).header(CONTENT_TYPE, "application/json");
        read_json(self.send(request, serde_json::to_vec(body)?).await?).await
    }

    /// Turns a request into a stream of raw bytes in both directions.
    pub async fn upgrade(&self, path: &str, protocol: &str) -> Result<impl Stream + use<>> {
        let request =
            self.request(Method::GET, path).header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        Ok(TokioIo::new(hyper::upgrade::on(self.send(request, Vec::new()).await?).await?))
    }
}

impl From<Credentials> for Endpoint {
    fn from(credentials: Credentials) -> Self {
        Self::Pinned {
            address: credentials.head,
            pin: credentials.tls_pin,
            token: Some(credentials.token),
        }
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Plain(address) | Self::Pinned { address, .. } => address.fmt(out),
            Self::Unix(path) => path.display().fmt(out),
        }
    }
}

async fn read_json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body = timeout(STALL_TIMEOUT, Limited::new(response.into_body(), MAX_JSON_BYTES).collect())
        .await
        .context("the answer stalled")?
        .map_err(anyhow::Error::from_boxed)?;
    serde_json::from_slice(&body.to_bytes()).context("the answer cannot be read")
}

/// Finds this machine's address that faces the head.
pub fn address_towards(head: impl Into<SocketAddr>) -> Result<Ipv4Addr> {
    let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(head.into()).context("there is no route to the head")?;
    let SocketAddr::V4(local) = socket.local_addr()? else { bail!("there is no IPv4 address") };
    Ok(*local.ip())
}
