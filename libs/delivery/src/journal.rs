//! A node's own record of its boot. Each stage adds to it, and whoever has a connection sends it.

use std::time::Duration;

use nix::time::ClockId;
use rigboot_formats::node_paths;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{
    BootEvent, BootReport, MAX_DETAIL_CHARS, MAX_EVENTS_PER_BOOT, Stage, StageOutcome,
};

pub fn uptime_ms() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| Duration::from(now).as_millis() as u64)
}

pub fn load() -> BootReport {
    crate::files::read_json(node_paths::REPORT).unwrap_or_default()
}

/// Appends an event. A retry that fails as before adds nothing, and notes always leave room for
/// failures and reached stages.
pub fn record(report: &mut BootReport, stage: Stage, outcome: StageOutcome, detail: &str) {
    let detail = printable(detail, MAX_DETAIL_CHARS);
    let room = match outcome {
        StageOutcome::Note => MAX_EVENTS_PER_BOOT / 2,
        StageOutcome::Failed => MAX_EVENTS_PER_BOOT - 10,
        StageOutcome::Reached => MAX_EVENTS_PER_BOOT,
    };
    if report.events.len() < room && report.events.last().is_none_or(|last| last.detail != detail) {
        report.events.push(BootEvent { stage, outcome, detail, uptime_ms: Some(uptime_ms()) });
        // If this fails the next stage starts a shorter report, and the boot goes on.
        let _ = serde_json::to_vec(report)
            .map(|json| crate::files::replace(node_paths::REPORT, 0o644, json));
    }
}
