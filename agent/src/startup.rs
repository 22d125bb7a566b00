//! Waits for systemd and udev to finish, and notes what they left undone.

use std::path::Path;
use std::time::Duration;

use rigboot_delivery::journal;
use rigboot_formats::node_paths;
use rigboot_formats::pci::{PciDevice, SYSFS_DEVICES};
use rigboot_formats::text::TextFile;
use rigboot_formats::wire::{BootReport, MachineState, Stage, StageOutcome};
use tokio::sync::watch;

use crate::driver_faults;
use crate::programs::run_and_log;

/// After this time the agent names the units that hang. The node still becomes ready if they
/// finish.
const STARTUP_TIME: Duration = Duration::from_secs(240);
const HOLD_POLL: Duration = Duration::from_secs(2);

/// The node's state as the head should know it. It is sent anew on each change and each connection.
#[derive(Clone)]
pub struct StartupStatus {
    pub report: BootReport,
    pub devices: Option<Vec<PciDevice>>,
    pub machine: Option<MachineState>,
}

pub async fn watch(status: watch::Sender<StartupStatus>) {
    let state = loop {
        let wait = run_and_log("systemctl", &["is-system-running", "--wait"]);
        let Ok(state) = tokio::time::timeout(STARTUP_TIME, wait).await else {
            let jobs = run_and_log("systemctl", &["list-jobs", "--no-legend"]).await;
            let running = jobs.lines().filter(|job| job.trim_end().ends_with("running"));
            let units = Vec::from_iter(running.filter_map(|job| job.split_whitespace().nth(1)));
            let detail = format!("systemd is still waiting for {}", units.join(", "));
            record(&status, StageOutcome::Failed, &detail);
            continue;
        };
        if matches!(state.as_str(), "running" | "degraded") {
            break state;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let mut detail = "systemd has started everything".to_owned();
    if state == "degraded" {
        let listing = run_and_log("systemctl", &["--failed", "--plain", "--no-legend"]).await;
        let units =
            Vec::from_iter(listing.lines().filter_map(|line| line.split_whitespace().next()));
        detail = format!("systemd is up, but these failed: {}", units.join(", "));
    }
    // A GPU's driver may still be starting.
    run_and_log("udevadm", &["settle"]).await;
    let log = run_and_log("dmesg", &["--notime"]).await;
    let mut devices = PciDevice::scan(Path::new(SYSFS_DEVICES));
    for gpu in
        devices.iter_mut().filter(|device| device.gpu_vendor().is_some() && device.driver.is_none())
    {
        gpu.fault = driver_faults::of_device(&gpu.address, &log);
    }
    status.send_modify(|status| status.devices = Some(devices));
    if let Some(cause) = driver_faults::rejected_module(&log) {
        record(&status, StageOutcome::Note, cause);
    }
    while let Some(cause) = hold() {
        record(&status, StageOutcome::Failed, &cause);
        tokio::time::sleep(HOLD_POLL).await;
    }
    record(&status, StageOutcome::Reached, &detail);
}

/// A restarted agent has nothing to add about a node that was ready before.
fn record(status: &watch::Sender<StartupStatus>, outcome: StageOutcome, detail: &str) {
    status.send_if_modified(|StartupStatus { report, .. }| {
        let before = report.events.len();
        if report.awaited_stage() == Stage::Ready {
            journal::record(report, Stage::Ready, outcome, detail);
        }
        report.events.len() > before
    });
}

/// Returns the reason why a plugin says that the node is not ready, if one does.
fn hold() -> Option<String> {
    let first =
        std::fs::read_dir(node_paths::HOLDS).ok()?.flatten().map(|entry| entry.path()).min()?;
    let cause = TextFile::read(&first).map(|file| file.text).unwrap_or_default();
    Some(format!("{}: {}", first.file_name()?.display(), cause.trim()))
}
