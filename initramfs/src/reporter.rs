//! Tells the console and the head how the boot goes, without ever holding it up.

use std::time::Duration;

use anyhow::Result;
use nix::sys::reboot::{RebootMode, reboot};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::journal;
use rigboot_delivery::retry::Delays;
use rigboot_formats::wire::{BootReport, ReportReply, Stage, StageOutcome};
use tokio::sync::watch;

use crate::console;

const FLUSH_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct ReporterState {
    report: BootReport,
    /// Where reports go, once the network is up.
    route: Option<(Endpoint, String)>,
    delivered: usize,
}

#[derive(Clone)]
pub struct Reporter(watch::Sender<ReporterState>);

impl Reporter {
    /// Goes on from the events of the stage before, if there was one.
    pub fn resume() -> Self {
        Self(watch::Sender::new(ReporterState {
            report: journal::load(),
            ..ReporterState::default()
        }))
    }

    pub fn reached(&self, stage: Stage, detail: impl Into<String>) {
        self.add(Some(stage), StageOutcome::Reached, detail.into());
    }

    pub fn note(&self, detail: impl Into<String>) {
        self.add(None, StageOutcome::Note, detail.into());
    }

    pub fn failed(&self, detail: impl Into<String>) {
        self.add(None, StageOutcome::Failed, detail.into());
    }

    /// Has the next report say that the boot is getting on, and sends one soon.
    pub fn progress(&self) {
        self.0.send_modify(|state| state.report.is_progressing = true);
    }

    fn add(&self, stage: Option<Stage>, outcome: StageOutcome, detail: String) {
        match outcome {
            StageOutcome::Failed => console::alert(&format!("FAILED: {detail}")),
            _ => console::say(&detail),
        }
        self.0.send_modify(|state| {
            let stage = stage.unwrap_or_else(|| state.report.awaited_stage());
            journal::record(&mut state.report, stage, outcome, &detail);
        });
    }

    pub fn send_to(&self, head: Endpoint, path: String) {
        let mut first = false;
        self.0.send_modify(|state| first = state.route.replace((head, path)).is_none());
        if first {
            tokio::spawn(self.clone().deliver());
        }
    }

    /// Waits briefly for the last events to reach the head. The agent sends any that do not.
    pub async fn flush(&self) {
        let mut state = self.0.subscribe();
        let done = state.wait_for(|state| {
            state.route.is_none() || state.delivered == state.report.events.len()
        });
        let _ = tokio::time::timeout(FLUSH_TIME, done).await;
    }

    fn mark_delivered(&self, events: usize) {
        self.0.send_if_modified(|state| {
            std::mem::take(&mut state.report.is_progressing)
                | (std::mem::replace(&mut state.delivered, events) != events)
        });
    }

    async fn deliver(self) {
        let mut changes = self.0.subscribe();
        let mut delays = Delays::default();
        loop {
            let ReporterState { report, route, delivered } = changes.borrow_and_update().clone();
            let stuck =
                report.events.last().is_some_and(|event| event.outcome == StageOutcome::Failed);
            let due = stuck || report.is_progressing || delivered < report.events.len();
            if let Some((head, path)) = route.filter(|_| due) {
                let reply: Result<ReportReply> = head.post(&path, &report).await;
                match reply {
                    Ok(reply) if stuck && reply.superseded => {
                        restart("the head has a new plan for this node")
                    }
                    Ok(_) => self.mark_delivered(report.events.len()),
                    Err(error)
                        if error
                            .downcast_ref()
                            .is_some_and(|refused: &Refused| refused.status == 410) =>
                    {
                        restart("the head no longer knows this boot");
                    }
                    Err(_) => {}
                }
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = delays.wait(), if due => {}
            }
        }
    }
}

/// A rig has no BMC, so a node that cannot finish this boot must start the next by itself.
pub fn restart(reason: &str) {
    console::alert(&format!("{reason}; rebooting"));
    let Err(error) = reboot(RebootMode::RB_AUTOBOOT);
    console::alert(&format!("cannot reboot: {error}"));
}
