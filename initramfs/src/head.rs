//! Fetches from the head until it works, and returns nothing that is not verified.

use std::fs::File;

use anyhow::{Context, Result};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::download::{Download, DownloadError};
use rigboot_delivery::retry::Backoff;
use rigboot_formats::kernel_args::HeadArgs;
use rigboot_formats::release::{Release, SignedRelease};
use rigboot_formats::{Blob, wire};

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

    pub async fn download(&self, what: &str, blob: Blob, path: &str, file: &File) -> Result<()> {
        let (mut download, mut backoff) = (Download::new(blob, file), Backoff::default());
        loop {
            match download.attempt(&self.http(), path).await {
                Ok(()) => return Ok(()),
                Err(error @ DownloadError::Storage(_)) => {
                    return Err(error).context(what.to_owned());
                }
                Err(DownloadError::Interrupted(error)) => {
                    self.reporter.note(format!("waiting for {what}: {error:#}"))
                }
                Err(error) => self.reporter.failed(format!("{what}: {error}")),
            }
            backoff.wait().await;
        }
    }

    /// The RAM is freed when the file is dropped.
    pub async fn download_to_memory(&self, what: &str, blob: Blob, path: &str) -> Result<File> {
        let file = File::from(nix::sys::memfd::memfd_create(
            "download",
            nix::sys::memfd::MFdFlags::MFD_CLOEXEC,
        )?);
        self.download(what, blob, path, &file).await?;
        Ok(file)
    }
}
