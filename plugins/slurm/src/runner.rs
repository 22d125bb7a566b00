//! Carries out one run of a job: fetches its inputs from the head, runs its command, and uploads
//! the result. While the head is down, the runner waits for it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::files;
use rigboot_delivery::retry::Delays;
use rigboot_jobs::sandbox::{KEY_VARIABLE, Purpose, Sandbox, WorkDirectory};
use rigboot_spool::runs::{Assignment, RESULT_PROTOCOL, ResultHeader, RunExit, RunId, run_path};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::{HEAD_FILE, HeadContact};

/// Slurm gives each job its own directory of this name, and removes it however the job ends.
const WORK_DIRECTORY: &str = "/var/tmp";

/// Tries again after every error, except a refusal by the head.
async fn retry_until_refused<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut delays = Delays::default();
    loop {
        match attempt().await {
            Err(error)
                if !error
                    .downcast_ref()
                    .is_some_and(|refusal: &Refused| refusal.status.is_client_error()) =>
            {
                delays.wait().await;
            }
            outcome => return outcome,
        }
    }
}

pub async fn run(job: u32, run: RunId) -> Result<()> {
    let HeadContact { address, pin } = files::read_json(HEAD_FILE)?;
    let key = std::env::var(KEY_VARIABLE).context("only a job's array runs this")?.parse()?;
    let head = Endpoint::Pinned { address, pin, token: Some(key) };
    let path = run_path(job, run);
    // When RAM runs out, the kernel should kill the command first, then the runner, and none of
    // the node's own programs.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    let mut stop = signal(SignalKind::terminate())?;
    let work = async {
        let assignment: Assignment = retry_until_refused(async || head.get(&path).await).await?;
        let directory = WorkDirectory::new_in(Path::new(WORK_DIRECTORY))?;
        let perform = async {
            fetch_inputs(&head, &path, &assignment, &directory).await?;
            Sandbox::default().execute(Purpose::NodeRun, &directory, &assignment).await
        };
        let header = perform.await.unwrap_or_else(|error| ResultHeader {
            exit: RunExit { failure: Some(format!("{error:#}")), ..RunExit::default() },
            sizes: Default::default(),
        });
        // The files of a command that has run out of memory would leave none for the upload.
        let directory = Some(directory).filter(|_| !header.sizes.is_empty());
        let upload = async || upload_result(&head, &path, &header, directory.as_ref()).await;
        retry_until_refused(upload).await?
    };
    // Dropping the work ends its command, and frees its directory.
    tokio::select! {
        biased;
        _ = stop.recv() => Ok(()),
        outcome = work => outcome.with_context(|| format!("job {job}, run {run}")),
    }
}

async fn fetch_inputs(
    head: &Endpoint,
    path: &str,
    assignment: &Assignment,
    directory: &WorkDirectory,
) -> Result<()> {
    for (name, input) in assignment.inputs() {
        let file = directory.create(name.as_str(), input.executable)?;
        let mut download = Download::new(input.blob, &file);
        let path = format!("{path}/files/{}", input.blob.hash);
        let attempt = async || match download.attempt(head, &path).await {
            Err(DownloadError::Interrupted(error)) => Err(error),
            Err(DownloadError::Refused(no)) if no.status.is_server_error() => Err(no.into()),
            outcome => Ok(outcome),
        };
        retry_until_refused(attempt).await?.with_context(|| format!("cannot fetch {name}"))?;
    }
    Ok(())
}

/// The outer error is worth another try. The inner error is final.
async fn upload_result(
    head: &Endpoint,
    path: &str,
    header: &ResultHeader,
    directory: Option<&WorkDirectory>,
) -> Result<Result<()>> {
    let mut stream =
        BufReader::new(head.upgrade(&format!("{path}/result"), RESULT_PROTOCOL).await?);
    stream.write_all((serde_json::to_string(header)? + "\n").as_bytes()).await?;
    for (name, &size) in &header.sizes {
        let file = match directory.context("the files are gone")?.open(name.as_str()) {
            Ok(file) => tokio::fs::File::from(file),
            Err(error) => return Ok(Err(error)),
        };
        tokio::io::copy(&mut file.take(size), &mut stream).await?;
    }
    stream.flush().await?;
    let mut answer = String::new();
    ensure!(stream.read_line(&mut answer).await? > 0, "the head hung up");
    Ok(if answer == "\n" {
        Ok(())
    } else {
        Err(anyhow::anyhow!("the head refuses it: {}", answer.trim()))
    })
}
