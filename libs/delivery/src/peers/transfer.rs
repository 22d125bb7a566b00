//! Takes a blob from one source after another, and keeps only verified pieces.

use std::net::SocketAddrV4;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::RANGE;
use hyper::{Method, StatusCode};
use rigboot_formats::{Blob, peers, wire};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::HashTree;
use super::cache::PartialBlob;
use crate::client::{Endpoint, STALL_TIMEOUT};
use crate::download::DownloadError;

const PIECE: u64 = HashTree::PIECE_BYTES as u64;
/// This is long enough for TCP to repeat a lost SYN.
const ANSWER_TIME: Duration = Duration::from_secs(2);
const PROBE_TIME: Duration = Duration::from_secs(10);

/// An answer's body, read in amounts of our choosing.
struct BodyReader {
    body: Incoming,
    unread: Bytes,
}

impl BodyReader {
    async fn get(
        source: &Endpoint,
        path: &str,
        range: Option<String>,
    ) -> Result<Self, DownloadError> {
        let expected = if range.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
        let mut request = source.request(Method::GET, path);
        if let Some(range) = range {
            request = request.header(RANGE, range);
        }
        let response = source.send(request, Vec::new()).await.map_err(DownloadError::of_request)?;
        if response.status() != expected {
            return Err(anyhow!("the answer was {}", response.status()).into());
        }
        Ok(Self { body: response.into_body(), unread: Bytes::new() })
    }

    /// Returns fewer bytes only where the body ends.
    async fn read(&mut self, wanted: usize) -> anyhow::Result<Bytes> {
        if self.unread.len() >= wanted {
            return Ok(self.unread.split_to(wanted));
        }
        let mut bytes = Vec::with_capacity(wanted);
        loop {
            bytes.extend(&self.unread.split_to(self.unread.len().min(wanted - bytes.len())));
            if bytes.len() == wanted {
                return Ok(bytes.into());
            }
            match timeout(STALL_TIMEOUT, self.body.frame()).await.context("it stalled")? {
                Some(frame) => {
                    let frame = frame.context("the transfer broke off")?;
                    self.unread = frame.into_data().unwrap_or_default();
                }
                None => return Ok(bytes.into()),
            }
        }
    }

    async fn piece(
        &mut self,
        blob: Blob,
        tree: &HashTree,
        offset: u64,
    ) -> Result<Bytes, DownloadError> {
        let wanted = PIECE.min(blob.size - offset) as usize;
        let piece = self.read(wanted).await?;
        if piece.len() < wanted {
            let received = offset + piece.len() as u64;
            Err(DownloadError::CutShort { received, expected: blob.size })
        } else if tree.verifies(offset, &piece) {
            Ok(piece)
        } else {
            Err(DownloadError::Altered(blob.hash))
        }
    }
}

async fn fetch_tree(source: &Endpoint, blob: Blob) -> Result<(HashTree, Bytes), DownloadError> {
    let mut reader = BodyReader::get(source, &peers::tree_path(blob.hash), None).await?;
    let encoded = reader.read(HashTree::encoded_bytes(blob)).await?;
    Ok((HashTree::verify(blob, &encoded)?, encoded))
}

pub(super) struct Transfer {
    pub blob: Blob,
    pub partial: PartialBlob,
    tree: OnceCell<HashTree>,
    verified: AtomicU64,
}

impl Transfer {
    pub fn new(blob: Blob, partial: PartialBlob) -> Self {
        Self { blob, partial, tree: OnceCell::new(), verified: AtomicU64::new(0) }
    }

    pub fn offset(&self) -> u64 {
        self.verified.load(Ordering::Relaxed)
    }

    /// Resumes from the verified offset. The future may be dropped at any point.
    pub async fn attempt(&self, source: &Endpoint) -> Result<(), DownloadError> {
        let Self { blob, partial, .. } = self;
        let tree = self.tree.get_or_try_init(async || {
            let (tree, encoded) = fetch_tree(source, *blob).await?;
            partial.put_tree(&encoded)?;
            partial.notify_growth();
            Ok::<_, DownloadError>(tree)
        });
        let tree = tree.await?;
        let mut offset = self.offset();
        let range = (offset > 0).then(|| format!("bytes={offset}-"));
        let mut reader = BodyReader::get(source, &wire::blob_path(blob.hash), range).await?;
        while offset < blob.size {
            let piece = reader.piece(*blob, tree, offset).await?;
            partial.file.write_all_at(&piece, offset)?;
            offset += piece.len() as u64;
            self.verified.store(offset, Ordering::Relaxed);
            if reader.unread.len() < HashTree::PIECE_BYTES || offset == blob.size {
                partial.notify_growth();
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeResult {
    /// The node sent the right bytes, or has yet to get them itself.
    NoFault,
    Absent,
    WrongBytes,
}

/// Asks a node for the piece at `offset`, to check what another node has reported about it.
pub async fn probe(node: SocketAddrV4, blob: Blob, offset: u64) -> ProbeResult {
    let source = Endpoint::Plain(node.into());
    if !matches!(timeout(ANSWER_TIME, source.connect()).await, Ok(Ok(_))) {
        return ProbeResult::Absent;
    }
    let offset = offset.min(blob.size.saturating_sub(1)) / PIECE * PIECE;
    let sample = async {
        let (tree, _) = fetch_tree(&source, blob).await?;
        let range = format!("bytes={offset}-{}", offset + PIECE - 1);
        let mut reader = BodyReader::get(&source, &wire::blob_path(blob.hash), Some(range)).await?;
        reader.piece(blob, &tree, offset).await
    };
    match timeout(PROBE_TIME, sample).await {
        Ok(Err(DownloadError::Altered(_) | DownloadError::CutShort { .. })) => {
            ProbeResult::WrongBytes
        }
        Ok(Err(_)) => ProbeResult::Absent,
        Ok(Ok(_)) | Err(_) => ProbeResult::NoFault,
    }
}
