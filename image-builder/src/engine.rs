//! Docker or Podman, and the images in it.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bollard::query_parameters::{BuildImageOptions, CreateImageOptions, RemoveImageOptions};
use bollard::{Docker, body_try_stream};
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::io::ReaderStream;

use crate::tool::{self, OutputTail};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1800);

pub struct Engine(pub Docker);

async fn stream_of(path: &Path) -> Result<ReaderStream<tokio::fs::File>> {
    Ok(ReaderStream::with_capacity(tokio::fs::File::open(path).await?, 1 << 20))
}

impl Engine {
    /// Uses only `DOCKER_HOST` if it is set. Otherwise this tries Docker's socket and then
    /// Podman's.
    pub async fn connect() -> Result<Self> {
        let ways = [Docker::connect_with_defaults, Docker::connect_with_podman_defaults];
        let mut causes = Vec::new();
        for connect in
            ways.iter().take(if std::env::var_os("DOCKER_HOST").is_some() { 1 } else { 2 })
        {
            match async { connect()?.negotiate_version().await }.await {
                Ok(docker) => return Ok(Self(docker.with_timeout(REQUEST_TIMEOUT))),
                Err(error) => causes.push(error.to_string()),
            }
        }
        causes.dedup();
        bail!(
            "this needs a container engine, and neither Docker nor Podman answers ({}); start `docker` or `podman.socket` with systemctl, or set DOCKER_HOST",
            causes.join("; ")
        )
    }

    pub async fn import(&self, name: &str, root_tar: &Path) -> Result<()> {
        // Podman ignores a separate tag, so it is part of the name.
        let import = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(name.into()),
            ..Default::default()
        };
        let root = body_try_stream(stream_of(root_tar).await?);
        let steps = self.0.create_image(Some(import), Some(root), None).try_collect::<Vec<_>>();
        steps.await.map(drop).context("the container engine cannot import the image's root")
    }

    /// The removal fails while another build uses the image, and that failure is ignored.
    pub async fn remove(&self, name: &str) {
        let _ = self.0.remove_image(name, None::<RemoveImageOptions>, None).await;
    }

    /// Returns an image's ID. The image is pulled if the engine lacks it, or if `refresh` is set
    /// and a registry has it.
    pub async fn find(&self, reference: &str, refresh: bool) -> Result<String> {
        let local = self.0.inspect_image(reference).await.ok();
        let has_registry =
            |digests: &Vec<String>| digests.iter().any(|digest| !digest.starts_with("localhost/"));
        if local
            .is_none_or(|image| refresh && image.repo_digests.as_ref().is_some_and(has_registry))
        {
            // Without a tag, Docker would pull every tag of the image.
            let tagged = reference.rsplit('/').next().is_some_and(|name| name.contains(':'));
            let from_image = Some(format!("{reference}{}", if tagged { "" } else { ":latest" }));
            let pull = self.0.create_image(
                Some(CreateImageOptions { from_image, ..Default::default() }),
                None,
                None,
            );
            (pull.try_collect::<Vec<_>>().await).with_context(|| {
                format!("cannot pull {reference}; check the name, or pull it with docker or podman first")
            })?;
        }
        self.0.inspect_image(reference).await?.id.context("the image has no ID")
    }

    /// Builds `dockerfile`, a path in the tar `context`, and names the image `tag`.
    pub async fn build(
        &self,
        context: &Path,
        dockerfile: &str,
        tag: &str,
        refresh: bool,
        step: impl Fn(&str),
    ) -> Result<()> {
        let options = BuildImageOptions {
            dockerfile: dockerfile.into(),
            t: Some(tag.into()),
            nocache: refresh,
            rm: true,
            forcerm: true,
            buildargs: Some(
                tool::proxy_settings().map(|(name, value)| (name.into(), value)).collect(),
            ),
            ..Default::default()
        };
        let mut messages =
            self.0.build_image(options, None, Some(body_try_stream(stream_of(context).await?)));
        let mut tail = OutputTail::default();
        while let Some(item) = messages.next().await {
            let text = item.map_err(|error| anyhow!("{error}{tail}"))?.stream.unwrap_or_default();
            if text.to_lowercase().starts_with("step ") {
                step(text.trim());
            }
            tail.push(text.trim_end().as_bytes());
        }
        Ok(())
    }

    /// Writes the image to `out`, as `docker save` does.
    pub async fn save(&self, id: &str, out: &Path) -> Result<()> {
        let mut chunks = self.0.export_image(id);
        let mut out = File::create(out)?;
        while let Some(chunk) = chunks.try_next().await? {
            out.write_all(&chunk)?;
        }
        Ok(())
    }
}
