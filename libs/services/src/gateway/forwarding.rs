//! The kernel's switches for forwarding.
//!
//! The gateway uses the switch of each interface, and never `net.ipv4.ip_forward`. So that one
//! still shows whether anything else on the machine needs forwarding.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result};

const SETTINGS: &str = "/proc/sys/net/ipv4/conf";

pub struct Forwarding {
    pub is_global: bool,
    /// This says for each interface whether the packets that come in on it are forwarded.
    pub interfaces: BTreeMap<String, bool>,
}

fn switch_of(interface: &str) -> String {
    format!("{SETTINGS}/{interface}/forwarding")
}

impl Forwarding {
    pub fn read() -> Result<Self> {
        let read = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let is_on = fs::read_to_string(switch_of(&name)).ok()?.trim() != "0";
            Some((name, is_on))
        };
        let entries = fs::read_dir(SETTINGS).with_context(|| format!("cannot read {SETTINGS}"))?;
        let mut interfaces = BTreeMap::from_iter(entries.flatten().filter_map(read));
        let is_global = interfaces.remove("all").unwrap_or_default();
        interfaces.retain(|name, _| name != "default" && name != "lo");
        Ok(Self { is_global, interfaces })
    }

    /// A reply may come in on any interface, so all must forward. If the machine is a router
    /// already, an interface that does not forward is the operator's choice.
    pub fn switched_off(&self) -> impl Iterator<Item = String> {
        let off = self.interfaces.iter().filter(|(_, is_on)| !**is_on && !self.is_global);
        off.map(|(name, _)| name.clone())
    }

    pub fn switch_on(&self) -> Result<()> {
        self.switched_off().try_for_each(|name| fs::write(switch_of(&name), "1")).context(
            "cannot switch on forwarding; in a container, set net.ipv4.ip_forward=1 on the host",
        )
    }

    pub fn switch_off(&self, opened: &BTreeSet<String>) -> Result<()> {
        let is_on = |name: &&String| !self.is_global && self.interfaces.get(*name) == Some(&true);
        (opened.iter().filter(is_on))
            .try_for_each(|name| fs::write(switch_of(name), "0"))
            .context("cannot switch off forwarding")
    }

    /// Returns the bridges that have the names which Docker and Podman give theirs.
    pub fn container_bridges(&self) -> BTreeSet<String> {
        let is_bridge = |name: &&String| {
            let has_number = |start| name.strip_prefix(start).is_some_and(is_hexadecimal);
            has_number("docker") || has_number("podman") || (has_number("br-") && name.len() == 15)
        };
        self.interfaces.keys().filter(is_bridge).cloned().collect()
    }
}

fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
