//! The files that firmware asks for by name, over TFTP or HTTP.

use std::collections::hash_map::{Entry, HashMap};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use bytes::Bytes;
use rigboot_formats::wire::{Event, Outcome, Stage};
use rigboot_formats::{Hash, Mac, Name};
use tokio::sync::Mutex;

use super::script;
use crate::{Head, store};

const AUTOEXEC: &str = "autoexec.ipxe";

/// Loaders are small and few, and a storm asks for the same one a thousand times.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<Hash, Bytes>>);

pub struct Client<'a> {
    head: &'a Arc<Head>,
    local: Ipv4Addr,
    remote: Ipv4Addr,
    /// Known from its lease, never from ARP, whose table overflows in a storm.
    mac: Option<Mac>,
}

impl<'a> Client<'a> {
    pub async fn at(head: &'a Arc<Head>, local: Ipv4Addr, remote: Ipv4Addr) -> Self {
        let mac = head
            .store
            .run(move |database| store::leases::holder(database, remote))
            .await
            .ok()
            .flatten();
        Self { head, local, remote, mac }
    }

    /// `as_sent` is for the log, if there is no such file.
    pub async fn file(&self, name: &str, as_sent: &[u8]) -> Option<Bytes> {
        if name == AUTOEXEC {
            return Some(
                script::autoexec(SocketAddrV4::new(self.local, self.head.ports.http)).into(),
            );
        }
        let release = match self.mac {
            Some(mac) => self.head.decide(mac).ok()?.release,
            None => self.head.releases.catalog().current_for(&Name::default())?.0,
        };
        let Some(blob) = release.contents.image.loaders.get(name) else {
            self.note(format!("asked for \"{}\", which is no loader", as_sent.escape_ascii()));
            return None;
        };
        let mut cache = self.head.loaders.0.lock().await;
        if let Entry::Vacant(slot) = cache.entry(blob.hash) {
            match tokio::fs::read(self.head.artifacts.blob_path(blob.hash)).await {
                Ok(bytes) if Hash::of(&bytes) == blob.hash => _ = slot.insert(bytes.into()),
                _ => self.report(
                    Outcome::Failed,
                    format!("the head's copy of {name} is damaged; build the image again"),
                ),
            }
        }
        cache.get(&blob.hash).cloned()
    }

    pub fn fetched(&self, name: &str, protocol: &str) {
        self.note(format!("fetched {name} by {protocol}"));
    }

    pub fn note(&self, detail: String) {
        self.report(Outcome::Note, detail);
    }

    fn report(&self, outcome: Outcome, detail: String) {
        match self.mac {
            Some(mac) => self.head.firmware_event(
                mac,
                Some(self.remote),
                Event::new(Stage::Loader, outcome, detail),
            ),
            None => tracing::debug!("{}: {detail}", self.remote),
        }
    }
}
