//! A listed user's side of the job service's socket. All files are read and written here.

use std::fs::{self, OpenOptions};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rigboot_delivery::client::with_short_socket_path;
use rigboot_formats::text::printable;
use rigboot_spool::Spool;
use serde::de::DeserializeOwned;

use super::protocol::{Connection, OutputPart, Reply, Request, Submitted};
use crate::admission::Offer;
use crate::inputs::Inputs;
use crate::spec::Spec;
use crate::submitter::{Bookmark, OwnFiles, Submitter, copy_exactly};

/// The service has refused a request, and would do so again.
#[derive(Debug)]
pub(super) struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub struct ServiceClient(PathBuf);

impl ServiceClient {
    pub fn of(spool: &Spool) -> Self {
        Self(spool.service_socket())
    }

    /// Takes a new job to the service, or the job that has begun in `out`.
    pub fn submit(&self, spec: &Spec, out: &Path) -> Result<Submitted> {
        let inputs = Inputs::read(spec)?;
        let offer = Offer::new(spec, &inputs, out)?;
        let mut files = OwnFiles { out: offer.out.clone(), inputs };
        self.converse(&Request::Submit(offer.into()), Some(&mut files), &mut Vec::new())
    }

    /// Puts the job's results into its folder, if they wait on the head.
    pub fn fetch(&self, number: u32, out: &Path) -> Result<()> {
        let bookmark = Bookmark::read(out)?;
        let Bookmark { id, .. } = bookmark.with_context(|| format!("{} is gone", out.display()))?;
        self.converse(
            &Request::Fetch(number, id),
            Some(&mut OwnFiles::folder(out)),
            &mut Vec::new(),
        )
    }

    /// Saves what the head holds of a plain Slurm job's output in `folder`, and returns the files.
    pub fn save_output(&self, slurm_job: u32, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut saved = Vec::new();
        self.converse::<()>(
            &Request::Output(slurm_job),
            Some(&mut OwnFiles::folder(folder)),
            &mut saved,
        )?;
        Ok(saved)
    }

    pub(super) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.converse(request, None, &mut Vec::new())
    }

    fn converse<T: DeserializeOwned>(
        &self,
        request: &Request,
        mut files: Option<&mut OwnFiles>,
        saved: &mut Vec<PathBuf>,
    ) -> Result<T> {
        let stream = with_short_socket_path(&self.0, |path| UnixStream::connect(path));
        let stream = stream
            .context("the job service is not running; an admin must start `rigboot slurm`")?;
        let mut connection = Connection::new(stream);
        // A service that refuses the caller hangs up at once, and its reply says why.
        let _ = connection.send(request);
        loop {
            match (connection.receive(u64::MAX)?, &mut files) {
                (Reply::Done(answer), _) => return Ok(answer),
                (Reply::Failed(cause), _) => bail!(Refusal(printable(&cause, 4000))),
                (_, None) => bail!("the job service asks for files without need"),
                (Reply::Send(blob), Some(files)) => {
                    let sent = connection.send_bytes(&mut files.input(blob)?, blob.size);
                    // If the service has hung up, as when its disk is full, its reply says why.
                    if sent.as_ref().is_err_and(|error| !is_hang_up(error)) {
                        sent.context("cannot send an input")?;
                    }
                }
                (Reply::Take(step), Some(files)) => {
                    files.take_with(step, &mut connection.0)?;
                    connection.send(&())?;
                }
                (Reply::Append(part), Some(files)) => {
                    saved.push(append(&files.out, part, &mut connection.0)?);
                    connection.send(&())?;
                }
            }
        }
    }
}

fn is_hang_up(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    matches!(error.downcast_ref().map(std::io::Error::kind), Some(BrokenPipe | ConnectionReset))
}

/// A file that does not end where the part begins is someone's own, and the output goes beside it.
fn append(folder: &Path, part: OutputPart, bytes: &mut dyn Read) -> Result<PathBuf> {
    let wanted = folder.join(&part.name);
    let beside = wanted.with_added_extension(part.job.to_string());
    let goes_on = fs::metadata(&wanted).map_or(true, |file| file.len() == part.offset);
    let path = if goes_on && !beside.exists() { wanted } else { beside };
    let mut write = || {
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let mut file = OpenOptions::new().create(true).append(true).open(&path)?;
        copy_exactly(bytes, part.size, &mut file)?;
        anyhow::Ok(file.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
