//! A container made from an image's root, in Docker or Podman.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, RemoveContainerOptions, ResizeExecOptions,
    UploadToContainerOptions,
};
use bollard::{Docker, body_try_stream};
use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::engine::Engine;
use crate::terminal::RawTerminal;
use crate::tool::OutputTail;

impl Engine {
    /// Runs `work` in a new container, which is gone afterwards whatever happens.
    pub async fn with_container<T>(
        &self,
        image_name: &str,
        environment: Vec<String>,
        work: impl AsyncFnOnce(&Container) -> Result<T>,
    ) -> Result<T> {
        // `cat` ends when our connection to its input closes, and the engine then removes the
        // container. So not even `kill -9` leaves one behind.
        let settings = ContainerCreateBody {
            image: Some(image_name.into()),
            cmd: Some(vec!["cat".into()]),
            env: Some(environment),
            // Compilers and installers write the host name into what they make.
            hostname: Some("rigboot".into()),
            working_dir: Some("/tmp".into()),
            attach_stdin: Some(true),
            open_stdin: Some(true),
            stdin_once: Some(true),
            host_config: Some(HostConfig { auto_remove: Some(true), ..Default::default() }),
            ..Default::default()
        };
        let id = self.0.create_container(None::<CreateContainerOptions>, settings).await?.id;
        let mut attachment: Option<AttachContainerResults> = None;
        let result = async {
            let attach = AttachContainerOptions {
                stream: true,
                stdin: true,
                stdout: true,
                ..Default::default()
            };
            attachment = Some(self.0.attach_container(&id, Some(attach)).await?);
            self.0.start_container(&id, None).await.context("the container does not start")?;
            work(&Container { docker: self.0.clone(), id: id.clone() }).await
        }
        .await;
        let force = RemoveContainerOptions { force: true, ..Default::default() };
        // The container may be gone already.
        let _ = self.0.remove_container(&id, Some(force)).await;
        result
    }
}

pub struct Container {
    docker: Docker,
    id: String,
}

impl Container {
    /// Copies files into `/tmp`, under their own names.
    pub async fn upload(&self, files: &[&Path]) -> Result<()> {
        let mut tar = tar::Builder::new(tempfile::tempfile_in(
            files.first().and_then(|file| file.parent()).context("no files")?,
        )?);
        for file in files {
            tar.append_path_with_name(file, file.file_name().context("no file name")?)?;
        }
        let mut spool = tar.into_inner()?;
        std::io::Seek::rewind(&mut spool)?;
        let body = body_try_stream(ReaderStream::new(tokio::fs::File::from_std(spool)));
        let options = UploadToContainerOptions { path: "/tmp".into(), ..Default::default() };
        Ok(self.docker.upload_to_container(&self.id, Some(options), body).await?)
    }

    /// Runs a command with no input. Its standard output goes to `take`; its errors are kept
    /// for the message if it fails.
    pub async fn exec(
        &self,
        command: &[&str],
        mut take: impl FnMut(&[u8], &mut OutputTail) -> Result<()>,
    ) -> Result<()> {
        let settings = ExecConfig {
            cmd: Some(command.iter().map(|word| word.to_string()).collect()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let id = self.docker.create_exec(&self.id, settings).await?.id;
        let mut tail = OutputTail::default();
        if let StartExecResults::Attached { mut output, .. } =
            self.docker.start_exec(&id, None).await?
        {
            while let Some(chunk) = output.try_next().await? {
                match chunk {
                    LogOutput::StdErr { message } => tail.push(&message),
                    other => take(other.as_ref(), &mut tail)?,
                }
            }
        }
        loop {
            let state = self.docker.inspect_exec(&id).await?;
            match (state.running, state.exit_code) {
                (Some(true), _) => tokio::time::sleep(Duration::from_millis(50)).await,
                (_, Some(0)) => return Ok(()),
                (_, code) => bail!(
                    "{} ended with status {}{tail}",
                    command.first().unwrap_or(&""),
                    code.unwrap_or(-1)
                ),
            }
        }
    }

    /// Runs a command on this program's own input and output, whatever its exit status.
    pub async fn interact(&self, command: &[&str]) -> Result<()> {
        let has_terminal = std::io::stdin().is_terminal();
        let settings = ExecConfig {
            cmd: Some(command.iter().map(|word| word.to_string()).collect()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            tty: Some(has_terminal),
            ..Default::default()
        };
        let id = self.docker.create_exec(&self.id, settings).await?.id;
        let start = StartExecOptions { tty: has_terminal, ..Default::default() };
        let StartExecResults::Attached { mut output, mut input } =
            self.docker.start_exec(&id, Some(start)).await?
        else {
            bail!("the container engine does not attach to the shell");
        };
        let terminal = has_terminal.then(RawTerminal::enter).transpose()?;
        if let Some((h, w)) = terminal.as_ref().and_then(RawTerminal::rows_and_columns) {
            // If the resize fails, the shell still works at the default size.
            let _ = self.docker.resize_exec(&id, ResizeExecOptions { h, w }).await;
        }
        let forward_input = tokio::spawn(async move {
            let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut input).await;
            let _ = input.shutdown().await;
        });
        let mut stdout = tokio::io::stdout();
        while let Some(chunk) = output.try_next().await? {
            stdout.write_all(chunk.as_ref()).await?;
            stdout.flush().await?;
        }
        forward_input.abort();
        Ok(())
    }

    pub async fn output(&self, command: &[&str]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.exec(command, |chunk, _| Ok(std::io::Write::write_all(&mut bytes, chunk)?)).await?;
        Ok(bytes)
    }
}
