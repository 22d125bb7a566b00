//! Registers with the head, and shows it which machine this is.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_formats::wire::{
    self, Evidence, Inventory, Registration, RegistrationReply, TpmAnswer, TpmChallenge,
    TpmChallengeRequest,
};
use rigboot_formats::{BootId, Mac};
use rigboot_identity::serials;
use rigboot_identity::tpm::Tpm;

use crate::head::HeadClient;
use crate::reporter::Reporter;

/// The kernel makes this device only for a TPM 2.0. Debian's kernel has the drivers built in.
const TPM_DEVICE: &str = "/dev/tpmrm0";
const UDEV_RULES: &str = "/run/udev/rules.d";

/// Retries until the head admits the machine, which may take the operator's approval.
pub async fn register(
    head: &HeadClient<'_>,
    mac: Mac,
    inventory: &Inventory,
    reporter: &Reporter,
) -> Result<RegistrationReply> {
    let boot = head.arguments.boot;
    let anonymous = Endpoint::Pinned {
        address: head.arguments.tls(),
        pin: head.arguments.tls_pin,
        token: None,
    };
    let serials = serials::read(Path::new("/sys"));
    let attempt = async || {
        // A TPM's answer expires, so each attempt has its own.
        let tpm = answer_with_tpm(&anonymous, boot, reporter).await?;
        let evidence = Some(Evidence { tpm, ..serials.clone() });
        let registration = Registration { boot, mac, inventory: inventory.clone(), evidence };
        anonymous.post(wire::REGISTER_PATH, &registration).await
    };
    head.retry("registration", attempt).await
}

/// A faulty TPM counts as none. The head decides whether the node may boot without it.
async fn answer_with_tpm(
    head: &Endpoint,
    boot: BootId,
    reporter: &Reporter,
) -> Result<Option<TpmAnswer>> {
    if !Path::new(TPM_DEVICE).exists() {
        return Ok(None);
    }
    let do_without = |error: anyhow::Error| {
        reporter.note(format!("its TPM cannot be used: {error:#}"));
        Ok(None)
    };
    let device = File::options().read(true).write(true).open(TPM_DEVICE);
    let mut tpm = match device.context(TPM_DEVICE).and_then(Tpm::open) {
        Ok(tpm) => tpm,
        Err(error) => return do_without(error),
    };
    let request = TpmChallengeRequest { boot, keys: tpm.keys() };
    let TpmChallenge { credential, issued_ms } =
        match head.post(wire::TPM_CHALLENGE_PATH, &request).await {
            Err(error) if rejects_the_key(&error) => return do_without(error),
            challenge => challenge?,
        };
    let endorsement_key = request.keys.endorsement_key;
    match tpm.activate(&credential) {
        Ok(secret) => Ok(Some(TpmAnswer { endorsement_key, issued_ms, secret })),
        Err(error) => do_without(error),
    }
}

fn rejects_the_key(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|refused: &Refused| refused.status == 400)
}

/// One of udev's rules would copy the memory modules' serial numbers to where every user can read
/// them. An empty file of the same name takes its place.
pub fn keep_serials_from_users() -> Result<()> {
    fs::create_dir_all(UDEV_RULES)?;
    Ok(fs::write(Path::new(UDEV_RULES).join("70-memory.rules"), "")?)
}
