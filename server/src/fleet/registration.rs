//! Gives a booting node its token and its identity.

use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use rigboot_delivery::client::ROOT_PORTS;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{Event, Inventory, Outcome, Registration, Stage, Welcome};
use rigboot_formats::{Hash, Token};

use crate::http::{Failure, Peer};
use crate::jobs::Purpose;
use crate::store::{self, boots};
use crate::{Head, unix_ms};

const MAX_PCI_DEVICES: usize = 1024;

/// Bounds and escapes what a node says of itself.
pub fn tame(inventory: Inventory) -> Inventory {
    let device = |device: PciDevice| PciDevice {
        address: printable(&device.address, 20),
        driver: device.driver.map(|driver| printable(&driver, 40)),
        fault: device.fault.map(|fault| printable(&fault, 200)),
        ..device
    };
    Inventory {
        cpu: printable(&inventory.cpu, 100),
        memory_bytes: inventory.memory_bytes,
        nic_mbps: inventory.nic_mbps,
        pci: inventory.pci.into_iter().take(MAX_PCI_DEVICES).map(device).collect(),
    }
}

pub async fn register(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Json(request): Json<Registration>,
) -> Result<Json<Welcome>, Failure> {
    // Any user of a node can read the boot's ID, and must not get the host key with it.
    if !ROOT_PORTS.contains(&peer.remote_port) {
        return Err(Failure(StatusCode::FORBIDDEN, "only root can register a node".into()));
    }
    let boot = head.boot_by_id(request.boot).await?;
    head.require_address(boot.mac, peer.remote).await?;
    let (Some(plan), true) = (boot.plan.clone(), boot.mac == request.mac) else {
        return Err(Failure(StatusCode::FORBIDDEN, "this boot belongs to another node".into()));
    };
    if let Some(running) = head.links.answering(boot.mac).await {
        let cause = format!(
            "a second machine registered as {} while the first still answers; is its MAC cloned?",
            boot.mac
        );
        let running = head.store.run(move |database| boots::by_number(database, running)).await?;
        head.record(
            running.key(),
            Event::new(Stage::Plugins, Outcome::Note, format!("refused: {cause}")),
        )
        .await?;
        return Err(Failure(StatusCode::CONFLICT, cause));
    }

    let (token, inventory) = (Token::random()?, tame(request.inventory));
    head.jobs.end_leave(boot.mac, Purpose::Rollout);
    head.note_traits(boot.mac, |traits| traits.take_hardware(&inventory));
    let secret = head.store.run(move |database| {
        boots::set_token(database, &boot, Hash::of(&token.0))?;
        boots::set_inventory(database, boot.number, &inventory)?;
        store::nodes::secret(database, boot.mac)?.context("the node is no longer on record")
    });
    let secret = secret.await?;
    let ssh_host_key = secret
        .ssh_host_key()
        .to_openssh(ssh_key::LineEnding::LF)
        .context("cannot write the host key")?;
    Ok(Json(Welcome {
        token,
        name: plan.settings.name,
        group: plan.group,
        machine_id: secret.machine_id(),
        ssh_host_key: ssh_host_key.to_string(),
        unix_time_ms: unix_ms(),
    }))
}
