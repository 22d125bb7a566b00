//! Stops a bad riser from filling the journal. Linux logs four lines for each corrected PCIe error,
//! at any rate, and such a riser makes thousands a second.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use super::attribute;
use crate::programs::run_and_log;

/// This many errors between two looks are a flood. Fewer are left to the GPU monitor.
const FLOOD: u64 = 100;
/// This clears the bit with which a device reports its corrected errors, and no other.
const STOP_REPORTING: &str = "CAP_EXP+8.w=0:1";

#[derive(Default)]
pub struct CorrectedErrors {
    counts: BTreeMap<String, u64>,
    silenced: BTreeSet<String>,
}

impl CorrectedErrors {
    /// Returns a warning for each device that has been silenced.
    pub async fn silence_floods(&mut self, devices: &Path) -> Vec<String> {
        for address in self.floods(devices) {
            // A reset of the device switches the reports on again, so this may be repeated.
            run_and_log("setpci", &["-s", &address, STOP_REPORTING]).await;
            self.silenced.insert(address);
        }
        let warning = |address| {
            format!(
                "{address}: its PCIe link floods the log with corrected errors; check its riser"
            )
        };
        self.silenced.iter().map(warning).collect()
    }

    fn floods(&mut self, devices: &Path) -> Vec<String> {
        let total = |device: &Path| {
            let counts = attribute(device, "aer_dev_correctable")?;
            counts.lines().find_map(|line| line.strip_prefix("TOTAL_ERR_COR ")?.parse().ok())
        };
        let mut flooding = Vec::new();
        for device in fs::read_dir(devices).into_iter().flatten().flatten() {
            let address = device.file_name().to_string_lossy().into_owned();
            if let Some(now) = total(&device.path())
                && now >= self.counts.insert(address.clone(), now).unwrap_or(0) + FLOOD
            {
                flooding.push(address);
            }
        }
        flooding
    }
}

#[cfg(test)]
mod tests {
    use rigboot_delivery::files;

    use super::*;

    #[test]
    fn a_flood_is_told_from_a_trickle() {
        let devices = tempfile::tempdir().unwrap();
        let mut errors = CorrectedErrors::default();
        let floods = [60, 120, 180, 5000, 5000].map(|total| {
            let counts = format!("RxErr {total}\nBadTLP 0\nTOTAL_ERR_COR {total}\n");
            let path = devices.path().join("0000:00:1c.0/aer_dev_correctable");
            files::replace(path, 0o644, counts).unwrap();
            errors.floods(devices.path()).len()
        });
        assert_eq!(floods, [0, 0, 0, 1, 0]);
    }
}
