//! Waits for systemd and udev to finish, and notes what they left undone.

use std::path::Path;
use std::time::Duration;

use rigboot_delivery::journal;
use rigboot_formats::node_paths;
use rigboot_formats::pci::{PciDevice, SYSFS_DEVICES};
use rigboot_formats::text::TextFile;
use rigboot_formats::wire::{Outcome, Report, Stage};
use tokio::process::Command;
use tokio::sync::watch;

use crate::driver_faults;

/// After this, a unit that hangs is named. The node still becomes ready if it ends.
const STARTUP_TIME: Duration = Duration::from_secs(240);
const HOLD_POLL: Duration = Duration::from_secs(2);

/// All that the head should know. It is sent anew on each change and each connection.
#[derive(Clone)]
pub struct Status {
    pub report: Report,
    pub devices: Option<Vec<PciDevice>>,
}

/// The standard output, whatever the exit status: systemctl gives its answers in both.
pub async fn output_of(program: &str, arguments: &[&str]) -> String {
    match Command::new(program).args(arguments).kill_on_drop(true).output().await {
        Ok(output) => {
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8_lossy(&output.stdout).trim().to_owned()
        }
        Err(error) => {
            eprintln!("cannot run {program}: {error}");
            String::new()
        }
    }
}

pub async fn watch(status: watch::Sender<Status>) {
    let state = loop {
        let wait = output_of("systemctl", &["is-system-running", "--wait"]);
        let Ok(state) = tokio::time::timeout(STARTUP_TIME, wait).await else {
            let jobs = output_of("systemctl", &["list-jobs", "--no-legend"]).await;
            let running = jobs.lines().filter(|job| job.trim_end().ends_with("running"));
            let units = Vec::from_iter(running.filter_map(|job| job.split_whitespace().nth(1)));
            let detail = format!("systemd is still waiting for {}", units.join(", "));
            record(&status, Outcome::Failed, &detail);
            continue;
        };
        if matches!(state.as_str(), "running" | "degraded") {
            break state;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let mut detail = "systemd has started everything".to_owned();
    if state == "degraded" {
        let listing = output_of("systemctl", &["--failed", "--plain", "--no-legend"]).await;
        let units =
            Vec::from_iter(listing.lines().filter_map(|line| line.split_whitespace().next()));
        detail = format!("systemd is up, but these failed: {}", units.join(", "));
    }
    // A GPU's driver may still be starting.
    output_of("udevadm", &["settle"]).await;
    let log = output_of("dmesg", &["--notime"]).await;
    let mut devices = PciDevice::scan(Path::new(SYSFS_DEVICES));
    for gpu in
        devices.iter_mut().filter(|device| device.gpu_vendor().is_some() && device.driver.is_none())
    {
        gpu.fault = driver_faults::of_device(&gpu.address, &log);
    }
    status.send_modify(|status| status.devices = Some(devices));
    if let Some(cause) = driver_faults::rejected_module(&log) {
        record(&status, Outcome::Note, cause);
    }
    while let Some(cause) = hold() {
        record(&status, Outcome::Failed, &cause);
        tokio::time::sleep(HOLD_POLL).await;
    }
    record(&status, Outcome::Reached, &detail);
}

/// A restarted agent has nothing to add about a node that was ready before.
fn record(status: &watch::Sender<Status>, outcome: Outcome, detail: &str) {
    status.send_if_modified(|Status { report, .. }| {
        let before = report.events.len();
        if report.awaited_stage() == Stage::Ready {
            journal::record(report, Stage::Ready, outcome, detail);
        }
        report.events.len() > before
    });
}

/// Why a plugin says that the node is not ready.
fn hold() -> Option<String> {
    let first =
        std::fs::read_dir(node_paths::HOLDS).ok()?.flatten().map(|entry| entry.path()).min()?;
    let cause = TextFile::read(&first).map(|file| file.text).unwrap_or_default();
    Some(format!("{}: {}", first.file_name()?.display(), cause.trim()))
}
