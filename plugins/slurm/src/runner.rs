//! Carries out one run of a job: fetches its inputs from the head, runs its command, and uploads
//! the log and the result. While the head is down, the runner waits for it.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::files;
use rigboot_delivery::retry::Delays;
use rigboot_formats::Blob;
use rigboot_jobs::logs::LogBuffer;
use rigboot_jobs::rendezvous::{Place, ReservedPort};
use rigboot_jobs::sandbox::{KEY_VARIABLE, Purpose, Sandbox, WorkDirectory};
use rigboot_spool::runs::{Assignment, RESULT_PROTOCOL, ResultHeader, RunId, run_path};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};

use crate::live_log::{LogSender, is_gone};
use crate::{HEAD_FILE, HeadContact, leader};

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

/// `meeting` has the first node and its port, if the run has several nodes.
pub async fn run(job: u32, run: RunId, meeting: Option<(String, u16)>) -> Result<()> {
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
        let (place, _port) = place_in(&assignment, meeting)?;
        let rank = place.as_ref().map_or(0, |place| place.rank);
        let buffer = LogBuffer::default();
        let mut log = LogSender::new(&head, &path, rank, &assignment.task, &buffer);
        let perform = async {
            fetch_inputs(&head, &path, &assignment, &directory).await?;
            let (sandbox, on_output) = (Sandbox::default(), |bytes: &[u8]| buffer.push(bytes));
            sandbox
                .execute(Purpose::NodeRun, &directory, &assignment, place.as_ref(), &on_output)
                .await
        };
        let header = tokio::select! {
            ended = perform => Some(ended.unwrap_or_else(|error| ResultHeader::of_error(rank, &error))),
            () = log.keep_sending() => None,
        };
        // The files of a command that has run out of memory would leave none for the upload.
        let has_files = header.as_ref().is_some_and(|header| !header.sizes.is_empty());
        let directory = Some(directory).filter(|_| has_files);
        // The head may refuse the result of one node among several, and would then lack its log.
        if assignment.task.node_count() > 1 || !log.fits_into_result() {
            let _ = retry_until_refused(async || log.finish().await).await;
        }
        let Some(header) = header else { return Ok(()) };
        let upload = async || upload_result(&head, &path, &header, directory.as_ref()).await;
        match retry_until_refused(upload).await {
            // The run has failed on another node first, which is no fault of this runner's.
            Err(error) if assignment.task.node_count() > 1 && is_gone(&error) => Ok(()),
            outcome => outcome?,
        }
    };
    // Dropping the work ends its command, and frees its directory.
    tokio::select! {
        biased;
        _ = stop.recv() => Ok(()),
        outcome = work => outcome.with_context(|| format!("job {job}, run {run}")),
    }
}

/// A run whose `resources.nodes` is 1 has no leader, and reserves its port itself.
fn place_in(
    assignment: &Assignment,
    meeting: Option<(String, u16)>,
) -> Result<(Option<Place>, Option<ReservedPort>)> {
    Ok(match meeting {
        Some((first, port)) => (Some(leader::own_place(&first, port)?), None),
        None if assignment.task.nodes.is_some() => {
            let port = ReservedPort::new()?;
            (Some(leader::own_place(&leader::own_name()?, port.number)?), Some(port))
        }
        None => (None, None),
    })
}

async fn fetch(head: &Endpoint, path: &str, blob: Blob, file: &File) -> Result<()> {
    let mut download = Download::new(blob, file);
    let path = format!("{path}/files/{}", blob.hash);
    let attempt = async || match download.attempt(head, &path).await {
        Err(DownloadError::Interrupted(error)) => Err(error),
        Err(DownloadError::Refused(no)) if no.status.is_server_error() => Err(no.into()),
        outcome => Ok(outcome),
    };
    Ok(retry_until_refused(attempt).await??)
}

async fn fetch_inputs(
    head: &Endpoint,
    path: &str,
    assignment: &Assignment,
    directory: &WorkDirectory,
) -> Result<()> {
    for &pack in &assignment.task.packs {
        let mut file = directory.scratch_file()?;
        fetch(head, path, pack.blob, &file).await.context("cannot fetch a folder of inputs")?;
        file.rewind()?;
        directory.unpack(pack, file)?;
    }
    for (name, input) in assignment.inputs() {
        let file = directory.create(name.as_str(), input.executable)?;
        fetch(head, path, input.blob, &file)
            .await
            .with_context(|| format!("cannot fetch {name}"))?;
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
