//! The node registry: what DHCP, logs and peers must know of a node without waiting for the
//! database.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rigboot_api::IdentityKind;
use rigboot_formats::wire::{Evidence, Inventory, Stage};
use rigboot_formats::{Hash, Mac};
use rusqlite::Connection;

use super::changes::ChangedNodes;
use super::live_config::LiveConfig;
use crate::clock::unix_ms;
use crate::config::{Network, NodeAttributes};
use crate::model::binding::{Admission, Binding, Mismatch};
use crate::model::boot::{Boot, BootKey};
use crate::model::fingerprint::Fingerprint;
use crate::model::node::{NodeFlags, NodeSeed};
use crate::model::standing::Standing;
use crate::store::{self, Store, bindings};

/// Beyond twice the addresses of its networks, a site may have this many unapproved nodes on record.
const SPARE_UNAPPROVED_NODES: usize = 1000;

/// A machine that asks to register. Any TPM's answer in its evidence has been checked.
pub struct Applicant {
    pub boot: Boot,
    pub evidence: Option<Evidence>,
    pub inventory: Inventory,
    /// The machine gets the token with this hash if it is admitted.
    pub token_hash: Hash,
}

pub struct Registry {
    config: Arc<LiveConfig>,
    store: Store,
    changed: Arc<ChangedNodes>,
    flags: Mutex<HashMap<Mac, NodeFlags>>,
    attributes: Mutex<HashMap<Mac, Arc<NodeAttributes>>>,
    /// Datagrams, peers and the results of jobs identify their sender only by its address.
    boots_by_address: Mutex<HashMap<Ipv4Addr, BootKey>>,
}

impl Registry {
    pub async fn load(
        config: Arc<LiveConfig>,
        store: Store,
        changed: Arc<ChangedNodes>,
    ) -> Result<Self> {
        let flags = store.run(store::nodes::flags).await?.into_iter();
        let attributes = store.run(store::nodes::all_attributes).await?.into_iter();
        let boots = store.run(store::boots::latest_of_each_node).await?.into_iter();
        let boots = boots.filter_map(|boot| Some((boot.address?, boot.key())));
        Ok(Self {
            config,
            store,
            changed,
            flags: Mutex::new(flags.collect()),
            attributes: Mutex::new(
                attributes.map(|(mac, attributes)| (mac, Arc::new(attributes))).collect(),
            ),
            boots_by_address: Mutex::new(boots.collect()),
        })
    }

    pub fn note_address(&self, address: Ipv4Addr, boot: BootKey) {
        self.boots_by_address.lock().insert(address, boot);
    }

    pub fn boot_at(&self, address: Ipv4Addr) -> Option<BootKey> {
        self.boots_by_address.lock().get(&address).copied()
    }

    pub fn attributes(&self, mac: Mac) -> Arc<NodeAttributes> {
        self.attributes.lock().get(&mac).cloned().unwrap_or_default()
    }

    pub fn update_attributes(&self, mac: Mac, change: impl FnOnce(&mut NodeAttributes)) {
        // The lock is held until the write is queued, so the disk sees changes in the same order.
        let mut all = self.attributes.lock();
        let before = all.get(&mac).cloned();
        let mut after = before.as_deref().cloned().unwrap_or_default();
        change(&mut after);
        if before.is_none_or(|before| *before != after) {
            let after = Arc::new(after);
            all.insert(mac, after.clone());
            self.store.submit(move |database| {
                store::nodes::set_attributes(database, mac, &after, unix_ms())
            });
        }
    }

    pub fn flags(&self, mac: Mac) -> NodeFlags {
        self.flags.lock().get(&mac).copied().unwrap_or_default()
    }

    /// Returns whether the flags have changed.
    fn update_flags(&self, mac: Mac, change: impl FnOnce(&mut NodeFlags)) -> bool {
        let mut all = self.flags.lock();
        let before = all.remove(&mac).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after != NodeFlags::default() {
            all.insert(mac, after);
        }
        after != before
    }

    pub fn set_ipxe_pending(&self, mac: Mac, pending: bool) {
        if self.update_flags(mac, |flags| flags.ipxe_pending = pending) {
            self.store
                .submit(move |database| store::nodes::set_ipxe_pending(database, mac, pending));
        }
    }

    /// Makes the node known, and binds it anew as [`Binding::approve`] says.
    pub async fn approve(&self, mac: Mac, is_running: bool, mac_suffices: bool) -> Result<()> {
        let approve = self.store.run(move |database| {
            store::nodes::approve(database, mac, unix_ms())?;
            let mut binding = bindings::of_node(database, mac)?;
            binding.approve(is_running, mac_suffices);
            bindings::save(database, mac, &binding)?;
            Ok(binding)
        });
        let binding = approve.await?;
        self.update_flags(mac, |flags| {
            *flags = NodeFlags { approved: true, ..flags.with(&binding) }
        });
        self.changed.mark(mac);
        Ok(())
    }

    /// Judges the machine and gives it the token in one job, so that no other can come between.
    /// A machine that is refused changes nothing that the real one depends on.
    pub async fn register(&self, applicant: Applicant) -> Result<(Admission, NodeSeed)> {
        let mac = applicant.boot.mac;
        let nics = self.config.get().nodes.get(mac).map(|entry| entry.mac.all().len());
        let inventory = applicant.inventory.clone();
        let register = self.store.run(move |database| {
            let (admission, binding) = judge_and_admit(database, &applicant, nics)?;
            let seed = store::nodes::seed(database, mac)?;
            let seed = seed.context("the node is no longer on record")?.in_use(&binding);
            Ok((admission, binding, seed))
        });
        let (admission, binding, seed) = register.await?;
        if self.update_flags(mac, |flags| *flags = flags.with(&binding)) {
            self.changed.mark(mac);
        }
        if !matches!(admission, Admission::Refused(_)) {
            self.update_attributes(mac, |attributes| attributes.take_hardware(&inventory));
        }
        Ok((admission, seed))
    }

    /// Says whether the node is listed in the configuration, or approved.
    pub fn is_known(&self, mac: Mac) -> bool {
        self.config.get().nodes.get(mac).is_some() || self.flags(mac).approved
    }

    pub fn standing(&self, mac: Mac) -> Standing {
        if self.is_known(mac) {
            Standing::Known
        } else if self.attributes.lock().get(&mac).is_some_and(|own| own.memory_bytes.is_some()) {
            Standing::Registered
        } else {
            Standing::Stranger
        }
    }

    pub fn is_stranger(&self, mac: Mac) -> bool {
        self.standing(mac) == Standing::Stranger
    }

    /// A node that has registered is never dropped, so forged ones must not register without end.
    pub fn require_room_for(&self, mac: Mac) -> Result<()> {
        let addresses: usize =
            self.config.get().networks.iter().map(|own| 1 << (32 - own.subnet.prefix_len())).sum();
        let most = 2 * addresses + SPARE_UNAPPROVED_NODES;
        if self.attributes.lock().len() < most || !self.is_stranger(mac) {
            return Ok(());
        }
        let all = Vec::from_iter(self.attributes.lock().keys().copied());
        ensure!(
            all.into_iter().filter(|&other| self.standing(other) == Standing::Registered).count()
                < most,
            "the head has {most} nodes that are neither listed nor approved; approve this one, or run `rigboot node forget` for those that are gone"
        );
        Ok(())
    }

    pub fn require_allowed_on(&self, mac: Mac, network: &Network) -> Result<()> {
        ensure!(
            !network.known_only || self.is_known(mac),
            "not a known machine; to boot it, run `rigboot node approve {mac}`"
        );
        Ok(())
    }

    /// Drops the nodes from memory, once their rows have been deleted.
    pub(super) fn remove(&self, macs: &HashSet<Mac>) {
        self.boots_by_address.lock().retain(|_, boot| !macs.contains(&boot.mac));
        for mac in macs {
            self.flags.lock().remove(mac);
            self.attributes.lock().remove(mac);
            self.changed.mark(*mac);
        }
    }
}

fn judge_and_admit(
    database: &Connection,
    Applicant { boot, evidence, inventory, token_hash }: &Applicant,
    listed_nics: Option<usize>,
) -> Result<(Admission, Binding)> {
    let mac = boot.mac;
    let mut ports = bindings::ports(database, boot.number)?;
    // A boot's ID is public, so the ports of a finished boot say nothing about who asks now.
    let has_several_nics = listed_nics > Some(1);
    if boot.stage >= Some(Stage::Plugins) || has_several_nics {
        ports.clear();
    }
    let shown = evidence.as_ref().map(|evidence| Fingerprint::new(evidence, mac, ports));
    let serials = Vec::from_iter(shown.iter().flat_map(Fingerprint::serials));

    let mut binding = bindings::of_node(database, mac)?;
    if has_several_nics {
        binding.forget_ports();
    }
    // A boot's ID is public, and an earlier boot may have had an image that need show nothing.
    if shown.is_none() && bindings::has_registered_after(database, boot)? {
        return Ok((Admission::Refused(Mismatch::OldBoot), binding));
    }
    let is_anyone_admitted = matches!(binding.kind(), IdentityKind::Nothing | IdentityKind::Mac);
    let all_serials = Vec::from_iter(binding.serials().chain(serials.iter().copied()));
    let common = bindings::common_among(database, mac, &all_serials)?;
    let is_known = listed_nics.is_some() || store::nodes::is_approved(database, mac)?;
    let admission = binding.admit(shown, &common, is_known, unix_ms());
    bindings::save(database, mac, &binding)?;
    match admission {
        Admission::Refused(_) => return Ok((admission, binding)),
        Admission::OtherMachine => store::nodes::draw_new_seed(database, mac)?,
        Admission::SameMachine | Admission::Unidentified => {}
    }
    // Numbers that a stranger may have made up must not make a node's own look common.
    if is_known && !is_anyone_admitted && admission != Admission::Unidentified {
        bindings::set_serials(database, mac, &serials)?;
    }
    bindings::clear_refusal(database, boot.number)?;
    store::boots::set_token(database, boot, *token_hash)?;
    store::boots::set_inventory(database, boot.number, inventory)?;
    Ok((admission, binding))
}
