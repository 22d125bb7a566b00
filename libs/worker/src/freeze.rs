//! Freezes the operator's work for the length of a proof.

use std::fs;
use std::process::Command;

use rigboot_formats::command::output_of;
use rigboot_formats::node_paths;

fn systemctl(arguments: &[&str]) -> Option<String> {
    output_of(Command::new("systemctl").args(arguments)).ok()
}

/// A target stands for the units that it wants or requires, and any other unit for itself.
fn expand(unit: &str) -> Vec<String> {
    let listing = if unit.ends_with(".target") {
        systemctl(&["show", "--value", "--property=Wants,Requires", "--", unit]).unwrap_or_default()
    } else {
        unit.into()
    };
    listing.split_whitespace().map(String::from).collect()
}

/// Frozen units keep their state, and their memory on the cards. Dropping this value thaws them.
pub struct FrozenUnits(Vec<String>);

impl FrozenUnits {
    pub fn freeze(units: &[String]) -> Self {
        let mut units = Vec::from_iter(units.iter().flat_map(|unit| expand(unit)));
        units.retain(|unit| systemctl(&["is-active", "--", unit]).is_some());
        if !units.is_empty() {
            // If the worker dies, its systemd unit thaws the units that this file lists.
            let _ = fs::write(node_paths::PAUSED_UNITS, units.join("\n"));
        }
        for unit in &units {
            // A failure needs no report, because the busy check notices a unit that still runs.
            systemctl(&["freeze", "--", unit]);
        }
        Self(units)
    }
}

impl Drop for FrozenUnits {
    fn drop(&mut self) {
        for unit in &self.0 {
            systemctl(&["thaw", "--", unit]);
        }
        if !self.0.is_empty() {
            let _ = fs::remove_file(node_paths::PAUSED_UNITS);
        }
    }
}
