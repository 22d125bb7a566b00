//! Keeps other work out of a proof: freezes what may be frozen, and notices the rest.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rigboot_formats::node_paths;
use rigboot_proofs::messages::Setup;

use crate::crew::Look;

const BUSY_CPU_SHARE: f64 = 0.15;
/// A GPU's kernels that were under way must end, and the driver's average must follow.
const LOOKS: usize = 6;
const LOOK_PAUSE: Duration = Duration::from_millis(500);

fn systemctl(arguments: &[&str]) -> Option<String> {
    let output = Command::new("systemctl").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Frozen units keep their state, and their memory on the cards. Dropping this thaws them.
pub struct Pause(Vec<String>);

impl Pause {
    pub fn begin(units: &[String]) -> Self {
        let members = |unit: &String| match unit.ends_with(".target") {
            true => systemctl(&["show", "--value", "--property=Wants,Requires", "--", unit])
                .unwrap_or_default(),
            false => unit.clone(),
        };
        let mut units = Vec::from_iter(
            units
                .iter()
                .map(members)
                .flat_map(|list| Vec::from_iter(list.split_whitespace().map(String::from))),
        );
        units.retain(|unit| systemctl(&["is-active", "--", unit]).is_some());
        if !units.is_empty() {
            // Our own unit thaws these if we die.
            let _ = fs::write(node_paths::PAUSED_UNITS, units.join("\n"));
        }
        // One that will not freeze shows up as busy.
        units.iter().for_each(|unit| drop(systemctl(&["freeze", "--", unit])));
        Self(units)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.iter().for_each(|unit| drop(systemctl(&["thaw", "--", unit])));
        if !self.0.is_empty() {
            let _ = fs::remove_file(node_paths::PAUSED_UNITS);
        }
    }
}

/// The time that all cores have spent working, and in all.
fn cpu_ticks() -> (u64, u64) {
    let text = fs::read_to_string("/proc/stat").unwrap_or_default();
    let ticks = Vec::from_iter(
        text.split_whitespace().skip(1).take(8).filter_map(|field| field.parse::<u64>().ok()),
    );
    let (all, idle): (u64, u64) = (ticks.iter().sum(), ticks.iter().skip(3).take(2).sum());
    (all - idle, all)
}

fn cpu_is_busy() -> bool {
    let before = cpu_ticks();
    std::thread::sleep(LOOK_PAUSE);
    let after = cpu_ticks();
    after.0.saturating_sub(before.0) as f64
        > BUSY_CPU_SHARE * after.1.saturating_sub(before.1) as f64
}

/// As `look`, which it tries several times, and with the CPU as well.
pub fn survey(setup: &Setup, look: Look) -> Result<Vec<bool>, String> {
    let once = || match setup.cpu_is_timed && cpu_is_busy() {
        true => Err("the CPU is busy".into()),
        false => look(setup),
    };
    let again = |_| {
        std::thread::sleep(LOOK_PAUSE);
        once()
    };
    (1..LOOKS).fold(once(), |outcome, _| outcome.or_else(again))
}
