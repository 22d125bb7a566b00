use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use hyper::Method;
use rigboot_formats::{Blob, Hash, wire};
use tempfile::TempDir;
use tokio::task::JoinHandle;

use super::transfer::Transfer;
use super::*;
use crate::client::{Endpoint, Refused};
use crate::download::DownloadError;

const PIECE: usize = HashTree::PIECE_BYTES;

struct Node {
    directory: TempDir,
    address: SocketAddrV4,
    /// This head takes connections, and never answers.
    head: TcpListener,
}

impl Node {
    fn new() -> Self {
        let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listen().local_addr().unwrap().port());
        Self { directory: tempfile::tempdir().unwrap(), address, head: listen() }
    }

    fn cache(&self) -> BlobCache {
        BlobCache::at(self.directory.path())
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::Plain(self.address.into())
    }

    fn serve(&self, upload_mbit: u32, memory_bytes: u64) -> JoinHandle<anyhow::Result<()>> {
        let relay = Relay::open(&self.cache(), self.address).unwrap();
        let head = Endpoint::Plain(self.head.local_addr().unwrap());
        let limit = |mbit| UploadLimit { mbit, after: Duration::ZERO };
        let limit = upload_mbit.try_into().map_or(UploadLimit::NONE, limit);
        tokio::spawn(relay.run(self.cache(), head, limit, memory_bytes))
    }

    fn transfer(&self, blob: Blob) -> Transfer {
        Transfer::new(blob, self.cache().begin(blob.hash).unwrap())
    }

    /// Puts the start of a blob into the cache.
    fn hold(&self, contents: &[u8], length: usize) -> Transfer {
        let transfer = self.transfer(Blob::of(contents));
        transfer
            .partial
            .put_tree(&HashTree::encode(contents, contents.len() as u64).unwrap().1)
            .unwrap();
        transfer.partial.file.write_all_at(&contents[..length], 0).unwrap();
        transfer
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

async fn until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn pieces_pass_down_a_chain_while_they_arrive_and_a_new_relay_takes_over() {
    let [first, second, third] = [(); 3].map(|()| Node::new());
    let contents = noise(9 * PIECE + 5);
    let _first_relay = first.serve(0, u64::MAX);
    let old_relay = second.serve(0, u64::MAX);
    let source = first.hold(&contents, 4 * PIECE);
    let [middle, last] = [&second, &third].map(|node| node.transfer(source.blob));
    let the_rest = async {
        until(|| last.offset() == 4 * PIECE as u64).await;
        source.partial.file.write_all_at(&contents, 0).unwrap();
        source.partial.notify_growth();
    };
    let sources = [first.endpoint(), second.endpoint()];
    let outcomes = tokio::join!(middle.attempt(&sources[0]), last.attempt(&sources[1]), the_rest);
    outcomes.0.and(outcomes.1).unwrap();
    assert_eq!(std::fs::read(third.cache().blob_path(source.blob.hash)).unwrap(), contents);

    let _new_relay = second.serve(0, u64::MAX);
    old_relay.await.unwrap().unwrap();
    assert_eq!(probe(second.address, source.blob, u64::MAX).await, ProbeResult::NoFault);
}

#[tokio::test]
async fn wrong_bytes_are_never_stored_and_another_source_goes_on_at_their_offset() {
    let [liar, honest, node] = [(); 3].map(|()| Node::new());
    let contents = noise(6 * PIECE);
    let _relays = [&liar, &honest].map(|source| source.serve(0, u64::MAX));
    let [wrong, right] = [&liar, &honest].map(|source| source.hold(&contents, contents.len()));
    wrong.partial.file.write_all_at(b"wrong", 3 * PIECE as u64 + 9).unwrap();
    let blob = right.blob;
    let transfer = node.transfer(blob);
    assert!(matches!(transfer.attempt(&liar.endpoint()).await, Err(DownloadError::Altered(_))));
    let stored = || std::fs::read(node.cache().blob_path(blob.hash)).unwrap();
    assert_eq!(stored(), contents[..3 * PIECE]);
    for (source, result) in [
        (&liar, ProbeResult::WrongBytes),
        (&honest, ProbeResult::NoFault),
        (&node, ProbeResult::Absent),
    ] {
        assert_eq!(probe(source.address, blob, transfer.offset()).await, result);
    }
    // A transfer that started again from the first piece would fail on these bytes.
    right.partial.file.write_all_at(b"wrong", 0).unwrap();
    transfer.attempt(&honest.endpoint()).await.unwrap();
    assert_eq!(stored(), contents);
}

#[tokio::test]
async fn a_relay_evicts_what_exceeds_its_ram_limit_and_serves_only_blobs() {
    let source = Node::new();
    let [root, plugin] =
        [noise(200_000), noise(2000)].map(|contents| source.hold(&contents, contents.len()).blob);
    source.cache().pin(root.hash).unwrap();
    let _relay = source.serve(16, 1000);
    until(|| !source.cache().blob_path(plugin.hash).exists()).await;

    Node::new().transfer(root).attempt(&source.endpoint()).await.unwrap();

    let endpoint = source.endpoint();
    let blob = |name: &str| wire::blob_path(name);
    for path in [
        blob(&plugin.hash.to_string()),
        blob("relay"),
        blob("../../../etc/passwd"),
        format!("/{}", root.hash),
        blob(&Hash::of(b"").to_string()),
    ] {
        let error =
            endpoint.send(endpoint.request(Method::GET, &path), Vec::new()).await.unwrap_err();
        assert_eq!(error.downcast::<Refused>().unwrap().status, 404, "{path}");
    }
}
