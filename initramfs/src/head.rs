//! Fetches from the head or from the nodes that it names. Every fetch is retried until it works,
//! and returns only verified data.

use std::fs::File;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::peers::{BytesBySource, FetchFailure, Fetcher};
use rigboot_delivery::retry::{BACKOFF, Delays, Retryable};
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::release::{Release, SignedRelease};
use rigboot_formats::{Blob, wire};

use crate::reporter::Reporter;
use crate::{progress, relay};

pub struct HeadClient<'a> {
    pub arguments: HeadArgs,
    reporter: &'a Reporter,
}

impl<'a> HeadClient<'a> {
    /// Also makes `reporter` send its reports to this head.
    pub fn new(arguments: HeadArgs, reporter: &'a Reporter) -> Self {
        let head = Self { arguments, reporter };
        reporter.send_to(head.http(), wire::early_report_path(arguments.boot));
        head
    }

    fn http(&self) -> Endpoint {
        Endpoint::Plain(self.arguments.http.into())
    }

    /// Retries `attempt` until it works. A refusal is reported as a failure, but is retried too,
    /// because the operator may fix its cause on the head.
    pub async fn retry<T, F>(&self, what: &str, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let report = |error: &anyhow::Error, _delay| {
            if error.is::<Refused>() {
                self.reporter.failed(format!("{what}: {error:#}"));
            } else {
                self.reporter.note(format!("waiting for {what}: {error:#}"));
            }
        };
        attempt.retry(BACKOFF).notify(report).await
    }

    pub async fn release(&self) -> Result<Release> {
        let id = self.arguments.release;
        let http = self.http();
        let path = wire::release_path(id);
        let signed: SignedRelease = self.retry("the release", || http.get(&path)).await?;
        signed.verify(&self.arguments.signing_key, id).context("none of its files is used")
    }

    /// Fetches the root or a plugin into RAM. With peer delivery the relay keeps the blob for a
    /// while. Without it, the RAM is freed when the file is dropped.
    pub async fn artifact(&self, what: &str, blob: Blob) -> Result<(File, BytesBySource)> {
        let _watch = progress::watch(self.reporter, format!("fetching {what}"));
        let Some(peers) = self.arguments.peers else {
            return Ok((self.download(what, blob).await?, BytesBySource::head_alone(blob)));
        };
        let fetcher = Fetcher::new(self.http(), relay::cache(), peers.port);
        let on_failure = |failure| match failure {
            FetchFailure::Head(error) => self.report(what, &error),
            FetchFailure::Node(cause) => self.reporter.note(format!("{what}: {cause}")),
        };
        fetcher
            .fetch(blob, on_failure)
            .await
            .map_err(DownloadError::Storage)
            .context(what.to_owned())
    }

    async fn download(&self, what: &str, blob: Blob) -> Result<File> {
        let path = wire::blob_path(blob.hash);
        let file = File::from(memfd_create("download", MFdFlags::MFD_CLOEXEC)?);
        let mut download = Download::new(blob, &file);
        let mut delays = Delays::default();
        loop {
            match download.attempt(&self.http(), &path).await {
                Ok(()) => return Ok(file),
                Err(error @ DownloadError::Storage(_)) => {
                    return Err(error).context(what.to_owned());
                }
                Err(error) => self.report(what, &error),
            }
            delays.wait().await;
        }
    }

    fn report(&self, what: &str, error: &DownloadError) {
        match error {
            DownloadError::Interrupted(_) => {
                self.reporter.note(format!("waiting for {what}: {error}"))
            }
            _ => self.reporter.failed(format!("{what}: {error}")),
        }
    }
}
