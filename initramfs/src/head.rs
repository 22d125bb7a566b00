//! Fetches from the head, or where it says, until it works, and returns nothing that is not verified.

use std::fs::File;

use anyhow::{Context, Result};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::peers::{Fetcher, Origins, Setback};
use rigboot_delivery::retry::Backoff;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::release::{Release, SignedRelease};
use rigboot_formats::{Blob, wire};

use crate::relay;
use crate::reporter::Reporter;

pub struct Head<'a> {
    pub arguments: HeadArgs,
    reporter: &'a Reporter,
}

impl<'a> Head<'a> {
    /// Also starts reporting to it.
    pub fn new(arguments: HeadArgs, reporter: &'a Reporter) -> Self {
        let head = Self { arguments, reporter };
        reporter.send_to(head.http(), wire::early_report_path(arguments.boot));
        head
    }

    fn http(&self) -> Endpoint {
        Endpoint::Plain(self.arguments.http.into())
    }

    /// A refusal is reported as a failure, but may be mended on the head, so it is retried too.
    pub async fn persist<T>(&self, what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> T {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) if error.is::<Refused>() => {
                    self.reporter.failed(format!("{what}: {error:#}"))
                }
                Err(error) => self.reporter.note(format!("waiting for {what}: {error:#}")),
            }
            backoff.wait().await;
        }
    }

    pub async fn release(&self) -> Result<Release> {
        let (id, http) = (self.arguments.release, self.http());
        let signed: SignedRelease =
            self.persist("the release", async || http.get(&wire::release_path(id)).await).await;
        signed.verify(&self.arguments.signing_key, id).context("none of its files is used")
    }

    /// The root or a plugin, in RAM. With peer delivery the relay keeps it for a while; without,
    /// the RAM is freed when the file is dropped.
    pub async fn artifact(&self, what: &str, blob: Blob) -> Result<(File, Origins)> {
        let Some(peers) = self.arguments.peers else {
            return Ok((self.download(what, blob).await?, Origins::head_alone(blob)));
        };
        let fetcher = Fetcher { head: self.http(), shelf: relay::shelf(), port: peers.port };
        let tell = |setback| match setback {
            Setback::Head(error) => self.report(what, &error),
            Setback::Node(cause) => self.reporter.note(format!("{what}: {cause}")),
        };
        fetcher.fetch(blob, tell).await.map_err(DownloadError::Storage).context(what.to_owned())
    }

    async fn download(&self, what: &str, blob: Blob) -> Result<File> {
        let path = wire::blob_path(blob.hash);
        let file = File::from(memfd_create("download", MFdFlags::MFD_CLOEXEC)?);
        let (mut download, mut backoff) = (Download::new(blob, &file), Backoff::default());
        loop {
            match download.attempt(&self.http(), &path).await {
                Ok(()) => return Ok(file),
                Err(error @ DownloadError::Storage(_)) => {
                    return Err(error).context(what.to_owned());
                }
                Err(error) => self.report(what, &error),
            }
            backoff.wait().await;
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
