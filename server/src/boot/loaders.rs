//! The files that firmware asks for by name, over TFTP or HTTP.

use std::collections::hash_map::{Entry, HashMap};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use bytes::Bytes;
use rigboot_formats::image::{BIOS_LOADER, GRUB, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS};
use rigboot_formats::wire::{Event, Outcome, Stage};
use rigboot_formats::{Hash, Mac, Name};
use tokio::sync::Mutex;

use super::script::Dialect;
use crate::fleet::Milestone;
use crate::{Head, store};

/// shim and GRUB look for these, and do well without.
fn is_optional(name: &str) -> bool {
    ["revocations", "shim_certificate", "grub.cfg-"].iter().any(|start| name.starts_with(start))
        || name.ends_with(".lst")
}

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
        let http = SocketAddrV4::new(self.local, self.head.ports.http);
        match name {
            "autoexec.ipxe" => {
                self.mac.inspect(|&mac| self.head.set_ipxe_pending(mac, false));
                return Some(Dialect::Ipxe.entry(http).into());
            }
            "grub.cfg" => return Some(Dialect::Grub.entry(http).into()),
            _ if is_optional(name) => return None,
            _ => {}
        }
        let release = match self.mac {
            Some(mac) => self.head.release_for(mac).ok()?,
            None => self.head.releases.catalog().current_for(&Name::default())?.0,
        };
        let Some(blob) = release.contents.image.loaders.get(name) else {
            let garbled = !as_sent.iter().all(u8::is_ascii_graphic);
            let cause = if garbled {
                "; its firmware may have handed shim the boot entry's label"
            } else {
                ""
            };
            self.note(format!(
                "asked for \"{}\", which is no loader{cause}",
                as_sent.escape_ascii()
            ));
            return None;
        };
        let mut cache = self.head.loaders.0.lock().await;
        if let Entry::Vacant(slot) = cache.entry(blob.hash) {
            match tokio::fs::read(self.head.artifacts.blob_path(blob.hash)).await {
                Ok(bytes) if Hash::of(&bytes) == blob.hash => _ = slot.insert(bytes.into()),
                _ => self.report(
                    Outcome::Failed,
                    format!("the head's copy of {name} is damaged; build the image again"),
                    None,
                ),
            }
        }
        cache.get(&blob.hash).cloned()
    }

    pub fn fetched(&self, name: &str, protocol: &str) {
        let milestone = match name {
            SHIM | GRUB => Some(Milestone::FetchedShim),
            BIOS_LOADER | UEFI_LOADER | UEFI_LOADER_WITH_DRIVERS => Some(Milestone::FetchedIpxe),
            _ => None,
        };
        self.report(Outcome::Note, format!("fetched {name} by {protocol}"), milestone);
        if let (Some(mac), Some(Milestone::FetchedIpxe)) = (self.mac, milestone) {
            self.head.set_ipxe_pending(mac, true);
        }
    }

    pub fn note(&self, detail: String) {
        self.report(Outcome::Note, detail, None);
    }

    fn report(&self, outcome: Outcome, detail: String, milestone: Option<Milestone>) {
        match self.mac {
            Some(mac) => self.head.firmware_event(
                mac,
                Some(self.remote),
                Event::new(Stage::Loader, outcome, detail),
                milestone,
            ),
            None => tracing::debug!("{}: {detail}", self.remote),
        }
    }
}
