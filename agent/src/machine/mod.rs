//! Watches the machine's watchdog, ports and PCIe links, and tells the head how they stand.

mod corrected_errors;
mod ports;

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use corrected_errors::CorrectedErrors;
use ports::Ports;
use rigboot_formats::pci::SYSFS_DEVICES;
use rigboot_formats::wire::MachineState;
use tokio::sync::watch;

use crate::programs::run_and_log;
use crate::startup::StartupStatus;

const PERIOD: Duration = Duration::from_secs(10);
/// systemd feeds only the first watchdog.
const WATCHDOG: &str = "/sys/class/watchdog/watchdog0";

fn attribute(device: impl AsRef<Path>, name: &str) -> Option<String> {
    Some(fs::read_to_string(device.as_ref().join(name)).ok()?.trim().into())
}

pub async fn watch(status: watch::Sender<StartupStatus>, head: SocketAddr) {
    // Until udev has finished, a hardware watchdog may still appear.
    let _ = status.subscribe().wait_for(|status| status.devices.is_some()).await;
    if !Path::new(WATCHDOG).exists() {
        run_and_log("modprobe", &["softdog"]).await;
        // systemd looks for a watchdog whenever it wakes.
        run_and_log("systemctl", &["is-system-running"]).await;
    }
    let mut ports = Ports::of_this_boot();
    let wake_on_lan = ports::wakes_on_lan().await;
    let mut errors = CorrectedErrors::default();
    loop {
        let is_armed = attribute(WATCHDOG, "state").is_some_and(|state| state == "active");
        let watchdog = attribute(WATCHDOG, "identity").filter(|_| is_armed);
        let mut warnings = ports.faults(head);
        warnings.extend(errors.silence_floods(Path::new(SYSFS_DEVICES)).await);
        let now = Some(MachineState { watchdog, wake_on_lan, warnings });
        status.send_if_modified(|status| {
            std::mem::replace(&mut status.machine, now) != status.machine
        });
        tokio::time::sleep(PERIOD).await;
    }
}
