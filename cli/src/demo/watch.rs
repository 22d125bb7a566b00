//! Prints the boots of the demo's nodes as they happen, and waits for their proofs.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rigboot_api::{NodeDetail, NodeSummary, paths};
use rigboot_formats::wire::Stage;
use rigboot_lab::{Machine, Process};
use tokio::time::sleep;

use super::POLL;
use crate::context::Context;
use crate::node::text;

/// The demo gives up when no node has made progress for this long, times the number of nodes.
const SILENCE_PER_NODE: Duration = Duration::from_secs(400);

/// On a busy machine, the head reports a node whose systemd or proof worker is late in starting.
/// Both problems go away by themselves.
fn has_failed_for_good(node: &NodeSummary) -> bool {
    let awaits_systemd = node.stage == Some(Stage::Plugins);
    let awaits_worker = node.problem == node.proof_put_off;
    node.problem.is_some() && !awaits_systemd && !awaits_worker
}

struct WatchedMachine {
    machine: Machine,
    /// The time of a boot's first event tells that boot from the one before.
    boot_started_ms: u64,
    /// This many of that boot's events have been printed.
    events_printed: usize,
}

pub struct Demo<'a> {
    context: &'a Context,
    pub head: Process,
    machines: Vec<WatchedMachine>,
    started: Instant,
    last_event: Instant,
}

impl<'a> Demo<'a> {
    pub fn new(context: &'a Context, head: Process) -> Self {
        let now = Instant::now();
        Self { context, head, machines: Vec::new(), started: now, last_event: now }
    }

    pub fn watch(&mut self, machine: Machine) {
        self.machines.push(WatchedMachine { machine, boot_started_ms: 0, events_printed: 0 });
    }

    pub async fn follow(&mut self, once: bool, key: &Path, dashboard: &str) -> Result<()> {
        let nodes = self.wait_for_proofs().await?;
        eprintln!();
        self.context.report(&nodes, |nodes| text::describe_all(nodes))?;
        eprintln!("\nEvery node booted from the network and proved its CPU.");
        if nodes.iter().any(|node| !node.gpus.is_empty()) {
            eprintln!(
                "The AMD card is QEMU's: it calls for the amdgpu plugin, but no driver can take it."
            );
        }
        if once {
            return Ok(());
        }
        let rigboot =
            format!("sudo {} --data {}", std::env::current_exe()?.display(), self.context.data);
        eprintln!("\nThe dashboard is at\n  {dashboard}");
        eprintln!("In another terminal, try:\n  {rigboot} node show bios1");
        eprintln!("  {rigboot} node ssh -i {} bios1\nCtrl-C powers everything off.", key.display());
        loop {
            self.print_new_events().await?;
        }
    }

    async fn wait_for_proofs(&mut self) -> Result<Vec<NodeSummary>> {
        loop {
            let nodes = self.print_new_events().await?;
            let out_of_time = self.last_event.elapsed() > SILENCE_PER_NODE * nodes.len() as u32;
            let unproved = |node: &NodeSummary| node.stage != Some(Stage::Proved);
            for (node, WatchedMachine { machine, .. }) in nodes.iter().zip(&self.machines) {
                if unproved(node) && (out_of_time || has_failed_for_good(node)) {
                    let cause = node.problem.as_deref().unwrap_or("it ran out of time");
                    bail!("{} is not proved: {cause}\n{}", node.name, machine.console.tail());
                }
            }
            if !nodes.iter().any(unproved) {
                return Ok(nodes);
            }
        }
    }

    async fn print_new_events(&mut self) -> Result<Vec<NodeSummary>> {
        sleep(POLL).await;
        self.head.require_running()?;
        let mut nodes = Vec::new();
        for WatchedMachine { machine, boot_started_ms, events_printed } in &mut self.machines {
            machine.console.require_running()?;
            let node: NodeDetail =
                self.context.api().get(&paths::fill(paths::NODE, &[&machine.mac.dashed()])).await?;
            let began = node.events.first().map_or(0, |event| event.at_ms);
            if began != *boot_started_ms {
                *boot_started_ms = began;
                *events_printed = 0;
            }
            for timed in node.events.iter().skip(*events_printed) {
                self.last_event = Instant::now();
                let seconds = self.started.elapsed().as_secs();
                eprintln!(
                    "[{seconds:>3} s] {:<7} {:<8} {}",
                    node.summary.name,
                    text::label(timed),
                    timed.detail
                );
            }
            *events_printed = node.events.len();
            nodes.push(node.summary);
        }
        Ok(nodes)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_demo_waits_out_a_slow_start_but_not_a_failed_boot_or_proof() {
        for (stage, problem, put_off, expected) in [
            ("root", None, None, false),
            ("root", Some("a plugin is damaged"), None, true),
            ("plugins", Some("systemd is still starting"), None, false),
            ("ready", Some("no worker"), Some("no worker"), false),
            ("ready", Some("cpu: wrong"), None, true),
        ] {
            let node = json!({
                "name": "a", "mac": "02:00:00:00:00:01", "group": "default", "state": "failed",
                "online": true, "warnings": [], "known": true, "gpus": [], "workers": [],
                "identity": "unbound",
                "proof_requested": false, "stage": stage, "problem": problem, "proof_put_off": put_off,
            });
            let node = serde_json::from_value(node).unwrap();
            assert_eq!(has_failed_for_good(&node), expected, "{problem:?}");
        }
    }
}
