//! The status and the progress of jobs, as text.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use rigboot_formats::text::printable;
use rigboot_spool::progress::{JobState, JobStatus, Progress};

use crate::output::{ago, list, or_dash};

const LOG_LINES_SHOWN: usize = 30;

/// Prints each caught node, each warning and the first failure at once, and the count of accepted results now and then.
pub struct ProgressPrinter {
    count_interval: Duration,
    printed_remarks: Vec<String>,
    has_printed_log: bool,
    printed_count: u32,
    count_printed_at: Instant,
}

impl ProgressPrinter {
    pub fn new() -> Self {
        Self {
            count_interval: Duration::from_secs(if std::io::stderr().is_terminal() {
                2
            } else {
                30
            }),
            printed_remarks: Vec::new(),
            has_printed_log: false,
            printed_count: 0,
            count_printed_at: Instant::now(),
        }
    }

    pub fn print(&mut self, progress: &Progress) {
        let remarks = remarks(progress);
        for remark in remarks.iter().filter(|remark| !self.printed_remarks.contains(remark)) {
            eprintln!("{remark}");
        }
        self.printed_remarks = remarks;
        if progress.log.is_some() && !std::mem::replace(&mut self.has_printed_log, true) {
            end_of_log(progress).iter().for_each(|line| eprintln!("{line}"));
        }
        if progress.accepted != self.printed_count
            && self.count_printed_at.elapsed() > self.count_interval
        {
            eprintln!("{} of {} accepted", progress.accepted, progress.subtasks);
            self.printed_count = progress.accepted;
            self.count_printed_at = Instant::now();
        }
    }
}

fn remarks(progress: &Progress) -> Vec<String> {
    let caught = progress
        .nodes
        .iter()
        .filter_map(|(node, tally)| Some(format!("CAUGHT {node}: {}", tally.caught.as_ref()?)));
    let warnings = progress.warnings.iter().map(|warning| format!("warning: {warning}"));
    caught
        .chain(warnings)
        .chain(progress.cause.clone())
        .map(|remark| printable(&remark, 2000))
        .collect()
}

fn end_of_log(progress: &Progress) -> Vec<String> {
    let log = Vec::from_iter(progress.log.iter().flat_map(|log| log.lines()));
    let tail = &log[log.len().saturating_sub(LOG_LINES_SHOWN)..];
    tail.iter().map(|line| format!("| {}", printable(line, 300))).collect()
}

pub fn row(
    JobStatus { number, name, owner, submitted_ms, progress, .. }: &JobStatus,
) -> [String; 7] {
    let caught =
        progress.nodes.iter().filter(|(_, tally)| tally.caught.is_some()).map(|(node, _)| node);
    let accepted = format!("{} of {}", progress.accepted, progress.subtasks);
    [
        number.to_string(),
        name.to_string(),
        progress.state.name(),
        accepted,
        ago(*submitted_ms),
        or_dash(owner.as_ref()),
        list(caught),
    ]
}

pub fn describe(
    JobStatus { number, name, owner, image, volumes, progress, .. }: &JobStatus,
) -> String {
    let Progress { accepted, subtasks, runs, work_seconds, extra_seconds, .. } = progress;
    let checked: u32 = progress.nodes.values().map(|tally| tally.checked).sum();
    let mut lines = vec![
        format!("job {number}, {name}: {}", progress.state.name()),
        format!(
            "{accepted} of {subtasks} subtasks accepted, {checked} of them checked beyond their form"
        ),
        format!(
            "{runs} runs; {work_seconds:.1} s of CPU for the results, and {extra_seconds:.1} s more"
        ),
    ];
    lines.extend(owner.iter().map(|owner| format!("owner {owner}")));
    lines.extend(image.iter().map(|image| format!("image {image}")));
    lines.extend(volumes.iter().map(|volume| format!("volume {volume}")));
    lines.extend(remarks(progress));
    lines.extend(end_of_log(progress));
    if progress.state == JobState::Failed {
        lines.push("the same `submit` command retries only what is missing".into());
    }
    lines.join("\n  ")
}
