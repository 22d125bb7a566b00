//! Serves the blob cache to other nodes, and tells the head which blobs it holds.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::net::{SocketAddrV4, TcpListener};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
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
use parking_lot::Mutex;
use rigboot_formats::peers::{self, HOLDINGS_PATH, HOLDINGS_PERIOD, Holdings};
use rigboot_formats::{Hash, wire};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::eviction::EvictionPolicy;
use super::pacing::{Pacer, UploadLimit};
use super::{BlobCache, HashTree};
use crate::client::{Endpoint, STALL_TIMEOUT};
use crate::ranges;

/// The head sends only two nodes to a relay at a time, so this limit is generous.
const MAX_CONNECTIONS: usize = 32;
/// An open connection keeps its blob in RAM even after eviction, so connections are limited in
/// time. A node that is cut off resumes.
const CONNECTION_TIME: Duration = Duration::from_secs(600);
const SILENCE_TIME: Duration = Duration::from_secs(15);
const CHUNK_BYTES: u64 = 4 * HashTree::PIECE_BYTES as u64;
const EVICTION_PERIOD: Duration = Duration::from_secs(1);

type Body = UnsyncBoxBody<Bytes, io::Error>;

pub struct Relay {
    id: u64,
    listener: TcpListener,
    growth_socket: UnixDatagram,
}

struct RelayService {
    cache: BlobCache,
    growth: watch::Sender<()>,
    /// This is notified when a response waits for a file to grow.
    response_waits: Notify,
    pacer: Mutex<Pacer>,
}

impl Relay {
    /// Takes over the port and the cache. An earlier relay finishes its transfers, and ends.
    pub fn open(cache: &BlobCache, address: SocketAddrV4) -> Result<Self> {
        let listen = || -> io::Result<TcpListener> {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let listener = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None)?;
            socket::setsockopt(&listener, sockopt::ReusePort, &true)?;
            socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
            // Accepted connections inherit these options.
            socket::setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
            let silence_ms = SILENCE_TIME.as_millis() as u32;
            socket::setsockopt(&listener, sockopt::TcpUserTimeout, &silence_ms)?;
            socket::bind(listener.as_raw_fd(), &SockaddrIn::from(address))?;
            socket::listen(&listener, Backlog::MAXCONN)?;
            Ok(listener.into())
        };
        let listener = listen().with_context(|| format!("cannot listen on {address}"))?;
        let id = fastrand::u64(..);
        let growth_socket = cache.claim(id)?;
        growth_socket.set_nonblocking(true)?;
        Ok(Self { id, listener, growth_socket })
    }

    /// Returns when a newer relay has taken over. This needs access to nothing but the cache, which
    /// may have become the process's root since [`Self::open`].
    pub async fn run(
        self,
        cache: BlobCache,
        head: Endpoint,
        limit: UploadLimit,
        memory_bytes: u64,
    ) -> Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let growth_socket = tokio::net::UnixDatagram::from_std(self.growth_socket)?;
        let port = listener.local_addr()?.port();
        let service = Arc::new(RelayService::new(cache.clone(), limit));
        let mut connections = JoinSet::new();
        let removal = Notify::new();
        let accept = async {
            loop {
                let accepted = listener.accept().await;
                while connections.try_join_next().is_some() {}
                match accepted {
                    Ok(_) if connections.len() >= MAX_CONNECTIONS => {}
                    Ok((stream, _)) => {
                        connections.spawn(service.clone().serve_connection(stream));
                    }
                    Err(_) => sleep(EVICTION_PERIOD).await,
                }
            }
        };
        let watch_growth = async {
            loop {
                // While no response waits, the socket is left to fill up, so that the fetcher does
                // not wake the relay for each piece.
                service.response_waits.notified().await;
                let _ = growth_socket.recv(&mut [0]).await;
                service.growth.send_replace(());
            }
        };
        let evict = async {
            let mut eviction = EvictionPolicy::new(memory_bytes);
            while !cache.is_claimed_by_other_than(self.id) {
                let unpinned =
                    cache.whole_blobs().into_iter().filter(|blob| !cache.is_pinned(blob.hash));
                for hash in eviction.evictions(unpinned, std::time::Instant::now()) {
                    cache.remove(hash);
                    removal.notify_one();
                }
                sleep(EVICTION_PERIOD).await;
            }
        };
        let announce = async {
            loop {
                let blobs = cache.whole_blobs().iter().map(|blob| blob.hash).collect();
                let holdings = Holdings { port, blobs };
                let _ = timeout(SILENCE_TIME, head.post::<()>(HOLDINGS_PATH, &holdings)).await;
                let pause = HOLDINGS_PERIOD.mul_f64(1.0 - fastrand::f64() / 4.0);
                let _ = timeout(pause, removal.notified()).await;
            }
        };
        tokio::select! {
            () = evict => {}
            () = accept => {}
            () = watch_growth => {}
            () = announce => {}
        }
        drop(listener);
        while connections.join_next().await.is_some() {}
        Ok(())
    }
}

impl RelayService {
    fn new(cache: BlobCache, limit: UploadLimit) -> Self {
        Self {
            cache,
            growth: watch::Sender::new(()),
            response_waits: Notify::new(),
            pacer: Mutex::new(Pacer::new(limit, Instant::now())),
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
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
        let file = File::open(self.cache.blob_path(hash)).ok()?;
        let size = self.wait_for(|| self.cache.size_of(hash)).await?;
        if path == peers::tree_path(hash) {
            let tree = fs::read(self.cache.tree_path(hash)).ok()?;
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

    /// Calls `look` again whenever a file in the cache grows, and gives up when none does.
    async fn wait_for<T>(&self, look: impl Fn() -> Option<T>) -> Option<T> {
        let mut growth = self.growth.subscribe();
        loop {
            if let found @ Some(_) = look() {
                return found;
            }
            self.response_waits.notify_one();
            timeout(STALL_TIMEOUT, growth.changed()).await.ok()?.ok()?;
        }
    }

    async fn pace(&self, bytes: usize) {
        let due = self.pacer.lock().reserve(bytes, Instant::now());
        if due > Instant::now() {
            sleep_until(due).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The clock is paused, so the only time that passes is the time that the relay sleeps.
    #[tokio::test(start_paused = true)]
    async fn a_relay_sends_a_blob_at_its_upload_limit() {
        let size = 9 * CHUNK_BYTES;
        let file = tempfile::tempfile().unwrap();
        file.set_len(size).unwrap();
        let limit = UploadLimit { mbit: 16.try_into().unwrap(), after: Duration::ZERO };
        let service = RelayService::new(BlobCache::at("unused"), limit);
        let started = Instant::now();
        let mut sent = 0;
        while sent < size {
            sent += service.next_chunk(&file, &(sent..size)).await.unwrap().len() as u64;
        }
        // The last chunk leaves after eight others, which take 524.3 ms at 16 Mbit/s.
        let elapsed_ms = started.elapsed().as_millis();
        assert!((524..=526).contains(&elapsed_ms), "{elapsed_ms} ms");
    }
}
