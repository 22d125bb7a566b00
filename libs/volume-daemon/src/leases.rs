//! The socket on which jobs and `rigboot-run` ask for mounts. While a lease lasts, the daemon
//! prefetches what the same workload read before, and records what it reads now.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::user_socket::{UserConnection, UserSocket};
use rigboot_formats::volume::VersionId;
use rigboot_volumes::lease::{Answer, Request, Wanted};
use rigboot_volumes::trace::Trace;
use rigboot_volumes::wire;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use crate::catalog::Catalog;
use crate::fetch::Fetcher;
use crate::mounts::Mounts;
use crate::prefetch;
use crate::volume::Volume;

const LEASES_PER_USER: usize = 2048;
/// The head limits the connections from one node.
static TRACE_REQUESTS: Semaphore = Semaphore::const_new(4);
const MAX_REQUEST_BYTES: u64 = 1024;
const REQUEST_TIME: Duration = Duration::from_secs(30);
/// If more than this was read before a lease began, the page cache hides some of the run's reads.
const COLD_PIECES: u64 = 64;
/// A long run hands in its trace so far, for the runs that start before it ends.
const FIRST_TRACE_TIME: Duration = Duration::from_secs(60);

pub struct LeaseServer {
    pub head: Endpoint,
    pub catalog: Arc<Catalog>,
    pub fetcher: Arc<Fetcher>,
    pub mounts: Mounts,
    /// This turns true when the head has said how large the cache is.
    pub is_configured: watch::Receiver<bool>,
}

pub fn listen(path: &Path) -> Result<UserSocket> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    UserSocket::listen(path, LEASES_PER_USER)
}

async fn send(connection: &mut BufReader<UnixStream>, answer: &Answer) -> Result<()> {
    Ok(connection.write_all((serde_json::to_string(answer)? + "\n").as_bytes()).await?)
}

impl LeaseServer {
    pub async fn run(self, mut socket: UserSocket) {
        let server = Arc::new(self);
        loop {
            let UserConnection { stream, permit, .. } = socket.accept().await;
            let server = server.clone();
            tokio::spawn(async move {
                let mut connection = BufReader::with_capacity(256, stream);
                match permit {
                    Some(_permit) => server.serve(connection).await,
                    None => {
                        let cause = format!(
                            "a user may have {LEASES_PER_USER} uses of volumes at once on a node"
                        );
                        send(&mut connection, &Answer::Failed { cause }).await
                    }
                }
            });
        }
    }

    async fn serve(self: Arc<Self>, mut connection: BufReader<UnixStream>) -> Result<()> {
        let mut line = String::new();
        timeout(REQUEST_TIME, (&mut connection).take(MAX_REQUEST_BYTES).read_line(&mut line))
            .await??;
        let last = match serde_json::from_str(&line) {
            Ok(Request::Memory) => {
                self.is_configured.clone().wait_for(|&is_configured| is_configured).await?;
                Answer::Memory { unfilled_cache_bytes: self.fetcher.cache.lock().unfilled_bytes() }
            }
            Ok(Request::Mount(wanted)) => match Box::pin(self.lease(wanted, &mut connection)).await
            {
                Ok(()) => return Ok(()),
                Err(error) => Answer::Failed { cause: format!("{error:#}") },
            },
            Err(error) => Answer::Failed { cause: format!("the request cannot be read: {error}") },
        };
        send(&mut connection, &last).await
    }

    /// Returns when the holder hangs up, and fails if the volume cannot be had or is lost.
    async fn lease(&self, wanted: Wanted, connection: &mut BufReader<UnixStream>) -> Result<()> {
        let Wanted { name, hash, workload } = wanted;
        let find = async {
            match hash {
                Some(hash) => self.catalog.version(&VersionId { name, hash }).await,
                None => self.catalog.current(&name).await,
            }
        };
        let volume = tokio::select! {
            found = find => found.map_err(|denial| anyhow::anyhow!(denial.message))?,
            _ = connection.read_u8() => return Ok(()),
        };
        let mut gone = volume.gone.subscribe();
        let is_cold = volume.usage.lock().trace.piece_count() <= COLD_PIECES;
        let trace_path = wire::trace_path(&volume.id, workload);
        let hand_in_trace = async || {
            if is_cold {
                let _turn = TRACE_REQUESTS.acquire().await;
                let trace = volume.usage.lock().trace.clone();
                // A lost trace costs only speed.
                let _ = self.head.post::<()>(&trace_path, &trace).await;
            }
        };
        let in_background = async {
            let hand_in_early = async {
                sleep(FIRST_TRACE_TIME).await;
                hand_in_trace().await;
            };
            tokio::join!(self.prefetch(&volume, &trace_path), hand_in_early);
            std::future::pending().await
        };
        let hold = async {
            let path = self.mounts.mount(&volume).await?;
            send(connection, &Answer::Mounted { path, version: volume.version.clone() }).await?;
            tokio::select! {
                _ = connection.read_u8() => Ok(()),
                cause = gone.wait_for(Option::is_some) => anyhow::bail!(cause?.clone().unwrap_or_default()),
            }
        };
        tokio::select! {
            held = hold => held?,
            () = in_background => {}
        }
        volume.touch();
        hand_in_trace().await;
        Ok(())
    }

    async fn prefetch(&self, volume: &Arc<Volume>, trace_path: &str) {
        let turn = TRACE_REQUESTS.acquire().await;
        let trace = self.head.get::<Trace>(trace_path).await;
        drop(turn);
        if let Ok(trace) = trace {
            prefetch::follow(&self.fetcher, volume, &trace).await;
        }
    }
}
