//! One run of a job, with its files from and to the head. It waits for a head that is away.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::files;
use rigboot_delivery::retry::Backoff;
use rigboot_jobs::process::{KEY_VARIABLE, Workplace};
use rigboot_spool::runs::{Assignment, RESULT_PROTOCOL, ResultHeader, RunExit, RunId, run_path};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::{HEAD_FILE, Head};

/// It is compressed, and `/tmp` is not.
const WORK_DIRECTORY: &str = "/var/tmp";

/// Only the head's own refusal ends it.
async fn persist<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Err(error)
                if !error
                    .downcast_ref()
                    .is_some_and(|own: &Refused| own.status.is_client_error()) =>
            {
                backoff.wait().await;
            }
            outcome => return outcome,
        }
    }
}

pub async fn run(job: u32, run: RunId) -> Result<()> {
    let Head { address, pin } = files::read_json(HEAD_FILE)?;
    let key = std::env::var(KEY_VARIABLE).context("only a job's array runs this")?.parse()?;
    let (head, path) = (Endpoint::Pinned { address, pin, token: Some(key) }, run_path(job, run));
    // When RAM runs out, the job goes, and not the node's own programs.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    let mut stop = signal(SignalKind::terminate())?;
    let work = async {
        let assignment: Assignment = persist(async || head.get(&path).await).await?;
        let place = Workplace::new_in(Path::new(WORK_DIRECTORY))?;
        let perform = async {
            fetch_inputs(&head, &path, &assignment, &place).await?;
            place.carry_out(&assignment).await
        };
        let offer = perform.await.unwrap_or_else(|error| ResultHeader {
            exit: RunExit { failure: Some(format!("{error:#}")), ..RunExit::default() },
            sizes: Default::default(),
        });
        persist(async || hand_in(&head, &path, &offer, &place).await).await?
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
    place: &Workplace,
) -> Result<()> {
    for (name, input) in assignment.inputs() {
        let file = place.create(name.as_str(), input.executable)?;
        let (mut download, path) =
            (Download::new(input.blob, &file), format!("{path}/files/{}", input.blob.hash));
        let attempt = async || match download.attempt(head, &path).await {
            Err(DownloadError::Interrupted(error)) => Err(error),
            Err(DownloadError::Refused(no)) if no.status.is_server_error() => Err(no.into()),
            outcome => Ok(outcome),
        };
        persist(attempt).await?.with_context(|| format!("cannot fetch {name}"))?;
    }
    Ok(())
}

/// The inner error is final.
async fn hand_in(
    head: &Endpoint,
    path: &str,
    offer: &ResultHeader,
    place: &Workplace,
) -> Result<Result<()>> {
    let mut stream =
        BufReader::new(head.upgrade(&format!("{path}/result"), RESULT_PROTOCOL).await?);
    stream.write_all((serde_json::to_string(offer)? + "\n").as_bytes()).await?;
    for (name, &size) in &offer.sizes {
        let file = match tokio::fs::File::open(place.path(name.as_str())).await {
            Ok(file) => file,
            Err(error) => return Ok(Err(error).with_context(|| format!("cannot read {name}"))),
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
