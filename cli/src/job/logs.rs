//! `rigboot job logs`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use rigboot_jobs::Submission;
use rigboot_jobs::logs::{LogPage, LogPiece, LogQuery};
use rigboot_jobs::service::JobAccess;
use rigboot_spool::logs::LogName;
use rigboot_spool::progress::JobState;
use serde_json::json;

use crate::context::Context;
use crate::output::print;

const PERIOD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct LogsOptions {
    /// The job's number
    number: u32,
    /// Go on printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// The subtask [default: the first that has printed something]
    #[arg(short, long, value_name = "N")]
    subtask: Option<u32>,
    /// Show only this node of a subtask that has several, counted from 0
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// The job was submitted with --local, and has this results folder
    #[arg(long, value_name = "DIR")]
    local: Option<PathBuf>,
}

pub async fn run(context: &Context, jobs: JobAccess, options: LogsOptions) -> Result<()> {
    let LogsOptions { number, follow, subtask, rank, local } = options;
    let jobs = local.map_or(jobs, |out| JobAccess::Direct(Submission::spool_in(&out)));
    let subtasks = jobs.view(number)?.status.progress.subtasks;
    let mut query = LogQuery { subtask, rank, ..LogQuery::default() };
    let mut last_run = None;
    loop {
        // The job is looked at first, so that the last page has all that it has printed.
        let view = jobs.patiently(|jobs| jobs.view(number)).await?;
        let goes_on =
            follow && (view.is_under_way || view.status.progress.state == JobState::Running);
        query.waits_for_line_ends = goes_on;
        let LogPage { subtask, nodes, pieces } =
            jobs.patiently(|jobs| jobs.logs(number, &query)).await?;
        if let Some(chosen) = subtask.filter(|_| query.subtask.is_none() && subtasks > 1) {
            eprintln!("this is subtask {chosen} of {subtasks} subtasks; --subtask chooses another");
        }
        query.subtask = subtask;
        for piece in &pieces {
            let LogName { run, node, .. } = &piece.name;
            if last_run.replace(*run).is_some_and(|last| last < *run) && !context.json {
                eprintln!("--- the subtask runs again, on {node}");
            }
            print(&lines_of(context, piece, nodes > 1 && rank.is_none()).join("\n"))?;
            query.offsets.insert(piece.name.clone(), piece.end);
        }
        match (pieces.is_empty(), goes_on) {
            (false, _) => {}
            (true, true) => tokio::time::sleep(PERIOD).await,
            (true, false) => break,
        }
    }
    if last_run.is_none() {
        let which = subtask.map_or(String::new(), |subtask| format!("subtask {subtask} of "));
        eprintln!("{which}job {number} has printed nothing");
    }
    Ok(())
}

fn lines_of(context: &Context, piece: &LogPiece, names_nodes: bool) -> Vec<String> {
    let LogName { run, rank, node } = &piece.name;
    let dress = |line| match (context.json, names_nodes) {
        (true, _) => json!({ "run": run, "rank": rank, "node": node, "line": line }).to_string(),
        (false, true) => format!("[{rank} {node}] {line}"),
        (false, false) => line,
    };
    piece.lines().map(dress).collect()
}
