//! Serves the shelf to other nodes, and tells the head what is on it.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::net::{SocketAddrV4, TcpListener};
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, sockopt};
use rigboot_formats::peers::{self, HOLDINGS_PATH, HOLDINGS_PERIOD, Holdings};
use rigboot_formats::{Hash, wire};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::keeper::Keeper;
use super::{Shelf, Tree};
use crate::client::{Endpoint, STALL_TIMEOUT};
use crate::ranges;

/// The head sends two nodes at a time.
const MAX_CONNECTIONS: usize = 32;
/// A reader keeps its blob in RAM, even past the blob's time. One that is cut off resumes.
const CONNECTION_TIME: Duration = Duration::from_secs(600);
const SILENCE_TIME: Duration = Duration::from_secs(15);
const CHUNK_BYTES: u64 = 4 * Tree::PIECE_BYTES as u64;
/// Timers are coarse, so a pause that ran over is made up for, up to this.
const BURST_TIME: Duration = Duration::from_millis(20);
const TIDY_PERIOD: Duration = Duration::from_secs(1);

type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Clone, Copy)]
pub struct UploadLimit {
    pub mbit: NonZeroU32,
    /// It holds once the relay has run for this long.
    pub after: Duration,
}

impl UploadLimit {
    pub const NONE: Self = Self { mbit: NonZeroU32::MAX, after: Duration::MAX };
}

pub struct Relay {
    id: u64,
    listener: TcpListener,
    bell: UnixDatagram,
}

struct Service {
    shelf: Shelf,
    growth: watch::Sender<()>,
    /// Says that an answer waits for growth.
    hunger: Notify,
    limit: UploadLimit,
    started: Instant,
    /// When the upload limit lets the next chunk go.
    next_chunk: Mutex<Instant>,
}

impl Relay {
    /// Takes over the port and the shelf. An earlier relay finishes its transfers, and ends.
    pub fn open(shelf: &Shelf, address: SocketAddrV4) -> Result<Self> {
        let listen = || -> io::Result<TcpListener> {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let listener = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None)?;
            socket::setsockopt(&listener, sockopt::ReusePort, &true)?;
            socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
            // Connections inherit these.
            socket::setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
            let silence_ms = SILENCE_TIME.as_millis() as u32;
            socket::setsockopt(&listener, sockopt::TcpUserTimeout, &silence_ms)?;
            socket::bind(listener.as_raw_fd(), &SockaddrIn::from(address))?;
            socket::listen(&listener, Backlog::MAXCONN)?;
            Ok(listener.into())
        };
        let listener = listen().with_context(|| format!("cannot listen on {address}"))?;
        let id = fastrand::u64(..);
        let bell = shelf.claim(id)?;
        bell.set_nonblocking(true)?;
        Ok(Self { id, listener, bell })
    }

    /// Returns when a newer relay has taken over. It needs no rights beyond the shelf, which may
    /// have become the process's root since [`Self::open`].
    pub async fn run(
        self,
        shelf: Shelf,
        head: Endpoint,
        limit: UploadLimit,
        memory_bytes: u64,
    ) -> Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let bell = tokio::net::UnixDatagram::from_std(self.bell)?;
        let port = listener.local_addr()?.port();
        let service = Arc::new(Service {
            shelf: shelf.clone(),
            growth: watch::Sender::new(()),
            hunger: Notify::new(),
            limit,
            started: Instant::now(),
            next_chunk: Mutex::new(Instant::now()),
        });
        let (mut connections, removal) = (JoinSet::new(), Notify::new());
        let accept = async {
            loop {
                let accepted = listener.accept().await;
                while connections.try_join_next().is_some() {}
                match accepted {
                    Ok(_) if connections.len() >= MAX_CONNECTIONS => {}
                    Ok((stream, _)) => drop(connections.spawn(service.clone().converse(stream))),
                    Err(_) => sleep(TIDY_PERIOD).await,
                }
            }
        };
        let listen_to_bell = async {
            loop {
                // Unheard, the bell fills up, and the fetch no longer wakes us for each piece.
                service.hunger.notified().await;
                let _ = bell.recv(&mut [0]).await;
                service.growth.send_replace(());
            }
        };
        let tidy = async {
            let mut keeper = Keeper::new(memory_bytes);
            while !shelf.is_claimed_by_other_than(self.id) {
                let spare =
                    shelf.whole_blobs().into_iter().filter(|blob| !shelf.is_pinned(blob.hash));
                for hash in keeper.surplus(spare, std::time::Instant::now()) {
                    shelf.remove(hash);
                    removal.notify_one();
                }
                sleep(TIDY_PERIOD).await;
            }
        };
        let announce = async {
            loop {
                let blobs = shelf.whole_blobs().iter().map(|blob| blob.hash).collect();
                let holdings = Holdings { port, blobs };
                let _ = timeout(SILENCE_TIME, head.post::<()>(HOLDINGS_PATH, &holdings)).await;
                let pause = HOLDINGS_PERIOD.mul_f64(1.0 - fastrand::f64() / 4.0);
                let _ = timeout(pause, removal.notified()).await;
            }
        };
        tokio::select! {
            () = tidy => {}
            () = accept => {}
            () = listen_to_bell => {}
            () = announce => {}
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
        Ok(())
    }
}

impl Service {
    async fn converse(self: Arc<Self>, stream: TcpStream) {
        let answer = hyper::service::service_fn(|request| {
            let service = self.clone();
            async move {
                Ok::<_, Infallible>(service.answer(request).await.unwrap_or_else(|| {
                    let mut refusal = Response::new(Body::default());
                    *refusal.status_mut() = StatusCode::NOT_FOUND;
                    refusal
                }))
            }
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(SILENCE_TIME)
            .max_buf_size(64 << 10)
            .serve_connection(TokioIo::new(stream), answer);
        let _ = timeout(CONNECTION_TIME, connection).await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Option<Response<Body>> {
        [Method::GET, Method::HEAD].contains(request.method()).then_some(())?;
        let path = request.uri().path();
        let hash: Hash = path.rsplit('/').next()?.parse().ok()?;
        let file = File::open(self.shelf.blob_path(hash)).ok()?;
        let size = self.wait_for(|| self.shelf.size_of(hash)).await?;
        if path == peers::tree_path(hash) {
            let tree = fs::read(self.shelf.tree_path(hash)).ok()?;
            self.pace(tree.len()).await;
            let body = Full::from(tree).map_err(|never| match never {});
            return Some(Response::new(body.boxed_unsync()));
        }
        (path == wire::blob_path(hash)).then_some(())?;
        Some(ranges::answer(size, request.headers()).map(|part| {
            let chunks = stream::try_unfold((self, file, part), async |(service, file, part)| {
                if part.is_empty() {
                    return Ok(None);
                }
                let chunk = service.next_chunk(&file, &part).await?;
                let rest = part.start + chunk.len() as u64..part.end;
                Ok(Some((Frame::data(chunk), (service, file, rest))))
            });
            StreamBody::new(chunks).boxed_unsync()
        }))
    }

    async fn next_chunk(&self, file: &File, part: &Range<u64>) -> io::Result<Bytes> {
        let arrived = || Some(file.metadata().ok()?.len()).filter(|&length| length > part.start);
        let end = self.wait_for(arrived).await.ok_or(io::ErrorKind::TimedOut)?.min(part.end);
        let mut chunk = vec![0; CHUNK_BYTES.min(end - part.start) as usize];
        file.read_exact_at(&mut chunk, part.start)?;
        self.pace(chunk.len()).await;
        Ok(chunk.into())
    }

    /// Looks again whenever the shelf grows, until it has stalled.
    async fn wait_for<T>(&self, look: impl Fn() -> Option<T>) -> Option<T> {
        let mut growth = self.growth.subscribe();
        loop {
            if let found @ Some(_) = look() {
                return found;
            }
            self.hunger.notify_one();
            timeout(STALL_TIMEOUT, growth.changed()).await.ok()?.ok()?;
        }
    }

    async fn pace(&self, bytes: usize) {
        let UploadLimit { mbit, after } = self.limit;
        if self.started.elapsed() < after {
            return;
        }
        let due = {
            let mut next = self.next_chunk.lock().unwrap_or_else(PoisonError::into_inner);
            let due = (*next + BURST_TIME).max(Instant::now()) - BURST_TIME;
            *next = due + Duration::from_micros(8 * bytes as u64) / mbit.get();
            due
        };
        if due > Instant::now() {
            sleep_until(due).await;
        }
    }
}
