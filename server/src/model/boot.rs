//! One boot of one node, from its firmware's first packet to the order that shuts it down.

use std::net::Ipv4Addr;

use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{Inventory, Stage, ToAgent, Unit};
use rigboot_formats::{BootId, Mac};
use serde::{Deserialize, Serialize};

use super::plan::BootPlan;
use super::proof::ProofRecord;
use crate::clock::is_recent;

/// This allows for stopping the work, for the firmware's self-test, and for a switch's port.
const SHUTDOWN_MS: u64 = 5 * 60 * 1000;

pub type BootNumber = i64;

#[derive(Clone)]
pub struct Boot {
    pub number: BootNumber,
    pub id: BootId,
    pub mac: Mac,
    pub started_ms: u64,
    pub updated_ms: u64,
    pub address: Option<Ipv4Addr>,
    pub plan: Option<BootPlan>,
    /// The boot has an inventory once it has registered.
    pub inventory: Option<Inventory>,
    /// This is the last stage that the boot reached.
    pub stage: Option<Stage>,
    /// This says why the boot has not reached the next stage.
    pub problem: Option<String>,
    pub proof: ProofRecord,
    pub milestone: Option<Milestone>,
    pub units: Vec<Unit>,
    /// This says why the node may not have the settings of its plan.
    pub unapplied: Option<String>,
    pub shutdown: Option<ShutdownOrder>,
}

/// A link keeps only this much of its boot, since there are thousands of links.
#[derive(Clone, Copy)]
pub struct BootKey {
    pub number: BootNumber,
    pub mac: Mac,
}

impl Boot {
    pub fn key(&self) -> BootKey {
        BootKey { number: self.number, mac: self.mac }
    }

    pub fn release(&self) -> Option<u32> {
        self.plan.as_ref().map(|plan| plan.release)
    }

    pub fn devices(&self) -> &[PciDevice] {
        self.inventory.as_ref().map_or(&[], |inventory| &inventory.pci)
    }

    /// Says whether the kernel never called the head, and the loader got no further than this.
    pub fn fell_silent_at(&self, milestone: Milestone) -> bool {
        self.milestone == Some(milestone) && self.stage < Some(Stage::Kernel)
    }
}

/// The last thing that the head saw a node's firmware or loader do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Milestone {
    Offered,
    OfferedByProxy,
    Leased,
    LeasedForHttpBoot,
    IpxeLeased,
    LoaderBrokeOff,
    /// The firmware is UEFI.
    FetchedIpxe,
    FetchedIpxeForBios,
    FetchedOwnLoader,
    /// The loader has fetched the script that asks for the node's own.
    LoaderStarted,
    ScriptRefused,
    FetchedShim,
    FetchedScript,
    /// The small stage 1 has the driver of a single NIC.
    FetchedSmallStage1,
    FetchedStage1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shutdown {
    Reboot,
    PowerOff,
}

impl From<Shutdown> for ToAgent {
    fn from(how: Shutdown) -> Self {
        match how {
            Shutdown::Reboot => Self::Reboot,
            Shutdown::PowerOff => Self::PowerOff,
        }
    }
}

/// The order that ends a boot. It expires if the node runs on regardless.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ShutdownOrder {
    pub how: Shutdown,
    pub at_ms: u64,
}

impl ShutdownOrder {
    pub fn expires_ms(self) -> u64 {
        self.at_ms + SHUTDOWN_MS
    }

    pub fn is_in_force(self, now_ms: u64) -> bool {
        is_recent(self.at_ms, SHUTDOWN_MS, now_ms)
    }
}
