//! Simulates a booting node, with the init's own code for fetching and serving.
//!
//! `swarm-node MAC CACHE ROLE` prints "ready", waits for a line, and prints "done" when it has
//! every blob. The role is `node`, `corrupt` for one that serves wrong bytes, or `whole-boot` for
//! one that also fetches what the firmware and the loader would.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use hyper::Method;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::peers::{BlobCache, FetchFailure, Fetcher, Relay, UploadLimit};
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_formats::release::SignedRelease;
use rigboot_formats::{peers, wire};
use rigboot_tests::HEAD_ADDRESS;
use rigboot_tests::swarm::NIC;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

/// This is a quarter of the silence that the iPXE script allows.
const LOADER_TIMEOUT: Duration = Duration::from_secs(15);

async fn get(head: &Endpoint, path: &str) -> Vec<u8> {
    loop {
        let attempt = async {
            let response = head.send(head.request(Method::GET, path), Vec::new()).await?;
            let mut body = response.into_body();
            let mut bytes = Vec::new();
            while let Some(frame) = timeout(LOADER_TIMEOUT, body.frame()).await? {
                bytes.extend(&frame?.into_data().unwrap_or_default());
            }
            anyhow::Ok(bytes)
        };
        match attempt.await {
            Ok(body) => return body,
            Err(error) => println!("retry of {path}: {error:#}"),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn wait_for_power_on() {
    println!("ready");
    tokio::io::stdin().read_u8().await.unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [_, mac, cache, role] = Vec::from_iter(std::env::args()).try_into().unwrap();
    let origin = format!("{HEAD_ADDRESS}:8470");
    let cache = BlobCache::at(cache);
    let head = Endpoint::Plain(origin.parse().unwrap());
    if role == "whole-boot" {
        wait_for_power_on().await;
        get(&head, "/boot/v1/loaders/snponly.efi").await;
    }
    let script = get(&head, &format!("/boot/v1/scripts/ipxe/{mac}")).await;
    let script = String::from_utf8(script).unwrap().replace("${netX/busid:hexhyp}", NIC);
    let arguments = script.parse::<KernelArgs>().unwrap().head.unwrap();
    if role == "whole-boot" {
        let paths = script.split_whitespace().filter_map(|word| Some(word.split_once(&origin)?.1));
        for kernel_or_stage1 in paths.filter(|path| !path.is_empty()).take(2) {
            get(&head, kernel_or_stage1).await;
        }
    }
    let signed = get(&head, &wire::release_path(arguments.release)).await;
    let signed: SignedRelease = serde_json::from_slice(&signed).unwrap();
    let release = signed.verify(&arguments.signing_key, arguments.release).unwrap();
    if role == "corrupt" {
        for blob in release.shared_blobs() {
            let mut contents = get(&head, &wire::blob_path(blob.hash)).await;
            contents[blob.size as usize / 3..].fill(0);
            fs::write(cache.blob_path(blob.hash), contents).unwrap();
            let tree = get(&head, &peers::tree_path(blob.hash)).await;
            fs::write(cache.tree_path(blob.hash), tree).unwrap();
        }
    }

    let port = arguments.peers.unwrap().port;
    let relay = Relay::open(&cache, SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port)).unwrap();
    let relay = tokio::spawn(relay.run(cache.clone(), head.clone(), UploadLimit::NONE, u64::MAX));
    if role != "whole-boot" {
        wait_for_power_on().await;
    }
    let fetcher = Fetcher::new(head, cache, port);
    let started = Instant::now();
    for blob in release.shared_blobs().filter(|_| role != "corrupt") {
        let tell = |failure| match failure {
            FetchFailure::Head(error) => println!("the head: {error}"),
            FetchFailure::Node(cause) => println!("{cause}"),
        };
        let (_, sources) = fetcher.fetch(blob, tell).await.unwrap();
        println!("{:.1?}: {sources}", started.elapsed());
    }
    println!("done");
    relay.await.unwrap().unwrap();
}
